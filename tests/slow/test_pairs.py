"""Each pair of features works, through a resume and an export, or is refused by name before a step is taken."""

import contextlib
import re
import threading

import numpy as np
import pyarrow.parquet
import pytest
from exports import opened
from pair_parts import Noise
from pairs import cover, refusals_of
from processes import free_address, rows, tfdist_command

import tfdist
from tfdist.config.algorithms import BUILT_IN, ReplaySettings
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces

WORKING, REFUSED = cover()
ENVS = {
    "vector": {"env": "pair_parts:vector", "vector_env": True},
    "threads": {"env_threads": True},
    "team": {"env": "pair_parts:Team", "policies": {"red": {"agents": "red"}, "blue": {"agents": "blue"}}},
    "self_play": {"env": "pair_parts:turns", "self_play": {"every_steps": 32}},
}
SETTINGS = {"usual": {}, "elapsed": {"elapsed": "seconds"}, "critic_only": {"critic_only": "secret"}}
SETTINGS["learners"] = {"learners": 2}
MODELS = {"default": {"hidden": [8]}, "recurrent": {"hidden": [8], "memory": "lstm", "memory_size": 4}}


def spaces_of(case):
    observations = {"dict": "dict", "sets": "sets", "image": "image", "hindsight": "goal"}.get(case.env, "flat")
    return {"observations": observations, "actions": case.actions, "has_secret": case.setting == "critic_only"}


def choose_of(case):
    return "jobs" if case.actions.endswith("item") else None


@contextlib.contextmanager
def service(case, address, **options):
    """A live agent that plays the env in a thread."""
    env, stopping = Noise(**spaces_of(case)), threading.Event()

    def play_an_episode():
        (observation, info), truncated = env.reset(), False
        while not truncated:
            decision = agent.act(observation, stream="only", mask=info.get("action_mask"))
            observation, reward, _, truncated, info = env.step(decision.action)
            agent.reward(decision.id, reward)
        agent.end_episode("only", observation, truncated=True)

    def serve():
        while not stopping.wait(0.05):
            play_an_episode()

    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with tfdist.Agent(address, **spaces, choose=choose_of(case), **options) as agent:
        for _ in range(20):
            play_an_episode()
        (thread := threading.Thread(target=serve)).start()
        try:
            yield
            assert thread.is_alive()
        finally:
            stopping.set()
            thread.join()


def settings_of(case, folder):
    algorithm = {"name": case.algorithm, "batch_steps": 32, "unroll_steps": 8}
    if issubclass(BUILT_IN[case.algorithm][0], ReplaySettings):
        algorithm |= {"replay_steps": 2000, "learning_starts": 0, "minibatch_steps": 16, "samples_per_insert": 2}
    if case.env == "hindsight":
        algorithm["hindsight"] = True
    settings = {"env": "pair_parts:Noise", "env_kwargs": spaces_of(case), **ENVS.get(case.env, {})}
    settings |= {"algorithm": algorithm, "model": MODELS.get(case.model, f"pair_parts:{case.model}")}
    settings["choose"] = choose_of(case)
    if case.source == "agents":
        env = Noise(**settings.pop("env_kwargs"))
        settings |= {"env": None, "observation_space": env.observation_space, "action_space": env.action_space}
    else:
        settings["evaluation"] = {"episodes": 2, "every_steps": 10**6}
    if case.source == "data":
        with service(case, free_address(), record=folder / "record"):
            settings["data"] = folder / "record"
        if case.setting == "elapsed":  # a live agent records no times
            for path in settings["data"].glob("*.parquet"):
                table = pyarrow.parquet.read_table(path)
                table = table.append_column("seconds", [np.full(len(table), 2.5)])
                pyarrow.parquet.write_table(table, path)
    return {**settings, **SETTINGS[case.setting], "directory": folder / "run"}


class UntilRefused(tfdist.Callback):
    """Holds up a run that needs no workers, until one has been told so."""

    def __init__(self, worker):
        self.worker = worker

    def on_update(self, update):
        assert self.worker.wait() != 0
        assert re.search("live agents|stored data", self.worker.output), self.worker.output


def train(case, folder, *run, **settings):
    cluster, callbacks = {"chief": free_address()}, []
    needs_workers = case.source != "agents" and not BUILT_IN[case.algorithm][0].is_offline
    with contextlib.ExitStack() as stack:
        if case.source == "agents":
            stack.enter_context(service(case, cluster["chief"]))
        if case.workers_are == "remote":
            worker = stack.enter_context(tfdist_command("worker", cluster["chief"], "--processes", 1, folder=folder))
            if needs_workers:
                cluster["worker"] = []
            else:
                callbacks.append(UntilRefused(worker))
        elif case.workers_are == "in_process":
            settings["workers"] = 0
            cluster = {}
        elif needs_workers:
            settings["workers"] = 1
        result = tfdist.train(*run, cluster=cluster, callbacks=callbacks, progress=False, **settings)
        if case.workers_are == "remote" and needs_workers:
            worker.succeeds()
    return result


def named(prefix, value):
    if not isinstance(value, dict):
        return {prefix: value}
    return {name: array for key, part in value.items() for name, array in named(f"{prefix}_{key}", part).items()}


@pytest.mark.parametrize("case", WORKING, ids="-".join)
def test_it_works_from_training_to_export(case, tmp_path, tf):
    first = train(case, tmp_path, steps=64, **settings_of(case, tmp_path))
    second = train(case, tmp_path, tmp_path / "run", steps=128)
    assert 64 <= first.steps < 128 <= second.steps < 192
    assert second.weights_sha256 != first.weights_sha256
    steps = [row["steps"] for row in rows(tmp_path / "run/metrics.jsonl")]
    assert steps == sorted(set(steps))
    assert case.source == "agents" or second.evaluation.episodes >= 2

    name, env = "red" if case.env == "team" else None, Noise(**spaces_of(case))
    policy = second.policies[name] if name else second.policy
    act, inputs = opened(
        tfdist.export(tmp_path / "run", tmp_path / "out", format=case.export, policy=name), case.export, tf
    )
    spaces = Spaces(env.observation_space, env.action_space, sets=SetRules(choose_of(case)))
    for seed in range(10):
        observation, info = env.reset(seed=seed)
        arrays = spaces.observation.nest(spaces.frame(observation, None))
        if case.setting == "critic_only":
            del observation["secret"], arrays["secret"]
        feed = named("observation", arrays)
        if "action_mask" in inputs:
            feed["action_mask"] = info.get("action_mask", np.ones(inputs["action_mask"][1], bool))
        if "state" in inputs:
            feed["state"] = np.zeros(inputs["state"][1], np.float32)
        if "noise" in inputs:  # the run's mode is to sample, and this noise gives the likeliest action
            feed["noise"] = np.full(inputs["noise"][1], 0.5, np.float32)
        outputs = act({key: np.asarray(value)[None] for key, value in feed.items()})
        action = policy.actor().act(observation, mask=info.get("action_mask"), deterministic=True)
        for key, expected in named("action", action).items():
            np.testing.assert_allclose(outputs[key][0], expected, atol=1e-4)


@pytest.mark.parametrize("case", REFUSED, ids="-".join)
def test_it_is_refused_by_name_before_anything_is_stored(case, tmp_path):
    with pytest.raises(tfdist.ConfigError, match="|".join(refusals_of(case))):
        train(case, tmp_path, steps=64, **settings_of(case, tmp_path))
    assert not (tmp_path / "run/config.yaml").exists()
