import pytest
from examples import CHECKS, numbers, run_example, run_example_in_this_process
from in_process import QUICK, SEED, code_in
from processes import ROOT

ON_A_CLUSTER = "custom_env"
LONGEST = ("card_game", "existing_model", "inventory", "pretrained_encoder")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "curriculum"))
        for name in CHECKS
        if name not in (ON_A_CLUSTER, *LONGEST)
    ],
)
def test_the_example_learns_in_this_process(name, tmp_path, monkeypatch, capsys, tf):
    monkeypatch.chdir(tmp_path)
    run_example_in_this_process(name, capsys)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("exec", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != ON_A_CLUSTER)) for name in CHECKS]
)
def test_the_example_learns_on_a_cluster(name, start_method, tmp_path):
    run_example(name, start_method, tmp_path)


PAINT_SHOP = (ROOT / "docs/examples/paint_shop.py").read_text()


def test_the_page_on_sets_quotes_its_example():
    assert code_in("docs/sets.md", "class PaintShop") in PAINT_SHOP
    assert code_in("docs/sets.md", "def step") in PAINT_SHOP
    assert code_in("docs/sets.md", "tfdist.train") in PAINT_SHOP


def paint_shop_margins(capsys, settings, days):
    """Runs the example. Returns how much more than the policy each rule costs, and the standard errors of that."""
    source = PAINT_SHOP.replace("env=PaintShop,", f"env=PaintShop, **{settings},").replace(
        "range(300)", f"range({days})"
    )
    exec(source, {"__name__": "__main__"})
    output = capsys.readouterr().out
    print(output)
    return numbers(r"costs (-?\d+) more", output), numbers(r"standard error of (\d+)", output)


def test_the_paint_shop_compares_its_policy_with_three_rules(tmp_path, monkeypatch, capsys, tf):
    monkeypatch.chdir(tmp_path)
    (shortest, apparent, wheel), _ = paint_shop_margins(capsys, {**QUICK, "steps": 1, "evaluation": False}, days=20)
    assert shortest > apparent > wheel


@pytest.mark.slow
def test_the_paint_shops_policy_beats_each_rule_by_two_standard_errors(tmp_path, monkeypatch, capsys, tf):
    monkeypatch.chdir(tmp_path)
    margins, errors = paint_shop_margins(capsys, {"seed": SEED}, days=300)
    assert [margin > 2 * error for margin, error in zip(margins, errors, strict=True)] == [True] * 3
