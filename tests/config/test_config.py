import json
import time

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from processes import ROOT

import tfdist
from tfdist.cli import main
from tfdist.config import tagged
from tfdist.config.loading import load_config
from tfdist.config.values import Schedule
from tfdist.config.writing import plain, to_yaml

CLEAN = "env: CartPole-v1\nsteps: 1000000\nseed: 200000\nalgorithm:\n  name: ppo\n  learning_rate: 0.0003\nxla: true\n"
LOOSE = "env: CartPole-v1\nsteps: 1e6\nseed: 200_000\nAlgorithm:\n  name: PPO\n  learning_rate: 3e-4\nxla: True\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="my run é.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        LOOSE,
        LOOSE.replace("\n", "\r\n"),
        LOOSE.replace("\n", "\r"),
        LOOSE.encode("utf-8-sig"),
        LOOSE.encode("utf-16"),
        f"\ufeff{LOOSE}".encode("utf-16-be"),
        LOOSE.replace("1e6", '"1e6"').replace("3e-4", "'3e-4'") + "workers:\ndirectory: ''\n",
        json.dumps(
            {"env": "CartPole-v1", "steps": 1e6, "seed": 200_000, "xla": True, "algorithm": {"learning_rate": 3e-4}},
            indent="\t",
        ),
    ],
)
def test_a_config_is_read_as_it_was_meant(saved, content):
    assert plain(load_config(saved(content))) == plain(load_config(saved(CLEAN, "clean.yaml")))


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("wokers: 2", ["line 2", "wokers", "did you mean 'workers'"]),
        ("workers: 2\nworkers: 3", ["line 3", "workers is already set on line 2"]),
        ("workers: -1", ["line 2", "workers", "greater than or equal to 0"]),
        ("workers: many", ["workers", "expected a number", "'many'"]),
        ("algorithm: {epocs: 3}", ["algorithm.epocs", "did you mean 'epochs'"]),
        ("algorithm: ppq", ["did you mean 'ppo'"]),
        ("learning_rate: 0.1", ["did you mean 'algorithm.learning_rate'"]),
        ("steps: 200,000", ["write thousands as 200_000"]),
        ("seed: !!python/object/apply:os.getpid []", ["tag", "not supported"]),
        ("model:\n\thidden: [8]", ["line 3", "not tabs"]),
        ("evaluation:\n\xa0\xa0env_kwargs: {level: 2}", ["line 3", "no-break space"]),
        ("workers:\xa02", ["line 2", "no-break space"]),
        ("workers:2\nseed: 1", ["space after each colon"]),
        ("```", ["line 2", "delete the lines of backticks"]),
        ("// two of them\nworkers: 2", ["with #, not //"]),
        ("evaluation: {every_steps: 5, every_episodes: 5}", ["not both"]),
        ("cluster: {chief: nowhere}", ["cluster.chief", "HOST:PORT"]),
    ],
)
def test_a_mistake_is_explained_with_its_place_in_the_file(saved, capsys, lines, said):
    path = saved(f"env: CartPole-v1\n{lines}\n")
    assert main(["train", str(path)]) == 2
    error = capsys.readouterr().err
    for text in (str(path), *said):
        assert text in error


def test_an_empty_file_is_named(saved):
    with pytest.raises(tfdist.ConfigError, match=r"my run é\.yaml: give an env"):
        load_config(saved(""))


def test_a_config_made_in_python_raises_the_same_errors():
    with pytest.raises(tfdist.ConfigError, match="did you mean 'workers'"):
        tfdist.Config(env="X", wrokers=2)


def test_every_problem_is_listed_at_once():
    with pytest.raises(tfdist.ConfigError) as raised:
        load_config(None, ["env=X", "workers=-1", "sed=1", "algorithm.discount=2"])
    assert len(str(raised.value).splitlines()) == 3


