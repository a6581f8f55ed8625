"""Where the manifests keep the token, the config's secrets and the last save."""

import pytest
from pods import manifests, objects, pods, secret_values
from processes import ROOT

from tfdist.cli import main
from tfdist.config.references import resolve_arguments

KINDS = ["job", "tfjob"]


def render(*words):
    return objects(manifests("env=X", "--image=i", "--name=run", *words))


def variables_of(pod, items):
    (container,) = pod[1]["containers"]
    sources = {each["name"]: each.get("valueFrom", {}).get("secretKeyRef") for each in container["env"]}
    return {name: secret_values(items)[source["name"]][source["key"]] for name, source in sources.items() if source}


@pytest.mark.parametrize("kind", KINDS)
def test_with_nothing_set_every_pod_gets_the_token_from_a_secret(kind):
    items = render(f"--kind={kind}")
    (token,) = {variables_of(pod, items)["TFDIST_TOKEN"] for pod in pods(items)}
    assert len(token) == 64
    assert token not in str([item for item in items if item["kind"] != "Secret"])


def test_each_user_gets_one_lasting_token_for_each_name(monkeypatch):
    first = secret_values(render())["run-token"]
    assert secret_values(render("workers=9", "--image=newer"))["run-token"] == first
    assert secret_values(render("--name=other"))["other-token"] != first
    monkeypatch.setenv("TFDIST_TOKEN", "another user's")
    assert secret_values(render())["run-token"] != first


@pytest.mark.parametrize("kind", KINDS)
def test_the_committed_samples_hold_no_secret(kind):
    assert secret_values(objects((ROOT / f"launch/kubernetes/{kind}.yaml").read_text())) == {}


def test_with_a_token_secret_a_live_runs_manifests_hold_no_key():
    spaces = ["observation_space={type: Discrete, n: 2}", "action_space={type: Discrete, n: 2}"]
    assert secret_values(objects(manifests(*spaces, "--image=i", "--token-secret=mine"))) == {}


def test_a_literal_secret_reaches_the_env_without_being_in_the_config_map(monkeypatch):
    given = {"api_key": "first-9f2", "api-key": "second-9f2", "url": "https://me:third-9f2@host/"}
    items = render(f"env_kwargs={given}")
    assert "9f2" not in str([item for item in items if item["kind"] != "Secret"])
    for name, value in variables_of(list(pods(items))[-1], items).items():
        monkeypatch.setenv(name, value)
    (config,) = objects(items[0]["data"]["config.yaml"])
    assert resolve_arguments(config["env_kwargs"], ("env_kwargs",)) == given


def test_a_users_reference_is_read_from_a_secret_that_the_user_is_told_to_make(capsys):
    items = render("env_kwargs.api_key=${env:PAID_KEY}")
    assert {pod[1]["containers"][0]["envFrom"][0]["secretRef"]["name"] for pod in pods(items)} == {"run-env"}
    assert "PAID_KEY. Unless the image sets them, put them in a Secret" in capsys.readouterr().err


def test_the_last_save_goes_to_a_claim_apart_from_the_runs():
    chief = next(pods(render("--claim=older")))[1]
    (container,) = chief["containers"]
    (folder,) = [each["value"] for each in container["env"] if each["name"] == "TFDIST_RESCUE_DIRECTORY"]
    claims = {volume["name"]: volume.get("persistentVolumeClaim", {}).get("claimName") for volume in chief["volumes"]}
    mounted = {mount["mountPath"]: claims[mount["name"]] for mount in container["volumeMounts"]}
    assert (mounted["/mnt/runs"], mounted[folder]) == ("older", "rescue-run-volumes-0")


def test_an_open_cluster_has_no_token():
    assert "TFDIST_TOKEN" not in str(render("security.open=true"))


@pytest.mark.parametrize("flag", ["--token-secret", "--tls-secret"])
def test_an_open_cluster_with_a_secret_is_refused(flag, capsys):
    assert main(["manifests", "env=X", "--image=i", "security.open=true", flag, "s"]) == 2
    assert "security.open" in capsys.readouterr().err
