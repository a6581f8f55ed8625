"""Which values count as secrets, what is stored in their place, and how `${env:NAME}` is read."""

import contextlib
import json
import time
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import toys
from gymnasium.spaces import Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st
from in_process import pool_of

import tfdist
from tfdist.cli import main
from tfdist.config.loading import load_config
from tfdist.config.resuming import find_changes
from tfdist.config.writing import plain
from tfdist.envs.factories import EnvFactory
from tfdist.envs.watchdog import close_or_warn
from tfdist.reporting.log import printable
from tfdist.store.directory import LogScrubber, RunDirectory
from tfdist.store.settings import StoredSettings, load_run_config

SECRET = "hunter2-hunter2"


def stored_run(folder, config):
    StoredSettings.of(config, []).write(folder)
    (folder / "checkpoints").mkdir(exist_ok=True)
    zipfile.ZipFile(folder / "checkpoints/step-000000000001.zip", "w").close()
    return folder


def stored_text(folder):
    return (folder / "config.yaml").read_text() + (folder / "settings.json").read_text()


def arguments_given_to_the_env(config):
    received = {}

    def record(**kwargs):
        received.update(kwargs)
        return toys.Match()

    EnvFactory(record, config.env_kwargs).resolved().make(0, 0)
    return received


@pytest.mark.parametrize(
    "kwargs",
    [
        *({name: SECRET} for name in ("api_key", "apiKey", "APIKEY", "password", "secret", "token", "db-password")),
        *(
            {name: SECRET}
            for name in ("client_secret", "aws_secret_access_key", "hf_token", "api_key_2", "licence_key")
        ),
        {"db": {"login": {"password": SECRET}}},
        {"credentials": {"user": "ann", "value": SECRET}},
        {"auth": ("ann", SECRET)},
        {"api_keys": np.array([SECRET])},
        {"headers": {"X-Api-Key": SECRET}},
        {"headers": [("Authorization", f"Basic {SECRET}")]},
        {"url": f"postgres://ann:{SECRET}@db:5432/games"},
        {"url": f"redis://:a@{SECRET}@db"},
        {"url": f"https://example.invalid/v1?size=3&access_token={SECRET}"},
        {"dsn": f"Server=db;Password={SECRET};Port=1"},
        {"command": ["simulator", "--password", SECRET]},
        {"command": f"simulator --api-key {SECRET}"},
        {"options": json.dumps({"password": SECRET})},
        {"key": f"9f2c7a1e{SECRET}"},
        {"options": json.dumps({"password": f'a "long" {SECRET}'})},
        {"options": json.dumps({"Authorization": f"Basic {SECRET}"})},
        {"dsn": f"host=db password='two {SECRET}'"},
        {"settings": f"[db]\npassword = {SECRET}\n"},
        {"headers": [f"X-Api-Key: {SECRET}"]},
        {"command": f"curl -H 'Authorization: Basic {SECRET}'"},
        {"headers": [f"Authorization: ApiKey {SECRET}"]},
        {"headers": [f"proxy-authorization: bearer  {SECRET}"]},
        {"headers": f"Authorization=Api-Key {SECRET}"},
        {"options": json.dumps({"Authorization": f"AWS4-HMAC-SHA256 Credential=ann, Signature={SECRET}"})},
        {"command": f"curl -H 'Authorization: {SECRET}' --silent"},
        {"command": f"simulator --authorization {SECRET} fast"},
        {"dsn": f"authorization={SECRET} host=db"},
        {"note": f"Authorization: f2c7a1e{SECRET} is the header"},
    ],
    ids=str,
)
def test_a_literal_secret_is_not_stored(tmp_path, kwargs):
    wrappers = [{"name": "a:Wrapper", "kwargs": kwargs}]
    evaluation = {"env_kwargs": kwargs, "env_wrappers": wrappers}
    config = tfdist.Config(env="toys:Match", env_kwargs=kwargs, env_wrappers=wrappers, evaluation=evaluation)
    assert SECRET not in stored_text(stored_run(tmp_path, config))
    assert repr(arguments_given_to_the_env(config)) == repr(kwargs)


