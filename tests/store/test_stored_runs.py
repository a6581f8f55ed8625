"""Real chiefs resume the runs that release 0.1 stored."""

import shutil

import numpy as np
import pytest
from processes import ROOT, free_address, rows, wait_until
from store import BATCH, LIVE, OWN_LOOP, SPACES

import tfdist
from tfdist.config.loading import load_config
from tfdist.config.resuming import find_changes
from tfdist.config.writing import plain


@pytest.fixture(params=sorted(ROOT.glob("tests/released/format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stored_run_trains_on(stored, workers):
    assert load_config(stored / "ppo/config.yaml").workers == 1
    result = tfdist.train(stored / "ppo/config.yaml", directory=stored / "ppo", steps=128, workers=workers)
    assert (result.steps, result.updates) == (128, 4)
    assert [row["steps"] for row in rows(stored / "ppo/evaluations.jsonl")] == [64, 128]
    config = load_config(stored / "ppo/config.yaml")
    assert (config.workers, config.envs_per_worker, config.envs) == (workers, 2, None)


def test_a_stored_loop_resumes_with_what_it_tracked(stored):
    track = {"notes": {}, "generator": np.random.default_rng(), "counts": np.zeros(3, int)}
    with tfdist.Chief(OWN_LOOP, track=track, workers=0, directory=stored / "own") as chief:
        assert (next(chief.batches(**BATCH)).policy_versions == 1).all()
    assert (track["notes"], track["counts"].tolist()) == ({"best": (1, 2.5)}, [0, 1, 2])
    assert track["generator"].random() == np.random.default_rng(7).random()


def test_a_stored_cache_serves(stored):
    with tfdist.Agent(free_address(), **SPACES, fallback=lambda _: 0, cache=stored / "served.zip") as agent:
        assert agent.act([0, 0]).policy_version is not None


def test_a_stored_live_run_stays_as_it_was_deployed(stored):
    with (
        tfdist.Chief(LIVE, directory=stored / "live") as chief,
        tfdist.Agent(chief.address, **SPACES, fallback=lambda _: 0) as agent,
    ):
        wait_until(lambda: agent.stats()["connected"], "the trainer")
        assert {"pinned": True, "policy_version": 1, "deployment": "direct"}.items() <= agent.stats().items()


def test_a_trainer_on_another_port_has_changed_no_setting(stored):
    before = plain(load_config(stored / "live/config.yaml"))
    after = plain(load_config(stored / "live/config.yaml", ["cluster.chief=127.0.0.1:35441"]))
    assert list(find_changes(before, after, after)) == []
