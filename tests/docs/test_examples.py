import pytest
from examples import CHECKS, run_example

LONGEST = ("card_game", "curriculum", "existing_model", "inventory", "pretrained_encoder", "validation")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONGEST)) for name in CHECKS])
def test_the_example_learns(name, tmp_path):
    run_example(name, "exec" if name == "card_game" else "fork", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_the_example_learns_with_the_other_start_method(name, tmp_path):
    run_example(name, "fork" if name == "card_game" else "exec", tmp_path)