@pytest.mark.parametrize("kwargs", [{"passphrase": "turn.the.key"}, {"dsn": "host=db password=turn.the.key"}], ids=str)
def test_a_password_that_ends_like_the_name_of_a_file_is_not_stored(tmp_path, kwargs):
    assert "turn.the" not in stored_text(stored_run(tmp_path, tfdist.Config(env="toys:Match", env_kwargs=kwargs)))


def test_harmless_values_come_back_as_they_were(tmp_path):
    kwargs = {
        "max_tokens": 4096,
        "key": "goal",
        "observation_key": "camera0_rgb",
        "token": "X",
        "tokens": ["a", "bcde"],
        "eos_token": "</s>",
        "pad_token": 50256,
        "secret": 7,
        "secret_word": "apple",
        "use_password": True,
        "password": "",
        "password_file": "/run/db",
        "api_key_env": "KEY",
        "credentials": "~/keys/cloud.json",
        "url": "http://ann@host:8080/a?mail=a@b.c&key=goal",
        "keyboard": "qwerty",
        "author": "Ann",
        "pass": "ball",
        "prompt": "say the password aloud",
        "riddle": "Guess the secret: it is a fruit",
    }
    config = tfdist.Config(env="toys:Match", env_kwargs=kwargs)
    assert load_run_config(stored_run(tmp_path, config)).env_kwargs == kwargs


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("postgres://${env:NAME}@db/games", "postgres://${env:NAME}@db/games"),
        ("postgres://${env:NAME}:${env:WORD}@db", "postgres://${env:NAME}:${env:WORD}@db"),
        ('{"Authorization": "Bearer ${env:WORD}"}', '{"Authorization": "Bearer ${env:WORD}"}'),
        ('{"Authorization": "ApiKey ${env:WORD}"}', '{"Authorization": "ApiKey ${env:WORD}"}'),
        ("Authorization: ApiKey ${env:WORD}", "Authorization: ApiKey ${env:WORD}"),
        ("Authorization: Token token=${env:WORD}", "Authorization: Token token=${env:WORD}"),
        ("Authorization: Custom ${env:WORD}", "Authorization: Custom ${env:WORD}"),
        ("Authorization: Custom key=${env:WORD}", "Authorization: Custom key=${env:WORD}"),
        ("Authorization: a1b2c3d4e5f6 ${env:WORD}", "Authorization: <withheld> ${env:WORD}"),
        ("Authorization: swordfish is the header", "Authorization: <withheld> <withheld> the header"),
        ('{"Authorization": "swordfish none"}', '{"Authorization": "<withheld> none"}'),
        ("password=aHVudGVyMg==${env:WORD}", "password=<withheld>${env:WORD}"),
        ("authorization: bearer ${env:WORD}", "authorization: bearer ${env:WORD}"),
        (f"Authorization: ApiKey {SECRET}", "Authorization: ApiKey <withheld>"),
        (f"postgres://${{env:NAME}}:{SECRET}@db", "postgres://${env:NAME}:<withheld>@db"),
        (f"db://ann:{SECRET}@${{env:HOST}}/?mail=a@b", "db://ann:<withheld>@${env:HOST}/?mail=a@b"),
    ],
)
def test_a_text_keeps_its_references_and_loses_its_literal_secrets(tmp_path, written, stored):
    run = stored_run(tmp_path, tfdist.Config(env="toys:Match", env_kwargs={"url": written}))
    assert StoredSettings.read(run).values["env_kwargs"] == {"url": stored}


def test_a_part_of_a_space_may_have_any_name(tmp_path):
    space = Dict({"password": Discrete(5000)})
    config = tfdist.Config(observation_space=space, action_space=Discrete(2))
    assert load_run_config(stored_run(tmp_path, config)).observation_space == space


@given(st.text(st.characters(categories=["L", "N", "P"]), min_size=8).map("zq{}".format))
def test_no_form_of_a_password_reaches_a_message(password):
    tfdist.Config(env="toys:Match", env_kwargs={"password": password})
    assert "zq" not in printable(f"{password} {password!r} {json.dumps(password)}")


