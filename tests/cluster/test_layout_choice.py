"""The rules by which a layout follows from an env's timing, with no process."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tfdist.cluster import spec
from tfdist.cluster.control.queues import EvaluationQueue
from tfdist.cluster.env_timing import EnvTiming
from tfdist.cluster.layout import Machine, choose_layout
from tfdist.cluster.processes import resources
from tfdist.core.chunk import Chunk
from tfdist.core.events import Episode
from tfdist.envs.global_generators import GlobalGenerators
from tfdist.sampling.sampler import EpisodeRequest
from tfdist.training.setup import with_training_defaults

CHEAP = EnvTiming(cpu_seconds=3e-5, waiting_seconds=0)
BUSY = EnvTiming(cpu_seconds=2e-3, waiting_seconds=0)
WAITING = EnvTiming(cpu_seconds=1e-4, waiting_seconds=1e-2)
DRAWING = WAITING.model_copy(update={"uses_global_generators": True})
LARGE = WAITING.model_copy(update={"env_bytes": 2**30})


def placements(timing, machine, **settings):
    """Returns the usual placement, and the chosen one."""
    config = with_training_defaults(tfdist.Config(**{"env": "X", **settings}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spec, "usable_cpus", lambda: machine.cores)
        usual = spec.place(config)
    return usual, choose_layout(config, usual, timing, machine).placement if usual.is_provisional else usual


@pytest.mark.parametrize(
    ("timing", "machine", "settings", "workers", "evaluators"),
    [
        (CHEAP, Machine(2), {}, 2, 1),
        (CHEAP, Machine(64), {}, 8, 1),
        (BUSY, Machine(2), {}, 2, 1),
        (BUSY, Machine(64), {}, 16, 1),
        (WAITING, Machine(2), {}, 16, 8),
        (WAITING, Machine(2), {"envs": 128}, 128, 8),
        (WAITING, Machine(2), {"algorithm": "dqn"}, 16, 8),
        (WAITING, Machine(2), {"algorithm": "sac"}, 4, 2),
        (WAITING, Machine(2), {"env": ["X", "Y", "Z"]}, 3, 3),
        (WAITING, Machine(2), {"steps": 2048, "start_method": "exec"}, 3, 8),
        (WAITING, Machine(2, memory=300 * 2**20), {}, 4, 1),
        (WAITING, Machine(2, threads=256), {}, 8, 1),
        (WAITING, Machine(2, memory=0), {}, 1, 1),
        (LARGE, Machine(2, memory=25 * 2**30), {}, 16, 8),
        (LARGE, Machine(2, memory=24 * 2**30 + 150 * 2**20), {}, 4, 1),
        (DRAWING, Machine(2), {"algorithm": "dqn"}, 16, 8),
        (DRAWING, Machine(2), {}, 2, 1),
        (None, Machine(2), {}, 2, 1),
        (WAITING, Machine(2), {"workers": 3}, 3, 1),
        (WAITING, Machine(2), {"envs_per_worker": 3}, 2, 1),
        (WAITING, Machine(2), {"vector_env": True}, 2, 1),
        (WAITING, Machine(2), {"env_threads": True}, 2, 1),
        (WAITING, Machine(2), {"algorithm": "a2c"}, 2, 1),
        (WAITING, Machine(2), {"algorithm": "a3c"}, 2, 1),
        (WAITING, Machine(2), {"max_policy_lag": 1, "reproducible": True}, 2, 1),
        (WAITING, Machine(2), {"max_policy_lag": 1, "reproducible": True, "envs": 16}, 16, 8),
    ],
)
def test_the_envs_are_spread_over_as_many_processes_as_pay(timing, machine, settings, workers, evaluators):
    _, chosen = placements(timing, machine, **settings)
    assert (len(chosen.tasks("worker")), len(chosen.tasks("evaluator"))) == (workers, evaluators)


@given(
    st.sampled_from([CHEAP, BUSY, WAITING]),
    st.builds(Machine, st.integers(1, 40), st.none() | st.integers(0, 2**32)),
    st.sampled_from(["ppo", "impala", "sac"]),
    st.none() | st.integers(1, 200),
)
def test_a_layout_never_changes_the_number_of_envs(timing, machine, algorithm, envs):
    usual, chosen = placements(timing, machine, algorithm=algorithm, envs=envs)
    counts = {chosen.envs[task] for task in chosen.tasks("worker")}
    assert (chosen.training_envs, sum(chosen.envs.values())) == (usual.training_envs, sum(usual.envs.values()))
    assert counts <= {chosen.envs_per_worker, max(chosen.envs_per_worker - 1, 1)}


def test_a_containers_limits_leave_what_its_processes_do_not_use(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/pod",
        "proc/meminfo": "MemAvailable: 9000 kB",
        "sys/fs/cgroup/pod/memory.max": "5000",
        "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3900",
        "sys/fs/cgroup/pod/pids.max": "100",
        "sys/fs/cgroup/pod/pids.current": "30",
        "sys/fs/cgroup/pids.max": "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "ROOT", tmp_path)
    assert (resources.spare_memory(), resources.spare_threads()) == (4000, 70)


def test_a_draw_is_noticed_only_from_a_generator_that_envs_share():
    shared = [random, np.random, random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
    generators = GlobalGenerators.with_those_of_modules()
    noticed = []
    for generator in [*shared, random.Random(0), np.random.default_rng(0)]:
        generators.mark()
        generator.random()
        noticed.append(generators.have_changed())
    assert noticed == [True] * 5 + [False] * 2


@given(st.integers(1, 12), st.integers(0, 5), st.randoms())
def test_each_episode_goes_to_the_evaluator_of_its_env_in_any_order_of_arrival(episodes, first_env, chance):
    queue = EvaluationQueue()
    queue.add(EpisodeRequest(snapshot=None, deterministic=True, episodes=episodes, seed=(0,), first_env=first_env))
    queue.spread_over(3)
    while not queue.is_ready:
        for evaluator in chance.sample(range(3), 3):
            if started := queue.start(evaluator):
                queue.release(started[1], has_crashed=False)
                request, work = queue.start(evaluator)
                queue.complete(work, Chunk(episodes=[Episode(request.episode_seeds[0], 1, evaluator)]))
    seeds = EpisodeRequest(snapshot=None, deterministic=True, episodes=episodes, seed=(0, 0, 0)).episode_seeds
    played = [(episode.total_reward, episode.env_index) for episode in queue.take().episodes]
    assert played == [(seed, (first_env + position) % 3) for position, seed in enumerate(seeds)]
