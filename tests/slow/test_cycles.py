import random
import signal
import time

import pytest
from processes import status_of, tfdist_command


@pytest.mark.timeout(3600)
def test_50_starts_all_end_cleanly(tmp_path):
    """Each start resumes one run. It is finished, or is signalled while it starts or trains."""
    choices = random.Random(0)
    for cycle in range(50):
        ending = [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL][cycle % 4]
        before = status_of(tmp_path / "run")["steps"]
        steps = 10**9 if ending else before + 4096
        with tfdist_command(
            "train", "env=CartPole-v1", "directory=run", "xla=false", f"steps={steps}", folder=tmp_path
        ) as command:
            if ending:
                command.says("Training ppo")
                if cycle % 8 < 4:
                    command.until(lambda: status_of(tmp_path / "run")["steps"] > before + 2048, "it trained")  # noqa: B023
                time.sleep(choices.uniform(0, 1 if cycle % 8 < 4 else 12))
                command.process.send_signal(ending)
            expected = 0 if not ending else -ending if ending == signal.SIGKILL else 128 + ending
            assert command.wait(30 if ending else 150) == expected, f"cycle {cycle}:\n{command.output}"
            command.leaves_nothing()