@pytest.mark.parametrize(
    "kwargs",
    [{"password": b"unseen-7"}, {"api_key": b"\xffunseen-8\n\xc3\xa9"}, {"url": b"db://ann:unseen-9@db"}],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_a_secret_in_bytes_reaches_no_message_or_log(kwargs, tmp_path):
    (secret,) = tfdist.Config(env="toys:Match", env_kwargs=kwargs).env_kwargs.values()
    assert "unseen" not in printable(f"refused {secret!r}")
    (tmp_path / "worker-0.log").write_bytes(b"%r %s" % (secret, secret))
    LogScrubber(tmp_path).scrub()
    assert b"unseen" not in (tmp_path / "worker-0.log").read_bytes()


def test_a_mistyped_setting_does_not_echo_its_secret():
    with pytest.raises(tfdist.ConfigError, match="did you mean 'env_kwargs'") as raised:
        load_config({"env": "toys:Match"}, ["env_kwarg.api_key=mistyped-secret"])
    assert "mistyped-secret" not in str(raised.value)


@pytest.mark.parametrize(
    "words",
    [
        ["train", "env=X", "env_kwargs={api_key: unseen-1, windy: no}"],
        ["train", "env=X", "env_kwargs.password='unseen-2"],
        ["train", "env=X", "security.token=unseen-3"],
        ["train", "env=X", "security.tls_key=-----BEGIN PRIVATE KEY-----\nunseen-4"],
        ["worker", "localhost:1", "env_kwargs.credentials.value=unseen-5"],
        ["worker", "localhost:1", "env_kwargs.url=db://ann:unseen-6@db"],
    ],
    ids=lambda words: words[-1][:24],
)
def test_a_refused_argument_does_not_echo_its_secret(words, capsys):
    assert main(words) == 2
    error = capsys.readouterr().err
    assert words[-1].partition("=")[0] in error
    assert "unseen" not in error


@pytest.mark.parametrize("written", ["!unseen", "!unseen!x", "*unseen", "&unseen"])
def test_a_password_that_yaml_would_misread_is_refused_without_an_echo(tmp_path, written):
    (tmp_path / "run.yaml").write_text(f"env: X\nenv_kwargs:\n  password: {written}\n")
    with pytest.raises(tfdist.ConfigError, match=r"line 3: .*quotes") as raised:
        load_config(tmp_path / "run.yaml")
    assert "unseen" not in str(raised.value).replace(str(tmp_path), "")


def test_an_env_that_misses_a_module_does_not_echo_its_secret():
    def make(url):
        raise ImportError(f"no driver for {url}")

    with pytest.raises(tfdist.ConfigError, match="no driver for db://ann:<withheld>@db"):
        pool_of(make, env_kwargs={"url": f"db://ann:{SECRET}@db"})


def test_an_env_that_raises_in_close_does_not_echo_its_secret():
    def close():
        raise ConnectionError(f"{SECRET} has expired")

    tfdist.Config(env="toys:Match", env_kwargs={"password": SECRET})
    warnings = []
    close_or_warn("env 0", close, SimpleNamespace(warn=warnings.append))
    assert warnings[0].endswith("ConnectionError: <withheld> has expired")


def test_a_resume_asks_for_each_secret_with_words_that_work(tmp_path, monkeypatch):
    kwargs = {"db": {"host": "far", "password": SECRET}, "size": (1, 2)}
    wrappers = [{"name": "a:Wrapper", "kwargs": {"token": SECRET}}]
    run = stored_run(tmp_path, tfdist.Config(env="toys:Match", env_kwargs=kwargs, env_wrappers=wrappers))
    for source in (run, run / "config.yaml"):
        with pytest.raises(
            tfdist.ConfigError, match=r"env_kwargs\.db\.password, env_wrappers\.0\.kwargs\.token"
        ) as error:
            load_run_config(source)
    words = str(error.value).split("'")[1::2]
    monkeypatch.setenv("ENV_KWARGS_DB_PASSWORD", SECRET)
    resumed = load_run_config(run, words)
    assert arguments_given_to_the_env(resumed) == kwargs
    assert resumed.env_wrappers[0].kwargs == {"token": "${env:ENV_WRAPPERS_0_KWARGS_TOKEN}"}


@pytest.mark.parametrize("again", ["another-password", "${env:PASSWORD}"])
def test_a_secret_that_is_given_again_is_no_change(again):
    old, new = (plain(tfdist.Config(env="toys:Match", env_kwargs={"password": text})) for text in (SECRET, again))
    assert list(find_changes(old, new, new)) == []


def test_an_envs_reference_is_read_when_the_env_is_made(monkeypatch):
    kwargs = {
        "url": "db://${env:HOST}:${env:PORT}",
        "port": "${env:PORT}",
        "password": "${env:PORT}",
        "id": "${env:ID}",
    }
    config = tfdist.Config(env="toys:Match", env_kwargs=kwargs)
    for name, value in {"HOST": "far", "PORT": "54329", "ID": "007"}.items():
        monkeypatch.setenv(name, value)
    assert arguments_given_to_the_env(config) == {
        "url": "db://far:54329",
        "port": 54329,
        "password": "54329",
        "id": "007",
    }


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("steps", "4_096"),
        ("env", "CartPole-v1"),
        ("vector_env", "true"),
        ("model.hidden", "[8, 4]"),
        ("algorithm.learning_rate", "1e-3"),
        ("evaluation.episodes", "3"),
        ("security.token_file", "a/token"),
    ],
)
def test_any_setting_is_stored_as_its_reference(tmp_path, monkeypatch, setting, value):
    monkeypatch.setenv("VALUE", value)
    config = load_config(load_config({"env": "toys:Match"}, [f"{setting}=${{env:VALUE}}"]), ["seed=1"])
    expected = plain(load_config({"env": "toys:Match", "seed": 1, "directory": tmp_path}, [f"{setting}={value}"]))
    assert plain(load_run_config(stored_run(tmp_path, config))) == expected
    monkeypatch.delenv("VALUE")
    with pytest.raises(tfdist.ConfigError, match=f"{setting}: the environment variable VALUE is not set"):
        load_run_config(tmp_path)
    assert plain(load_run_config(tmp_path, [f"{setting}={value}"])) == expected


