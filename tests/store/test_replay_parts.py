"""A large replay is stored in parts that checkpoints share, and is written while training goes on."""

import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import QUICK

import tfdist
from tfdist.algorithms.replay import Replay
from tfdist.core.experience import Experience
from tfdist.core.spaces import Spaces
from tfdist.store import replay_parts
from tfdist.store.checkpoints import Checkpoint, CheckpointWriter, newest_first, read_latest, under
from tfdist.store.files import Damaged, WriteError

SPACES = Spaces(Box(0, 1, (50,)), Discrete(9))
DQN = {"name": "dqn", "batch_steps": 64, "replay_steps": 500, "learning_starts": 64, "minibatch_steps": 8}
RUN = {**QUICK, "env": "toys:Match", "model": {"hidden": []}, "evaluation": False, "max_policy_lag": 0}
RUN |= {"algorithm": DQN | {"samples_per_insert": 1}, "checkpoints": {"every_steps": 128}}


@pytest.fixture(scope="module", autouse=True)
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay_parts, "LARGE_BYTES", 0)
        patch.setattr(replay_parts, "_LEAST_PART_BYTES", 2000)
        yield


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    return tfdist.train(RUN, steps=768, directory=tmp_path_factory.mktemp("parts")).directory


@pytest.fixture(scope="module")
def policy(stored_run):
    return Checkpoint.read(newest_first(stored_run / "checkpoints")[0], policy_only=True)


class Saver:
    """Fills a replay from three envs, and saves it with a policy."""

    def __init__(self, policy, folder, capacity=200, exponent=0.0, keep=3, resumes=False):
        self.policy = policy
        self.folder = folder
        self.generator = np.random.default_rng(0)
        self.replay = Replay(SPACES, capacity, None, exponent)
        self.current = self.generator.random((3, 50), np.float32)
        resumed = read_latest(folder, lambda _: None) if resumes else None
        self.steps = resumed.about["counters"]["steps"] if resumed else 0
        if resumed:
            self.replay.load_state(under(resumed.state, "replay/"))
        self.writer = CheckpointWriter(keep, resumed)

    def add(self, batches=1):
        for _ in range(batches):
            frames = np.concatenate([self.current[None], self.generator.random((4, 3, 50), np.float32)])
            self.current = frames[-1]
            never = np.zeros((4, 3), bool)
            fields = {"observations": frames[:-1], "next_observations": frames[1:], "env_indices": np.arange(3)}
            fields |= {"actions": self.generator.integers(9, size=(4, 3)), "rewards": self.generator.random((4, 3))}
            fields |= {"terminated": self.generator.random((4, 3)) < 0.1, "truncated": never, "discounts": ~never}
            self.replay.add(Experience(**dict.fromkeys(Experience.__dataclass_fields__) | fields))
            self.replay.prioritize(self.generator.integers(self.replay.size, size=5), self.generator.random(5))

    def prepare(self):
        """Returns the function that writes the checkpoint, and what that checkpoint must hold."""
        self.steps += 1
        ring = self.replay.ring()
        state = self.replay.state()
        own = {f"replay/{name}": array for name, array in state.items() if name not in ring.columns}
        checkpoint = replace(self.policy, about={"counters": {"steps": self.steps}}, state=own)
        expected = {name: array.copy() for name, array in state.items()}
        return self.writer.prepare(checkpoint, {"replay": ring}, self.folder), expected

    def save(self):
        write, expected = self.prepare()
        write()
        return expected

    def files(self):
        return {path.name: path.stat().st_size for path in (self.folder / "replay").iterdir()}


