import pytest
import toys

import tfdist
from tfdist.store.checkpoints import Checkpoint, newest_first

QUICK = {"env": toys.Match, "model": {"hidden": [8]}, "xla": False, "evaluation": False, "progress": False}


class Metrics(tfdist.Callback):
    def __init__(self):
        self.updates = []

    def on_update(self, update):
        self.updates.append(update)


@pytest.mark.slow
def test_dqns_gradient_steps_do_not_depend_on_the_number_of_workers(tmp_path):
    settings = {"name": "dqn", "learning_starts": 300, "samples_per_insert": 3, "minibatch_steps": 32}
    for workers in (1, 8):
        log, folder = Metrics(), tmp_path / str(workers)
        tfdist.train(QUICK, algorithm=settings, steps=2560, workers=workers, directory=folder, callbacks=[log])
        state = Checkpoint.read(newest_first(folder / "checkpoints")[0]).state
        (taken,) = [int(state[key]) for key in state if key.startswith("optimizer") and state[key].dtype.kind in "iu"]
        assert taken == sum(update.metrics["gradient_steps"] for update in log.updates) == (2560 - 300) * 3 // 32


def test_a3c_reaches_its_goal_by_applying_each_workers_gradient(tmp_path):
    log, settings = Metrics(), {"name": "a3c", "learning_rate": 0.03, "discount": 0, "normalize_observations": True}
    more = {"workers": 2, "max_policy_lag": 3, "stop_at_return": 4.9, "directory": tmp_path, "callbacks": [log]}
    result = tfdist.train(QUICK, algorithm=settings, **more)
    assert result.steps < 50_000
    assert [update.steps for update in log.updates[:3]] == [256, 512, 768]
    assert [result.policy.act([cue]) for cue in (-1, 1)] == [0, 1]


def test_an_algorithm_of_the_users_own_trains_by_name(tmp_path):
    result = tfdist.train(QUICK, algorithm="own_algorithm:Reinforce", steps=5000, workers=0, directory=tmp_path)
    assert [result.policy.act([cue]) for cue in (-1, 1)] == [0, 1]
