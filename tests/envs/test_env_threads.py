"""One worker whose three envs have a thread each."""

from types import SimpleNamespace

import pytest
from processes import wait_until
from toys import Homebound

import tfdist


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    settings = {"workers": 1, "envs_per_worker": 3, "env_threads": True, "max_policy_lag": 2, "timeouts": {"env": 4}}
    settings |= {
        "evaluation": {"every_steps": 10**6, "episodes": 4},
        "directory": folder / "run",
        "inference": "tensorflow",
    }
    with tfdist.Chief(env=Homebound, env_kwargs={"folder": folder}, **settings) as chief:
        batches = chief.batches(batch_steps=12, unroll_steps=4)
        yield SimpleNamespace(
            chief=chief, folder=folder, batches=batches, log=(folder / "run/logs/chief.log").read_text
        )


def envs_in(batch):
    assert (batch.observations[..., Homebound.INDEX] == batch.env_indices).all()
    return set(batch.env_indices.tolist())


def test_whole_episodes_come_from_every_env_in_the_order_of_their_options(run):
    episodes = run.chief.episodes(5, reset_options=[{"level": level} for level in range(5)])
    assert [len(episode.rewards) for episode in episodes] == [8, 9, 10, 11, 12]
    assert [int(episode.env_indices) for episode in episodes] == [0, 1, 2, 0, 1]


def test_an_env_that_waits_holds_up_no_other_in_its_worker(run):
    replaced = run.log().count("is being replaced")
    (run.folder / "gate").touch()
    assert set().union(*(envs_in(next(run.batches)) for _ in range(4))) == {1, 2}
    (run.folder / "gate").unlink()
    wait_until(lambda: 0 in envs_in(next(run.batches)), "env 0 to deliver")
    assert run.log().count("is being replaced") == replaced


@pytest.mark.parametrize(("fault", "where"), [("sleep", "a_reply"), ("hang", "a_licence")])
def test_one_env_that_hangs_is_found_whether_or_not_it_keeps_the_gil(run, fault, where):
    def lives():
        return len(list(run.folder.glob("made-2-*")))

    # Until then, the evaluator's envs could take the fault.
    wait_until(lambda: next(run.batches) and "Evaluation at step 0" in run.log(), run.log)
    before = wait_until(lambda: next(run.batches) and lives(), "the worker")
    (run.folder / fault).touch()
    wait_until(lambda: next(run.batches) and f"wait_for_{where}_that_never_comes" in run.log(), run.log)
    wait_until(lambda: next(run.batches) and lives() == before + 1, "the worker's replacement")


def test_the_run_says_that_its_envs_wait(run):
    (run.folder / "slow").touch()  # on busy cores, a short sleep is a small share of a step
    wait_until(lambda: "of their time waiting, not computing" in run.log() or not next(run.batches), run.log, 60)
    (run.folder / "slow").unlink()


def test_the_evaluation_is_shared_out_among_the_threads(run):
    next(run.batches)
    run.chief.close()
    assert "return 8 (standard error 0) over 4 fresh episodes" in run.log()


def test_each_env_is_closed_in_its_own_thread(run):
    run.chief.close()
    assert sorted(path.name for path in run.folder.glob("closed-*")) == [f"closed-{index}" for index in range(6)]
