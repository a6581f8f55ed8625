"""Real chiefs resume the runs that earlier releases stored, and are sent the messages that were recorded then."""

import base64
import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import ROOT, free_address, rows, wait_until
from store import BATCH, LIVE, OWN_LOOP, SPACES

import tfdist
from tfdist.wire.calls import CALLS, Refused
from tfdist.wire.client import Client
from tfdist.wire.credentials import Credentials


@pytest.fixture(params=sorted(ROOT.glob("tests/released/format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def recorded(path, call, having=None, **changes):
    """The first request of that call that sets the field `having`, or is of that job."""
    entries = (entry for entry in rows(path) if entry["call"] == call)
    entry = next(e for e in entries if having in (None, e["request_fields"].get("job"), *e["request_fields"]))
    request = CALLS[call].request.FromString(base64.b64decode(entry["request"]))
    request.MergeFrom(type(request)(**changes))
    return request


def test_a_stored_run_trains_on(stored):
    result = tfdist.train(stored / "ppo/config.yaml", directory=stored / "ppo", steps=128)
    assert (result.steps, result.updates) == (128, 4)
    assert [row["steps"] for row in rows(stored / "ppo/evaluations.jsonl")] == [64, 128]


def test_a_stored_loop_resumes_and_takes_a_recorded_workers_report(stored):
    calls, address = stored / "worker-calls.jsonl", free_address()
    track = {"notes": {}, "generator": np.random.default_rng(), "counts": np.zeros(3, int)}

    def be_the_worker(client):
        join = recorded(calls, "Join", "worker")
        join.host.tfdist_version = tfdist.__version__  # a worker must be of its chief's release
        member = client.call_until_answered("Join", join).member
        wait_until(lambda: client.call("Prepare", recorded(calls, "Prepare", member=member)).files, "the graph")
        idle = CALLS["Report"].request(member=member)
        work = wait_until(lambda: (found := client.call("Report", idle)).id and found, "an assignment")
        report = recorded(calls, "Report", "unrolls", member=member, assignment=work.id, policy_version=1)
        report.unrolls[0].policy_versions.data = np.ones((16, 2), np.int64).tobytes()
        client.call("Report", report)
        client.call("Heartbeat", CALLS["Heartbeat"].request(host=join.host, leaving=True))

    settings = {"cluster": {"chief": address, "worker": []}, "timeouts": {"join": 60}, "directory": stored / "own"}
    with ThreadPoolExecutor(1) as thread, contextlib.closing(Client(address, Credentials())) as client:
        worker = thread.submit(be_the_worker, client)
        with tfdist.Chief(OWN_LOOP, track=track, **settings) as chief:
            batch = next(chief.batches(**BATCH))
            worker.result()
    assert batch.observations.tolist() == json.loads((stored / "expected.json").read_text())["batch_observations"]
    assert (track["notes"], track["counts"].tolist()) == ({"best": (1, 2.5)}, [0, 1, 2])
    assert track["generator"].random() == np.random.default_rng(7).random()


def test_a_stored_live_run_keeps_its_pin_and_serves_an_agent_of_another_release(stored):
    calls = stored / "agent-calls.jsonl"
    with tfdist.Agent(free_address(), **SPACES, cache=stored / "served.zip") as agent:
        assert agent.act([0, 0]).policy_version is not None
    with (
        tfdist.Chief(LIVE, directory=stored / "live") as chief,
        contextlib.closing(Client(chief.address, Credentials())) as client,
    ):
        member = client.call("Join", recorded(calls, "Join", "agent", host={"tfdist_version": "0.0.1"})).member
        assert client.call("Prepare", recorded(calls, "Prepare", member=member)).files
        reply = client.call("Feed", recorded(calls, "Feed", "transitions", member=member))
        assert (reply.accepted, reply.pinned, client.call("Pin", recorded(calls, "Pin")).version) == (True, True, 1)
        with pytest.raises(Refused, match="not one that it knows"):
            client.call("Pin", CALLS["Pin"].request())
