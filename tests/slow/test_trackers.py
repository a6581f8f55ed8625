"""The examples for MLflow and Weights & Biases, with their real clients: on a local store, and offline."""

import json
import subprocess
import sys

import pytest
from processes import ROOT, Command

# Behind the project's own packages, so that the client's dependencies replace none of them.
RUN = "import runpy, sys; sys.path.append('side'); runpy.run_path(sys.argv[1])"
LOCAL = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient("sqlite:///mlflow.db")
(run,) = client.search_runs(["0"])
names = ("policy_loss", "evaluation/mean_return")
print("STEPS", json.dumps([[row.step for row in client.get_metric_history(run.info.run_id, name)] for name in names]))
"""
READ_WANDB = """
import glob, json, struct
from wandb.proto.wandb_internal_pb2 import Record
data, at, record, rows = open(*glob.glob("wandb/offline-run-*/*.wandb"), "rb").read(), 7, b"", []
while at + 7 <= len(data):  # LevelDB's log format: blocks of 32 kB, and records that may span them
    if (room := 32768 - at % 32768) < 7:
        at += room
        continue
    _, size, kind = struct.unpack_from("<IHB", data, at)
    record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
    if kind in (1, 4):
        items, record = Record.FromString(record).history.item, b""
        rows.append({item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items})
names = ("policy_loss", "evaluation/mean_return")
print("STEPS", json.dumps([[row["steps"] for row in rows if name in row] for name in names]))
"""


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "packages", "reader"),
    [("mlflow", ["mlflow-skinny", "sqlalchemy", "alembic"], READ_MLFLOW), ("wandb", ["wandb"], READ_WANDB)],
    ids=["mlflow", "wandb"],
)
def test_the_tracker_gets_every_event_at_its_step(name, packages, reader, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "side", *packages], check=True)
    (tmp_path / "read.py").write_text(reader)
    for script in (ROOT / f"docs/examples/log_to_{name}.py", "read.py"):
        with Command([sys.executable, "-c", RUN, script], tmp_path, LOCAL) as command:
            output = command.succeeds(300)
    updates, evaluations = json.loads(output.partition("STEPS")[2].splitlines()[0])
    assert [0, *sorted(updates)] == sorted(evaluations) == list(range(0, 20481, 2048))
