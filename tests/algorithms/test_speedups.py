"""The algorithms' short cuts give what the long way gives."""

import numpy as np
import pytest
import toys
from gymnasium.spaces import Box
from in_process import Training

from tfdist.core.chunk import Unrolls
from tfdist.store import tracked


class Static(toys.Steady):
    observation_space = Box(0, 255, (8, 8), np.uint8)

    def _observe(self):
        return self.np_random.integers(256, size=(8, 8), dtype=np.uint8)


def test_a_cnn_reuses_the_next_rows_value_except_where_an_episode_ends():
    run = Training(Static, env_kwargs={"ending": "truncated"}, algorithm={"batch_steps": 20, "unroll_steps": 10})
    batch, network = run.batch(), run.network
    expected = network(batch.next_observations).value
    assert batch.truncated[:-1].any()
    np.testing.assert_allclose(run.algorithm.next_values(batch, network.unroll(batch)), expected, atol=1e-5)


def test_compiling_ahead_changes_no_variable():
    run = Training(
        toys.Match, xla=True, model={"hidden": [4]}, algorithm={"name": "impala", "batch_steps": 8, "unroll_steps": 4}
    )
    weights, state = run.snapshot().sha256(), tracked.capture(run.algorithm.tracked())
    run.algorithm.warm_up(Unrolls.blank(run.network.spaces, 0, 4, range(2), 0).experience(run.network.spaces))
    np.testing.assert_equal(tracked.capture(run.algorithm.tracked()), state)
    assert run.snapshot().sha256() == weights != run.train(1).snapshot().sha256()


@pytest.mark.parametrize(
    ("steps", "xla", "expected"), [(64, None, False), (64, True, True), (65, None, True), (10**6, False, False)]
)
def test_a_run_of_a_few_updates_does_not_wait_for_xla(steps, xla, expected, tf):
    settings = {"steps": steps, "xla": xla, "model": {"hidden": []}, "algorithm": {"batch_steps": 8, "unroll_steps": 4}}
    compiled = Training(toys.Match, **settings).algorithm.compile(lambda x: x + 1)
    assert compiled(1.0) == 2
    assert ("_XlaMustCompile" in next(iter(compiled._concrete.values())).function_def.attr) == expected