def test_a_directory_that_is_a_reference_resumes(tmp_path, monkeypatch):
    stored_run(tmp_path, tfdist.Config(env="toys:Match", seed=5, algorithm={"name": "dqn", "n_steps": 7}))
    monkeypatch.setenv("RUN", str(tmp_path))
    monkeypatch.setenv("ALGORITHM", "dqn")
    config = load_run_config({"directory": "${env:RUN}", "algorithm": "${env:ALGORITHM}"})
    assert (config.directory, config.seed, config.algorithm.n_steps) == (tmp_path, 5, 7)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("env_kwargs.api_key=${env:KEY:-none}", r"env_kwargs\.api_key: write a reference as"),
        ("env_kwargs={api_key: ${env:KEY}}", "put quotes round a reference"),
        ("env_kwargs.api_key=${env:NOT_SET_ANYWHERE}", r"env_kwargs\.api_key: .* NOT_SET_ANYWHERE is not set"),
    ],
)
def test_a_reference_that_cannot_be_read_is_refused_by_name(word, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        EnvFactory.for_training(load_config({"env": "toys:Match"}, [word])).resolved()


def test_a_secret_that_reaches_a_log_in_two_parts_is_overwritten(tmp_path):
    tfdist.Config(env="toys:Match", env_kwargs={"password": SECRET})
    with contextlib.closing(RunDirectory(tmp_path, {}, 0, print)) as directory:
        log = directory.logs / "worker-0.log"
        with log.open("a", buffering=1) as file:
            for part in ("." * 100_000, SECRET[:5], SECRET[5:]):
                print(part, end="", file=file, flush=True)
                directory.write_status({})
        assert log.read_text() == "." * 100_000 + "*" * len(SECRET)


def test_many_secrets_do_not_slow_the_scrubbing_of_a_large_log(tmp_path):
    keys = [f"{number}-key" for number in range(100)]
    tfdist.Config(env="toys:Match", env_kwargs={"api_keys": keys})
    (tmp_path / "worker-0.log").write_text("!" * 10**7 + keys[7])
    start = time.thread_time()
    LogScrubber(tmp_path).scrub()
    assert time.thread_time() - start < 2
    assert (tmp_path / "worker-0.log").read_text().endswith("!*****")
