"""A config means what its author meant. What can be read in two ways is refused, with both readings."""

import json
import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import assume, given
from hypothesis import strategies as st

import tfdist
from tfdist.config.loading import load_config
from tfdist.config.references import resolve_arguments
from tfdist.config.walking import value_at
from tfdist.config.writing import to_yaml


@pytest.fixture(params=["file", "word"])
def load(request, tmp_path):
    """Loads one setting, either from a YAML file or from the command line."""

    def from_file(key, written):
        parts = key.split(".")
        lines = "\n".join(f"{'  ' * depth}{part}:" for depth, part in enumerate(parts))
        (tmp_path / "run.yaml").write_text(f"env: X\n{lines} {written}\n", "utf-8")
        return load_config(tmp_path / "run.yaml")

    def from_word(key, written):
        return load_config(None, ["env=X", f"{key}={written}"])

    return from_file if request.param == "file" else from_word


@pytest.mark.parametrize(
    ("key", "written", "readings"),
    [
        ("env_kwargs.windy", "no", ["false", '"no"']),
        ("env_kwargs.windy", "ON", ["true", '"ON"']),
        ("env_kwargs.windy", "n", ["false", '"n"']),
        ("env_kwargs.mode", "None", ["null", '"None"']),
        ("env_kwargs.limit", "-inf", ["-.inf", '"-inf"']),
        ("env_kwargs.limit", "Infinity", [".inf", '"Infinity"']),
        ("env_kwargs.code", "0042", ["write 42", '"0042"']),
        ("env_kwargs.stock", "12.500", ["12.5 ", "12500"]),
        ("env_kwargs.stock", "2.000.000", ["2000000", '"2.000.000"']),
        ("env_kwargs.stock", "12,500", ["12500", "12.5", '"12,500"']),
        ("env_kwargs.gravity", "9,81", ["9.81", '"9,81"']),
        ("env_kwargs", "{gravity: 9,81}", ["9,81", "9.81"]),
        ("env_kwargs.sizes", "[1,500, 2,500]", ["1, 500", "1500"]),
        ("env_wrappers", "[{name: W, kwargs: {flag: off}}]", ["false", '"off"']),
        ("evaluation.env_kwargs.flags", "[yes]", ["true", '"yes"']),
        ("sweep.space", "{env_kwargs.windy: [yes, no]}", ["true", '"yes"']),
        ("sweep.space", "{steps: [50.000]}", ["write 50 ", "50000"]),
        ("steps", "300.000", ["write 300 ", "300000"]),
        ("steps", '"300.000"', ["write 300 ", "300000"]),
        ("algorithm.batch_steps", "2.048", ["2.048", "2048"]),
        ("stop_at_return", "3.000", ["write 3 ", "3000"]),
        ("timeouts.join", "3.600", ["3.6 ", "3600"]),
        ("evaluation", "{every_steps: 5,000}", ["5,000", "5000"]),
        ("model.hidden", "[2,048]", ["2, 48", "2048"]),
        ("model.hidden", "[512,1,536]", ["1, 536", "1536"]),
        ("observation_space", "{type: Box, shape: [1,024]}", ["1, 24", "1024"]),
        ("action_space", "{type: Discrete, n: 2.000}", ["write 2 ", "2000"]),
    ],
)
def test_an_ambiguous_value_is_refused_with_both_readings(load, key, written, readings):
    with pytest.raises(tfdist.ConfigError) as raised:
        load(key, written)
    for text in (key, *readings):
        assert text in str(raised.value)


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("env_kwargs.country", '"no"', "no"),
        ("env_kwargs.windy", "False", False),
        ("env_kwargs.axes", "[x, y]", ["x", "y"]),
        ("env_kwargs.reduction", "none", "none"),
        ("env_kwargs.gravity", "9.807", 9.807),
        ("env_kwargs.noise", "0.100", 0.1),
        ("env_kwargs.limit", "-.inf", -math.inf),
        ("env_kwargs.shape", "[3,224,224]", [3, 224, 224]),
        ("env_kwargs.host", "192.168.100.200", "192.168.100.200"),
        ("env_kwargs.table", "{no: 1, 2: 3}", {"no": 1, 2: 3}),
        ("env_kwargs.icon", r'"\ud83c\udfb2"', "\N{GAME DIE}"),
        ("model.hidden", "[64,128]", (64, 128)),
        ("algorithm.discount", "1.000", 1),
        ("steps", "2.5e5", 250_000),
        ("steps", "300.0", 300),
        ("xla", "no", False),
    ],
)
def test_a_value_with_one_reading_is_taken(load, key, written, meant):
    assert value_at(load(key, written), tuple(key.split("."))) == meant


