"""Each env is closed under a deadline of its own, and no simulator outlives its supervisor."""

import contextlib
import os
import signal

import psutil
import pytest
import toys
from processes import is_alive, wait_until

import tfdist
from tfdist.cluster.processes.supervised_tasks import IsolatedCalls
from tfdist.cluster.spec import place
from tfdist.envs.factories import EnvFactory
from tfdist.tools.check import _works

QUICK = {"workers": 1, "model": {"hidden": [2]}, "inference": "tensorflow"}


def close_as_a_worker(folder, seconds, deaf=False, **settings):
    """Returns the envs that were closed, and the warnings. It takes the worker's own code, without a cluster."""
    kwargs = {"folder": str(folder), "seconds": seconds, "deaf": deaf}
    config = tfdist.Config(
        env="toys:Closer", env_kwargs=kwargs, workers=1, envs_per_worker=len(seconds), timeouts={"close": 2}, **settings
    )
    works = _works(config, place(config), "worker", EnvFactory.for_training(config), is_shown=False)
    warnings = []
    with contextlib.closing(IsolatedCalls(works, "exec", config.timeouts, warnings.append)) as errands:
        assert "spaces" in dict(errands)["worker-0"]
    return sorted(int(path.name[-1]) for path in folder.glob("closed-*")), "\n".join(warnings)


@pytest.mark.parametrize("threads", [False, True])
def test_an_env_that_fails_to_close_does_not_keep_the_others_open(tmp_path, threads):
    closed, said = close_as_a_worker(tmp_path, [1, 999, -1, 0], env_threads=threads)
    assert closed == [0, 3]
    assert "worker-0: env 1 (toys:Closer) did not close within 2 s" in said
    assert "env 2 (toys:Closer) raised in close" in said


def test_an_env_that_cannot_be_interrupted_has_its_process_killed(tmp_path):
    closed, said = close_as_a_worker(tmp_path, [0, 999, 0], deaf=True)
    assert closed == [0]
    assert "env 1 (toys:Closer) did not close within 2 s" in said
    assert "any envs after it were not closed" in said


def test_a_run_closes_every_env_though_together_they_take_longer_than_one_may(tmp_path, capfd):
    kwargs = {"folder": tmp_path, "seconds": [1] * 5 + [999]}
    with tfdist.Chief(QUICK, env=toys.Closer, env_kwargs=kwargs, envs_per_worker=6, timeouts={"close": 2}) as chief:
        chief.episodes(1)
    assert len(list(tmp_path.glob("closed-*"))) == 5
    assert "env 5 (toys:Closer) did not close within 2 s" in "".join(capfd.readouterr())


@pytest.mark.parametrize(("fault", "said"), [(signal.SIGSTOP, "was frozen for 5 s"), (signal.SIGKILL, "ended with")])
def test_a_lost_supervisor_ends_the_run_without_orphans(tmp_path, fault, said):
    settings = {"env": "toys:StartsASimulator", "env_kwargs": {"folder": tmp_path}, "timeouts": {"lease": 5}}
    chief = tfdist.Chief(QUICK, envs_per_worker=1, **settings)
    chief.episodes(1)
    simulator = psutil.Process(int((tmp_path / "simulator").read_text()))
    supervisor = simulator.parent().parent()
    family = [supervisor, *supervisor.children(recursive=True)]
    os.kill(supervisor.pid, fault)
    with pytest.raises(tfdist.ClusterError, match=f"supervisor: {said}"), chief:
        wait_until(lambda: not chief.episodes(1), "the run to fail", 60)
    wait_until(lambda: not any(is_alive(process.pid) for process in family), "every process to end", 5)
    assert (tmp_path / "closed-0").exists()
