import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from toys import BitFlip

import tfdist
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.spaces import Spaces
from tfdist.reporting.advice import fewer_steps, long_first_wait

NUMBERS, GOALS = Box(-1, 1, (2,)), BitFlip().observation_space


@pytest.mark.parametrize(
    ("spaces", "settings", "advised"),
    [
        ((NUMBERS, NUMBERS), {}, "algorithm=crossq"),
        ((NUMBERS, NUMBERS), {"algorithm": "crossq"}, ""),
        ((GOALS, NUMBERS), {"algorithm": "sac"}, "algorithm=crossq algorithm.hindsight=true"),
        ((NUMBERS, Discrete(2)), {}, "algorithm=dqn algorithm.samples_per_insert=128"),
        ((NUMBERS, NUMBERS), {"model": {"memory": "gru"}}, "algorithm.epochs=20"),
        ((NUMBERS, MultiDiscrete([2, 2])), {}, "algorithm=dqn algorithm.samples_per_insert=128"),
        ((GOALS, Box(0, float("inf"))), {}, "algorithm.epochs=20"),
    ],
)
def test_the_advice_names_settings_that_suit_the_run(spaces, settings, advised):
    text = fewer_steps(tfdist.Config(env="X", **settings), EnvSpaces.of_one(Spaces(*spaces)))
    assert text.partition("try ")[2].removesuffix(".") == advised


def test_a_long_wait_for_the_first_update_is_put_in_minutes_with_the_setting_that_causes_it():
    ppo, crossq = tfdist.Config(env="X"), tfdist.Config(env="X", algorithm="crossq")
    assert "after 17:04, when 2,048 steps are in. To begin sooner, lower algorithm.batch_steps" in long_first_wait(
        ppo, 2
    )
    assert "lower algorithm.learning_starts" in long_first_wait(crossq, 1)
    assert long_first_wait(ppo, 100) == long_first_wait(ppo, 2, steps_so_far=2048) == ""
