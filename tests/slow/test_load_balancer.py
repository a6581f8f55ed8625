"""It measures latency, so it needs a quiet machine."""

import re
import sys

from processes import ROOT, Command


def test_the_gate_promotes_a_winning_policy_with_no_harm_meanwhile(tmp_path):
    words = [sys.executable, ROOT / "docs/examples/load_balancer.py", "--plot", "latency.png"]
    with Command(words, tmp_path) as command:
        output = command.succeeds(380)
    print(output)
    means = dict(re.findall(r"(\w+ +\S+) +mean +(\S+) ms", output))
    means = {tuple(key.split()): float(mean) for key, mean in means.items()}
    for span in ("run", "before", "after"):
        assert means[span, "learned"] < 0.95 * means[span, "least-connections"]
    assert "promoted version" in output
    assert int(re.search(r"the worst 10 s: (\S+)%", output)[1]) <= 15
    shares = dict(re.findall(r"after +(\S+) .* new backend +(\d+)%", output))
    assert int(shares["learned"]) > int(shares["least-connections"])