@pytest.mark.parametrize("text", ["no", "False", "OFF"])
def test_a_variable_that_may_be_a_boolean_is_refused_as_an_envs_argument(monkeypatch, text):
    monkeypatch.setenv("WINDY", text)
    with pytest.raises(tfdist.ConfigError, match=rf"env_kwargs\.windy: .*{text}.* false"):
        resolve_arguments({"windy": "${env:WINDY}"}, ("env_kwargs",))


def test_text_that_looks_ambiguous_reads_back_from_a_stored_config(tmp_path):
    kwargs = {text: text for text in ("no", "None", "inf", "NaN", "Infinity", "1.000", "9,81", "007")} | {"x": 1.25}
    (tmp_path / "config.yaml").write_text(to_yaml({"env": "X", "env_kwargs": kwargs}))
    assert load_config(tmp_path / "config.yaml").env_kwargs == kwargs


json_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=20), inner, max_size=3),
    max_leaves=6,
)


@given(json_data, st.sampled_from([{}, {"indent": "\t"}, {"separators": (",", ":")}]))
def test_a_json_file_is_read_as_the_json_module_reads_it(tmp_path_factory, value, style):
    assume("<withheld>" not in repr(value) and "${" not in repr(value))
    kwargs = {"value": value, "limits": [math.inf, -math.inf, math.nan], "\N{GAME DIE}": "\N{GAME DIE}"}
    path = tmp_path_factory.getbasetemp() / "run.json"
    path.write_text(json.dumps({"env": "X", "env_kwargs": kwargs}, **style))
    assert repr(load_config(path).env_kwargs) == repr(kwargs)


def test_half_an_escaped_character_is_refused(load):
    with pytest.raises(tfdist.ConfigError, match="half of a character"):
        load("env_kwargs.icon", r'"\ud83c"')


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_file_in_an_encoding_that_it_does_not_mark_is_refused(tmp_path, encoding):
    (tmp_path / "run.yaml").write_text("env: X\ndirectory: café\n", encoding)
    with pytest.raises(tfdist.ConfigError, match="save it as UTF-8"):
        load_config(tmp_path / "run.yaml")


def observation_space(space):
    return tfdist.Config(observation_space=space, action_space=Discrete(2)).observation_space


@pytest.mark.parametrize(
    ("space", "said"),
    [
        ({"type": "Box", "minimum": 0, "shape": [2]}, "'minimum'.* low, high"),
        ({"type": "Discrete", "n": 3, "strat": 1}, "'strat'.* start"),
        ({"type": "Dict", "spaces": {"a": {"type": "Box", "hi": 1, "shape": [2]}}}, "spaces.a.*'hi'"),
        ({"type": "Tuple", "spaces": [{"type": "MultiBinary", "n": 2, "low": 0}]}, "spaces.0.*'low'"),
        ({"type": "Discrete", "n": 2.5}, "n.* whole number"),
        ({"type": "Discrete", "n": True}, "n.* number"),
        ({"type": "Discrete", "n": "2.000"}, "2000"),
        ({"type": "MultiDiscrete", "nvec": [2.5, 3]}, "nvec.* whole number"),
        ({"type": "Box", "low": "0,5", "shape": [2]}, "low.* number"),
        ({"type": "Discrete"}, "needs n"),
        ({"type": "Cube"}, "Box, Discrete"),
    ],
)
def test_a_mistake_in_a_space_is_named(space, said):
    with pytest.raises(tfdist.ConfigError, match=f"observation_space: .*{said}"):
        observation_space(space)


@pytest.mark.parametrize(
    ("space", "meant"),
    [
        ({"type": "Discrete", "n": "4", "start": "-1"}, Discrete(4, start=-1)),
        ({"type": "Discrete", "n": 1e2, "start": None}, Discrete(100)),
        ({"type": "Box", "low": "-1", "high": ["1", "inf"], "shape": ["2"]}, Box(-1, np.float32([1, math.inf]))),
        ({"type": "MultiDiscrete", "nvec": ["2", "3"]}, MultiDiscrete([2, 3])),
        ({"type": "Tuple", "spaces": [{"type": "MultiBinary", "n": "3"}]}, Tuple([MultiBinary(3)])),
        ({"type": "Dict", "spaces": {"A": {"Type": "box", "Low": 0, "High": 1, "Shape": 2}}}, Dict(A=Box(0, 1, (2,)))),
    ],
)
def test_a_space_is_read_like_any_other_setting(space, meant):
    assert observation_space(space) == meant
