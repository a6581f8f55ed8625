"""With `critic_only`, the critics see parts of the observation that the policy and its exports do not take."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from in_process import QUICK, Training
from known_best import Market
from pair_parts import OBSERVATIONS, Noise, Team

import tfdist

SEEN = {"cue": np.int64(2)}
SMALL = {"critic_only": "luck", "model": {"hidden": [8]}}
BATCH = {"batch_steps": 32, "unroll_steps": 8}


def with_other_luck(observations):
    return {**observations, "luck": observations["luck"] + 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns the directory of a short run, which is evaluated in an env that lacks the critic's part."""
    directory = tmp_path_factory.mktemp("run")
    evaluation = {"episodes": 2, "env_kwargs": {"shows_luck": False}}
    tfdist.train(env=Market, algorithm=BATCH, steps=32, directory=directory, evaluation=evaluation, **QUICK, **SMALL)
    return directory


def test_the_policy_takes_only_the_other_parts(trained):
    policy = tfdist.load_policy(trained)
    assert list(policy.observation_space) == ["cue"]
    assert policy.act(SEEN, deterministic=True) == policy.act({**SEEN, "luck": [5.0]}, deterministic=True)


def test_the_export_has_no_input_for_the_critic(trained, tmp_path, tf):
    signature = tf.saved_model.load(str(tfdist.export(trained, tmp_path / "out"))).signatures["serving_default"]
    assert set(signature.structured_input_signature[1]) - {"noise"} == {"observation_cue"}


def test_the_loaded_model_has_no_input_for_the_critic(trained):
    logits = tfdist.load_model(trained)({"cue": np.array([2])})["logits"].numpy()
    expected = tfdist.load_policy(trained).probabilities([SEEN])
    np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(), expected, atol=1e-6)


def test_a_run_without_the_critics_part_starts_from_the_policy(trained):
    run = Training(Market, env_kwargs={"shows_luck": False}, model=SMALL["model"], warm_start=trained)
    np.testing.assert_allclose(run.policy().probabilities([SEEN]), tfdist.load_policy(trained).probabilities([SEEN]))


