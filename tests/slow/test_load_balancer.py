"""It measures latency, so it needs a quiet machine."""

import re
import sys

from processes import ROOT, Command


def test_the_learned_policy_beats_round_robin_and_adapts(tmp_path):
    with Command(
        [sys.executable, ROOT / "docs/examples/load_balancer.py", "--plot", "latency.png"], tmp_path
    ) as command:
        output = command.succeeds(300)
    print(output)
    lines = re.findall(r"(whole run|before|after) +(\S+) +mean +(\S+) ms +p99 +(\S+) ms +first backend +(\d+)%", output)
    found = {(span, name): [float(number) for number in numbers] for span, name, *numbers in lines}
    for span in ("whole run", "before", "after"):
        assert found[span, "learned"][0] < found[span, "round-robin"][0]
        assert found[span, "learned"][1] < found[span, "round-robin"][1]
    assert found["before", "learned"][2] > 80
    assert found["after", "learned"][2] < 15
