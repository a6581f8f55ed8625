import pytest
from processes import rows, tfdist_command


@pytest.mark.timeout(900)
def test_an_env_that_takes_60_s_to_start_and_1_s_a_step_trains_on_the_default_timeouts(tmp_path):
    (tmp_path / "slow").touch()
    words = [
        "env=toys:Puppet",
        "env_kwargs={folder: ., start_seconds: 60}",
        "steps=2048",
        "workers=16",
        "directory=run",
    ]
    with tfdist_command("train", *words, folder=tmp_path) as command:
        output = command.succeeds(800)
    assert "waiting for the envs of worker-0" in output
    assert len({line.partition("+")[2] for line in output.splitlines() if " sampled" in line}) > 5
    assert rows(tmp_path / "run/metrics.jsonl")[-1]["worker_restarts"] == 0
