import os
import re
import sys
from pathlib import Path

from in_process import code_in
from processes import ROOT, Command


def test_the_tutorial_works_as_it_is_written(tmp_path):
    (tmp_path / "tank.py").write_text(code_in("docs/tutorial.md", "class Tank"))
    (tmp_path / "tank.yaml").write_text(code_in("docs/tutorial.md", "env: tank:Tank"))
    (tmp_path / "use.py").write_text(code_in("docs/tutorial.md", "saved_model.load"))
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with Command(["bash", "-ec", commands + "python use.py"], tmp_path, env) as shell:
        output = shell.succeeds(300)
    short, long = map(float, re.findall(r"mean_return ([\d.]+)", output))
    low, high = map(float, re.search(r"Pump: ([\d.]+) .* and ([\d.]+)", output).groups())
    assert (short > 90, long > 450, low > 0.8, high < 0.2) == (True,) * 4, output
    assert "Warning" not in output
    assert (tmp_path / "runs/tank/plot.png").exists()
