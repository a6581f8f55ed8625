"""Where the token comes from, and how the user's own is made."""

import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tfdist
from tfdist.cluster.wire.token import find_token

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def home(monkeypatch):
    """A home that other users can enter, unlike pytest's folders, beside a temporary folder of its own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        for folder in (Path(name), Path(name, "home"), Path(name, "tmp")):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        monkeypatch.delenv("TFDIST_TOKEN")
        monkeypatch.setenv("HOME", f"{name}/home")
        monkeypatch.setattr(tempfile, "tempdir", f"{name}/tmp")
        yield Path(name, "home")


def write(path, text, mode, folder_mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.parent.chmod(folder_mode)
    path.write_text(text)
    path.chmod(mode)
    return path


def test_the_first_use_makes_a_private_token(home):
    token = find_token(None)
    assert (token.file, len(token.text)) == (home / ".tfdist/token", 64)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (token.file, token.file.parent)] == [0o600, 0o700]
    assert token.text not in repr(token)


def test_callers_that_start_together_get_one_token(home):
    with ThreadPoolExecutor(16) as threads:
        assert len(set(threads.map(find_token, [None] * 64))) == 1
    assert os.listdir(home / ".tfdist") == ["token"]


def test_a_named_file_comes_before_the_variable(home, monkeypatch):
    monkeypatch.setenv("TFDIST_TOKEN", " from the variable\n")
    assert find_token(None).text == "from the variable"
    assert find_token(write(home / "named", "\ufefffrom the file\r\n", 0o600)).text == "from the file"
    assert not (home / ".tfdist").exists()


@pytest.mark.parametrize("unusable", ["missing/home", "file"])
def test_without_a_usable_home_the_token_is_kept_in_the_temporary_folder(home, monkeypatch, unusable):
    (home / "file").touch()
    monkeypatch.setenv("HOME", str(home / unusable))
    token = find_token(None)
    assert (token.file.parent.parent, find_token(None)) == (home.with_name("tmp"), token)
    assert os.listdir(home) == ["file"]


@as_root
def test_a_token_that_another_user_has_planted_is_not_used(home):
    for folder in (home / ".tfdist", home.with_name("tmp") / "tfdist-user-0"):
        os.chown(write(folder / "token", "known to another", 0o600), 12345, 12345)
    with pytest.raises(tfdist.ConfigError, match=r"belongs to another user.*Set TFDIST_TOKEN"):
        find_token(None)


@pytest.mark.parametrize("mode", [0o644, 0o640])
def test_an_own_token_that_others_can_read_is_refused(home, mode):
    path = write(home / ".tfdist/token", "exposed", mode)
    with pytest.raises(tfdist.ConfigError, match=f"other users can read.*chmod 600 {path}"):
        find_token(None)


def test_a_private_folder_is_enough_to_keep_a_copied_token_private(home):
    write(home / ".tfdist/token", "copied", 0o644, folder_mode=0o700)
    assert find_token(None).text == "copied"


def test_a_named_file_that_everybody_can_read_is_warned_of(home, caplog):
    assert find_token(write(home / "named", "shared", 0o644)).text == "shared"
    assert "chmod 600" in caplog.text


@pytest.mark.parametrize("text", ["", "two\nlines", "é", "x" * 5000])
def test_a_file_that_holds_no_token_is_refused_by_name(home, text):
    path = write(home / ".tfdist/token", text, 0o600)
    with pytest.raises(tfdist.ConfigError, match=f"{path} must hold one line"):
        find_token(None)


@pytest.mark.parametrize("other", [{"token_file": "t"}, {"tls_ca": "ca.crt"}, {"mutual_tls": True}])
def test_an_open_cluster_with_another_security_setting_is_refused(other):
    with pytest.raises(tfdist.ConfigError, match=f"open .* cannot go with {next(iter(other))}"):
        tfdist.Config(env="X", security={"open": True, **other})