def test_sac_starts_new_critics_if_they_see_another_part_of_the_same_size(tmp_path):
    class Renamed(gymnasium.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = Dict(self.observation(env.observation_space))

        def observation(self, observation):
            return {"rest": observation["rest"], "wear": observation["secret"]}

    settings = {"algorithm": {"name": "sac", "replay_steps": 99, **BATCH}, "model": SMALL["model"], **QUICK}
    settings |= {"env": Noise, "env_kwargs": {"observations": "flat", "actions": "box", "has_secret": True}}
    settings |= {"steps": 32, "evaluation": False}
    tfdist.train(settings, critic_only="secret", directory=tmp_path / "old")
    tfdist.train(
        settings, critic_only="wear", env_wrappers=[Renamed], warm_start=tmp_path / "old", directory=tmp_path / "new"
    )
    assert "train new critics" in (tmp_path / "new/logs/chief.log").read_text()


def test_a_resume_cannot_change_what_the_critic_sees(trained):
    with pytest.raises(tfdist.ConfigError, match="changing critic_only"):
        tfdist.train(env=Market, directory=trained, steps=64, critic_only="cue", **QUICK)


def test_ppo_learns_what_the_luck_would_hide():
    run = Training(Market, critic_only="luck", steps=20_480).train(10)
    assert Market.share_right(run.policy()) > 0.84  # without it, 0.67 to 0.81 on five seeds


def test_workers_train_the_critic_of_a2c_with_its_own_statistics():
    run = Training(Market, algorithm={"name": "a2c", **BATCH}, **SMALL)
    before = run.snapshot()
    after = run.train(2).snapshot()
    pairs = zip(after.names, before.weights, after.weights, strict=True)
    assert [name for name, old, new in pairs if np.array_equal(old, new)] == []
    assert run.network.critic_inputs.normalizer.count == 64


def test_a_recurrent_policys_next_values_are_those_of_the_next_steps():
    model = {"hidden": [8], "memory": "gru", "memory_size": 4}
    run = Training(Market, critic_only="luck", algorithm={"name": "impala", **BATCH, "unroll_steps": 16}, model=model)
    batch = run.batch()
    outputs = run.network.unroll(batch)
    goes_on = ~(batch.terminated | batch.truncated)[:-1]
    next_values = run.algorithm.next_values(batch, outputs).numpy()
    np.testing.assert_allclose(next_values[:-1][goes_on], outputs.value.numpy()[1:][goes_on], atol=1e-5)


@pytest.mark.parametrize("name", ["sac", "crossq"])
def test_a_soft_actors_critics_see_the_hidden_part(name):
    algorithm = {"name": name, **BATCH, "learning_starts": 0, "samples_per_insert": 8}
    run = Training(Market, env_kwargs={"continuous": True}, algorithm=algorithm, **SMALL).train(1)
    observations = {key: part[0] for key, part in run.batch().observations.items()}
    values = [run.algorithm.q_values(x, np.zeros((4, 1), "f")) for x in (observations, with_other_luck(observations))]
    assert not np.allclose(*values)
    assert list(run.policy().observation_space) == ["cue"]


def test_iqls_critics_see_a_column_that_its_policy_does_not_take(tmp_path):
    rows = (f"{i % 3},{i % 5},{i % 2},{i % 5},{i // 8}" for i in range(64))
    (tmp_path / "log.csv").write_text("\n".join(["observation_cue,observation_luck,action,reward,episode", *rows]))
    algorithm = {"name": "iql", **BATCH, "learning_starts": 0}
    run = Training(
        None, data=tmp_path / "log.csv", observation_space=Market().observation_space, algorithm=algorithm, **SMALL
    ).train(1)
    observations = {"cue": np.array([1]), "luck": np.float32([[0]])}
    assert run.algorithm.value(observations) != run.algorithm.value(with_other_luck(observations))
    assert run.policy().act(SEEN) in (0, 1)


def test_several_agents_act_without_it_beside_a_central_critic(tmp_path):
    policies = {"red": {"agents": "red", "algorithm": {"central_critic": True}}, "blue": {"agents": "blue"}}
    settings = {"env_kwargs": {"observations": "dict", "actions": "masked"}, "policies": policies, "algorithm": BATCH}
    settings |= {"model": SMALL["model"], "evaluation": {"episodes": 2}, "directory": tmp_path}
    result = tfdist.train(env=Team, critic_only="day", steps=32, **QUICK, **settings)
    assert [list(policy.observation_space) for policy in result.policies.values()] == [["place"]] * 2


class Nested(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Market())
        self.observation_space = Dict({"outer": self.env.observation_space})

    def reset(self, **options):
        return {"outer": self.env.reset(**options)[0]}, {}


def test_a_part_of_a_nested_dict_is_named_with_a_dot():
    assert list(Training(Nested, **SMALL | {"critic_only": "outer.luck"}).policy().observation_space["outer"]) == [
        "cue"
    ]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"critic_only": "lucky"}, "has no 'lucky'; did you mean 'luck'"),
        ({"critic_only": ["cue", "luck"]}, "every part"),
        ({"algorithm": "dqn"}, "dqn .* no separate critic"),
        ({"env": "CartPole-v1"}, "Dict observation"),
        ({"env": None, "workers": None, "observation_space": OBSERVATIONS["dict"], "action_space": Box(0, 1)}, "live"),
    ],
)
def test_a_use_that_cannot_work_is_refused_by_name(settings, said):
    with pytest.raises(tfdist.ConfigError, match=f"critic_only.*{said}"):
        Training(**{"env": Market, "critic_only": "luck", **settings})


def test_the_set_to_choose_from_cannot_be_hidden():
    with pytest.raises(tfdist.ConfigError, match="critic_only: the policy must see jobs"):
        Training(Noise, env_kwargs={"observations": "flat", "actions": "item"}, choose="jobs", critic_only="jobs")