def replay_in(checkpoint):
    return dict(under(checkpoint.state, "replay/"))


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=1, max_size=5), st.sampled_from([0.0, 0.6]))
def test_each_kept_checkpoint_holds_the_replay_as_it_was_when_its_save_began(policy, tmp_path_factory, saves, exponent):
    saver = Saver(policy, tmp_path_factory.mktemp("saves"), exponent=exponent)
    expected = []
    for batches, resumes in saves:
        saver.add(batches + (not expected))
        write, state = saver.prepare()
        expected.append(state)
        training = threading.Thread(target=saver.add, args=(20 * resumes or 1,))  # 20 would overwrite all of it
        training.start()
        training.join(0.01)
        write()
        training.join()
        if resumes:
            saver = Saver(policy, saver.folder, exponent=exponent, resumes=True)
    found = [replay_in(Checkpoint.read(path)) for path in newest_first(saver.folder)]
    np.testing.assert_equal(found, expected[::-1][:3])


def test_a_save_writes_little_more_than_two_copies_of_the_new_rows(policy, tmp_path):
    saver = Saver(policy, tmp_path, capacity=1000)
    saver.add(100)
    saver.save()
    before = saver.files()
    saver.add(4)
    saver.save()
    written = sum(size for name, size in saver.files().items() if name not in before)
    assert 0.04 < written / sum(before.values()) < 0.08


@pytest.mark.parametrize(("keep", "copies"), [(1, 1), (3, 2)])
def test_the_disk_use_stays_bounded(policy, tmp_path, keep, copies):
    saver = Saver(policy, tmp_path, keep=keep)
    (tmp_path / "replay").mkdir()
    (tmp_path / "replay/.rows-of-a-killed-run.partial").touch()
    for _ in range(40):
        saver.add()
        saver.save()
    rows = sum(len(np.load(tmp_path / "replay" / name)["reward"]) for name in saver.files())
    assert 200 <= rows / copies < 270


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_one_damaged_file_costs_nothing(policy, tmp_path, damage):
    saver = Saver(policy, tmp_path)
    saver.add(5)
    expected = saver.save()
    damage(tmp_path / "replay" / min(saver.files()))
    warnings = []
    np.testing.assert_equal(replay_in(read_latest(tmp_path, warnings.append)), expected)
    assert "nothing is lost" in warnings[0]
    Saver(policy, tmp_path, resumes=True).save()
    assert read_latest(tmp_path, pytest.fail).damaged_files() == set()


def test_a_checkpoint_whose_new_rows_are_lost_gives_way_to_the_one_before(policy, tmp_path):
    saver = Saver(policy, tmp_path)
    saver.add(5)
    expected = saver.save()
    before = saver.files()
    saver.add(2)
    saver.save()
    for name in saver.files().keys() - before:
        (tmp_path / "replay" / name).unlink()
    warnings = []
    np.testing.assert_equal(replay_in(read_latest(tmp_path, warnings.append)), expected)
    assert "using the one before it" in warnings[0]
    shutil.rmtree(tmp_path / "replay")
    with pytest.raises(Damaged, match=r"its replay needs .*rows-.*none is older"):
        read_latest(tmp_path, warnings.append)


@pytest.mark.parametrize(
    ("keep", "damage"),
    [(3, shutil.rmtree), (1, lambda folder: min(folder.iterdir()).write_bytes(b""))],
    ids=["all deleted", "one emptied"],
)
def test_parts_that_are_lost_in_mid_run_are_written_again(policy, tmp_path, keep, damage):
    saver = Saver(policy, tmp_path, keep=keep)
    saver.add(5)
    saver.save()
    damage(tmp_path / "replay")
    expected = saver.save()
    np.testing.assert_equal(replay_in(read_latest(tmp_path, pytest.fail)), expected)


def test_a_part_that_cannot_be_read_for_now_costs_no_checkpoint(policy, tmp_path):
    saver = Saver(policy, tmp_path, keep=1)
    saver.add(5)
    saver.save()
    (part := tmp_path / "replay" / min(saver.files())).unlink()
    part.mkdir()
    with pytest.raises(tfdist.ConfigError, match="cannot read"):
        read_latest(tmp_path, pytest.fail)


