"""An engine computes only the rows of the envs that move."""

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Discrete
from in_process import SMALL_ENGINE, Training, pool_of

from tfdist.policy import engines
from tfdist.sampling.array_sampler import ArraySampler
from tfdist.sampling.factory import make_sampler
from tfdist.sampling.sampler import EpisodeRequest, SamplingOptions, Share


@pytest.fixture(scope="module", params=sorted({SMALL_ENGINE, "tensorflow"}))
def run(request):
    return Training("Pendulum-v1", inference=request.param)


@pytest.mark.parametrize("fixed", [False, True])
def test_running_the_policy_for_only_the_envs_that_move_gives_the_same_actions(run, fixed, monkeypatch):
    rows = []
    kind = engines.LiteRTEngine if run.program.engine == "litert" else engines.TensorFlowEngine
    real_run = kind.run
    monkeypatch.setattr(kind, "run", lambda self, inputs: rows.append(len(inputs[0])) or real_run(self, inputs))

    def actions(*turns):
        runner = engines.Runner(run.program, 40, fixed_rows=range(40) if fixed else ())
        runner.load(run.snapshot())
        generators = [np.random.default_rng(env) for env in range(40)]
        sampler = ArraySampler(pool_of("Pendulum-v1", 40), runner, generators, lambda steps: None)
        rows.clear()
        return np.concatenate([sampler.sample(envs, 3, SamplingOptions()).unrolls[0].actions[0] for envs in turns], 1)

    together, in_turns = actions(range(40)), actions(range(2), range(2, 10), range(10, 40))
    assert sum(rows) == 3 * (8 + 8 + 32 if fixed else 40)
    np.testing.assert_allclose(in_turns, together, atol=0 if fixed else 1e-5, rtol=0)


class FromFive(toys.Match):
    """It refuses the zeros that the policy gives for envs that it skips."""

    action_space = Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        self.left = 1 + (seed or 0) % 3
        return super().reset(seed=seed)

    def step(self, action):
        assert action in self.action_space
        self.left -= 1
        return self.observation_space.sample(), 0.0, not self.left, False, {}


def test_a_vector_env_gets_real_actions_for_the_envs_whose_episodes_have_ended():
    run = Training(FromFive)
    pool = pool_of(lambda num_envs: gymnasium.vector.SyncVectorEnv([FromFive] * num_envs), 3, vector_env=True)
    request = EpisodeRequest(snapshot=run.snapshot(), deterministic=True, episodes=3, seed=(0,))
    (chunk,) = make_sampler(pool, run.run.programs, lambda steps: None).play(request, Share())
    assert sorted(episode.length for episode in chunk.episodes) == [1, 2, 3]


def test_a_dqn_that_only_explores_passes_the_check_of_litert():
    run = Training(lambda: toys.BitFlip(11), algorithm="dqn", model={"hidden": [4]}, inference=SMALL_ENGINE)
    assert run.program.engine == SMALL_ENGINE
