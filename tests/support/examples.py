"""Runs the scripts in docs/examples, and says what each must print."""

import re
import sys

from processes import ROOT, Command


def numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


def check_custom_env(output):
    cold, warm = numbers(r"with ([\d.]+) kW", output)
    assert 5 >= cold > warm + 1 >= 1


def check_existing_model(output):
    assert len(numbers(r"Before: ([\d.]+)", output)) == 1, "with no __main__ guard, the top level runs once"
    assert numbers(r"After: ([\d.]+)", output)[0] > 0.8


def check_inventory(output):
    assert numbers(r"Profit: (-?[\d.]+)", output)[0] > 60


def check_pretrained_encoder(output):
    losses = numbers(r"Prediction loss: ([\d.]+)", output)
    # The action is no input. A push changes two of the 4 numbers by 0.195 and 0.29, which alone costs up to 0.031.
    assert losses[-1] < min(losses[0], 0.031)
    assert numbers(r"Return: ([\d.]+)", output)[0] > 150
    assert "Encoder unchanged: True" in output


def check_reinforce(output):
    assert numbers(r"Round \d+: return (\d+)", output)[-1] >= 400
    assert len((ROOT / "docs/examples/reinforce.py").read_text().splitlines()) < 40


def check_validation(output):
    assert 150 <= max(numbers(r"episodes: (\d+)", output)) <= 200
    assert numbers(r"Stopped at step (\d+)", output)[0] < 100_000


def check_card_game(output):
    assert numbers(r"takes ([\d.]+) tricks", output)[0] > 2.4


def check_curriculum(output):
    assert "in 100% of episodes, in 12 steps" in output


CHECKS = {name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")}


def run_example(name, start_method, folder):
    source = (ROOT / f"docs/examples/{name}.py").read_text()
    source, calls = re.subn(r"tfdist\.(train|Chief)\(", rf'\g<0>start_method="{start_method}", ', source)
    assert calls == 1
    (folder / "example.py").write_text(source)
    with Command([sys.executable, "example.py"], folder) as command:
        CHECKS[name](command.succeeds(300))
        command.leaves_nothing()


def run_example_in_this_process(name, capsys):
    """Runs an example with `workers=0`, in the working directory."""
    source = re.sub(r", workers=\d+", "", (ROOT / f"docs/examples/{name}.py").read_text())
    exec(re.sub(r"tfdist\.(train|Chief)\(", r"\g<0>workers=0, ", source), {"__name__": "__main__"})
    CHECKS[name](capsys.readouterr().out)