def test_a_save_that_is_cut_off_at_any_file_leaves_the_last_checkpoint_whole(policy, tmp_path, monkeypatch):
    saver = Saver(policy, tmp_path, keep=1)
    saver.add(20)
    expected = saver.save()
    saver.add(3)
    rename = type(tmp_path).replace
    for renames in range(99):
        calls = iter(range(renames))
        with monkeypatch.context() as patch:
            patch.setattr(type(tmp_path), "replace", lambda *paths, calls=calls: (next(calls), rename(*paths)))
            try:
                saver.save()
                break
            except RuntimeError:  # a generator has turned the StopIteration into this
                np.testing.assert_equal(replay_in(read_latest(tmp_path, pytest.fail)), expected)
    assert 4 < renames < 20


def test_a_copied_run_resumes_as_one_whose_replay_is_in_the_checkpoint(stored_run, tmp_path, monkeypatch):
    copy = shutil.copytree(stored_run, tmp_path / "copy")
    parted = tfdist.train(copy, steps=896, progress=False)
    assert Checkpoint.read(newest_first(copy / "checkpoints")[0]).about["format"] == 2
    monkeypatch.setattr(replay_parts, "LARGE_BYTES", 2**30)
    tfdist.train(RUN, steps=768, directory=tmp_path / "whole")
    monkeypatch.setattr(replay_parts, "LARGE_BYTES", 0)
    assert Checkpoint.read(newest_first(tmp_path / "whole/checkpoints")[0]).about["format"] == 1
    assert tfdist.train(tmp_path / "whole", steps=896, progress=False).weights_sha256 == parted.weights_sha256


def test_a_checkpoint_without_its_parts_is_still_a_warm_start(stored_run, tmp_path):
    alone = shutil.copy(newest_first(stored_run / "checkpoints")[0], tmp_path)
    assert tfdist.train(RUN, steps=64, warm_start=alone, directory=tmp_path / "run").steps == 64


def test_a_run_without_its_parts_is_still_a_warm_start(stored_run, tmp_path):
    copy = shutil.copytree(stored_run, tmp_path / "copy", ignore=shutil.ignore_patterns("replay"))
    assert tfdist.train(RUN, steps=64, warm_start=copy, directory=tmp_path / "run").steps == 64


def test_a_run_outlives_the_deletion_of_its_checkpoints_during_a_save(tmp_path, monkeypatch):
    replacing = replay_parts.replacing

    def delete_once(path):
        monkeypatch.setattr(replay_parts, "replacing", replacing)
        shutil.rmtree(tmp_path / "checkpoints")
        return replacing(path)

    monkeypatch.setattr(replay_parts, "replacing", delete_once)
    tfdist.train(RUN, steps=384, directory=tmp_path)
    assert read_latest(tmp_path / "checkpoints", pytest.fail).about["counters"]["steps"] == 384


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    may_write = threading.Event()
    write = replay_parts.RingSave.write
    monkeypatch.setattr(replay_parts.RingSave, "write", lambda save: may_write.wait(20) and write(save))
    events = []

    class Watcher(tfdist.Callback):
        def on_update(self, update):
            events.append(update.steps)
            if update.steps == 256:
                may_write.set()

        def on_checkpoint(self, saved):
            events.append(f"saved {saved.steps} {saved.path.exists()}")

    tfdist.train(RUN, steps=256, directory=tmp_path, callbacks=[Watcher()])
    assert events == [64, 128, 192, 256, "saved 128 True", "saved 256 True"]


def test_a_failure_in_the_background_ends_the_run_with_a_last_save(tmp_path, monkeypatch):
    write = replay_parts.RingSave.write

    def fail_once(save):
        monkeypatch.setattr(replay_parts.RingSave, "write", write)
        raise WriteError("the disk has failed")

    monkeypatch.setattr(replay_parts.RingSave, "write", fail_once)
    with pytest.raises(tfdist.TfdistError, match="the disk has failed"):
        tfdist.train(RUN, steps=640, directory=tmp_path)
    assert 128 <= read_latest(tmp_path / "checkpoints", pytest.fail).about["counters"]["steps"] <= 256