@pytest.mark.parametrize(
    "content",
    [
        "env: X\n#" + "x" * 10**6,
        "env: X\nenv_kwargs: {a: " + "[" * 50_000 + "]" * 50_000 + "}",
        "env: X\nenv_kwargs:\n  a0: &a0 [1]\n"
        + "".join(f"  a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
    ],
    ids=["huge", "deep", "aliases"],
)
def test_an_oversized_or_deep_config_is_refused_quickly(saved, content):
    start = time.process_time()
    with pytest.raises(tfdist.ConfigError, match=r"kB|levels deep|too many values"):
        load_config(saved(content))
    assert time.process_time() - start < 5


def test_a_runs_own_config_may_be_larger_than_any_other(saved):
    path = saved(f"env: X\nenv_kwargs: {{names: {'x' * 300_000}}}\n", "config.yaml")
    with pytest.raises(tfdist.ConfigError, match="over 256 kB"):
        load_config(path)
    saved("{}", "run.json")
    assert len(load_config(path).env_kwargs["names"]) == 300_000


def test_later_sources_merge_into_the_file(saved):
    config = load_config(saved(CLEAN), ["algorithm=ppo", "algorithm.epochs=3", "model.hidden=[8, 8]"], {"seed": 5})
    assert (config.algorithm.epochs, config.algorithm.learning_rate.start) == (3, 3e-4)
    assert (config.model.hidden, config.seed, config.steps) == ((8, 8), 5, 10**6)


def test_switching_a_section_on_keeps_its_settings():
    written = {"env": "X", "evaluation": {"episodes": 50}, "self_play": {"keep": 3}}
    config = load_config(written, ["evaluation=true"], {"self_play": True})
    assert (config.evaluation.episodes, config.self_play.keep) == (50, 3)


def test_an_override_of_one_item_does_not_replace_its_list():
    with pytest.raises(tfdist.ConfigError, match=r"env_kwargs\.sizes is a list; give all of it"):
        load_config({"env": "X", "env_kwargs": {"sizes": [1, 2]}}, ["env_kwargs.sizes.0=5"])


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.text(), plain_data, max_size=3), st.integers(1, 10**9), st.floats(0, 1))
def test_a_resolved_config_reads_back_the_same_whatever_text_it_holds(tmp_path_factory, kwargs, steps, discount):
    assume("<withheld>" not in repr(kwargs) and "${env:" not in repr(kwargs))
    config = tfdist.Config(env="X", env_kwargs=kwargs, steps=steps, algorithm={"discount": discount})
    path = tmp_path_factory.getbasetemp() / "resolved.yaml"
    path.write_text(to_yaml(plain(config)), "utf-8")
    assert plain(load_config(path)) == plain(config)


@given(st.sampled_from(list(tfdist.Config.model_fields)), plain_data)
def test_any_value_is_either_accepted_or_refused_with_a_config_error(key, value):
    try:
        config = load_config({"env": "X", key: value})
    except tfdist.ConfigError as error:
        assert key in str(error) or "env" in str(error)  # noqa: PT017
    else:
        assert isinstance(config, tfdist.Config)


@given(st.recursive(plain_data, lambda inner: st.tuples(inner) | st.dictionaries(st.integers(), inner), max_leaves=5))
def test_arguments_for_an_env_cross_the_wire_unchanged(value):
    assert repr(tagged.loads(tagged.dumps(value))) == repr(value)


def test_a_schedule_runs_over_a_fraction_or_a_number_of_steps():
    assert [Schedule(start=1, end=0).at(step, 100) for step in (0, 25, 200)] == [1, 0.75, 0]
    assert Schedule(start=1, end=0, fraction=0.5).at(25, 100) == 0.5
    assert Schedule(start=0, end=4, steps=8).at(2, None) == 1


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    config = load_config(path)
    assert config.source.is_served or config.steps > 0


def test_a_check_of_the_whole_config_does_not_blame_the_file_for_an_argument():
    with pytest.raises(tfdist.ConfigError, match=r"^argument 'workers=1e9': workers: .* over the limit"):
        load_config(ROOT / "configs/cartpole.yaml", ["workers=1e9"])
    with pytest.raises(tfdist.ConfigError, match=r"^set envs or envs_per_worker"):
        load_config(ROOT / "configs/cartpole.yaml", ["envs=4", "envs_per_worker=2"])
