import pytest
from examples import CHECKS, run_example, run_example_in_this_process

ON_A_CLUSTER = "custom_env"
LONGEST = ("card_game", "existing_model", "inventory", "pretrained_encoder")


@pytest.mark.parametrize("name", [name for name in CHECKS if name not in (ON_A_CLUSTER, *LONGEST)])
def test_the_example_learns_in_this_process(name, tmp_path, monkeypatch, capsys, tf):
    monkeypatch.chdir(tmp_path)
    run_example_in_this_process(name, capsys)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("exec", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != ON_A_CLUSTER)) for name in CHECKS]
)
def test_the_example_learns_on_a_cluster(name, start_method, tmp_path):
    run_example(name, start_method, tmp_path)
