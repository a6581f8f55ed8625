"""A real API server, on loopback, judges the manifests."""

import json
import os
import threading
import time

import pytest
from control_plane import ControlPlane
from pods import manifests, objects, pods
from processes import ROOT, free_address, wait_until

import tfdist
from tfdist.cli import main
from tfdist.cluster.host import host
from tfdist.cluster.spec import Task

CONFIG = ROOT / "configs/cartpole.yaml"
EVERYTHING = ["--gpus", 1, "--token-secret", "t", "--tls-secret", "s", "metrics_port=9090", "cluster.evaluator=e:1"]
EVERYTHING += ["--claim", "c", "env_kwargs={api_key: literal, region: '${env:REGION}'}"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as control_plane:
        yield control_plane


def create(kubectl, text):
    return kubectl(
        "create", "--validate=strict", "--warnings-as-errors", "--dry-run=server", "-o=json", "-f=-", text=text
    )


@pytest.mark.parametrize("kind", ["job", "jobset", "tfjob"])
def test_the_manifests_pass_the_strictest_admission(kubectl, kind):
    if kind != "job":
        variable = f"TFDIST_{kind.upper()}_SCHEMA"
        kubectl.must("create", "-f", os.environ.get(variable) or pytest.skip(f"needs {variable}"))
        wait_until(lambda: kubectl("get", f"{kind}s").returncode == 0, "it to be served")
    for more in ([], EVERYTHING):
        text = manifests(CONFIG, "--image", "example/tfdist:1", "--kind", kind, *more)
        done = create(kubectl, text)
        assert done.returncode == 0, done.stderr
    assert "unknown field" in create(kubectl, text.replace("enableServiceLinks", "enableServiceLynx")).stderr


def names_of(kubectl, kind):
    """Those that are not being deleted."""
    items = json.loads(kubectl("get", kind, "-o=json").stdout)["items"]
    return {item["metadata"]["name"] for item in items if "deletionTimestamp" not in item["metadata"]}


def test_a_live_run_gets_servers_that_its_service_selects(kubectl):
    text = manifests(ROOT / "configs/serve-cartpole.yaml", "--image", "i", "--fallback", "rules:lean")
    result = kubectl("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-", text=text)
    assert result.returncode == 0, result.stderr
    serving = {item["kind"]: item.get("spec") for item in objects(text) if item["metadata"]["name"].endswith("-serve")}
    pod = serving["Deployment"]["template"]
    assert serving["Service"]["selector"] == pod["metadata"]["labels"]
    assert pod["spec"]["containers"][0]["command"][-2:] == ["--fallback", "rules:lean"]
    secrets = [value for item in objects(text) if item["kind"] == "Secret" for value in item["data"].values()]
    assert len(set(secrets)) == 2


def test_a_jobset_names_each_pod_as_its_controller_does():
    words = ["--image=i", "--name=run", "--kind=jobset", "--gpus=1", "cluster.learner=[a:1, b:1]", "security.open=true"]
    items = {item["kind"]: item for item in objects(manifests(CONFIG, *words))}
    cluster = objects(items["ConfigMap"]["data"]["config.yaml"])[0]["cluster"]
    for job in items["JobSet"]["spec"]["replicatedJobs"]:
        name, spec = job["name"], job["template"]["spec"]
        assert cluster[name] == [f"run-{name}-0-{index}.run:2222" for index in range(spec["completions"])]
        limits = spec["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert ("nvidia.com/gpu" in limits) == (name == "learner")


def test_a_worker_waits_for_a_pending_chief_and_ends_once_that_has_failed(kubectl, tmp_path, monkeypatch):
    kubectl.must("apply", "-f=-", text=manifests(CONFIG, "--image=i", "--name=late"))
    (chief,) = wait_until(lambda: kubectl.items("pods", "-l=job-name=late-chief"), "the chief's pod")
    kubectl.write_account("late", tmp_path)
    assert kubectl("get", "job", "late-ps", "--as=system:serviceaccount:default:late").returncode
    monkeypatch.setattr("tfdist.cluster.launch.chief_job.ACCOUNT_FOLDER", tmp_path)
    variables = {"KUBERNETES_SERVICE_HOST": "localhost", "KUBERNETES_SERVICE_PORT": kubectl.port}
    for name, value in {**variables, "TFDIST_CHIEF_JOB": "late-chief"}.items():
        monkeypatch.setenv(name, value)
    threading.Timer(5, kubectl.set_status, [chief["metadata"]["name"], 2]).start()
    began = time.monotonic()
    with pytest.raises(tfdist.ConfigError, match="the chief's Job has failed for good"):
        host([Task("worker")], free_address(), tfdist.Config(env="A", timeouts={"join": 2}, start_method="exec"))
    assert 5 < time.monotonic() - began < 60


def test_deleting_what_was_applied_keeps_the_chiefs_claims(kubectl):
    text = manifests(CONFIG, "--image=i", "--name=kept")
    volumes = next(pods(objects(text)))[1]["volumes"]
    claims = {volume["persistentVolumeClaim"]["claimName"] for volume in volumes if "persistentVolumeClaim" in volume}
    kubectl("apply", "-f=-", text=text).check_returncode()
    wait_until(lambda: claims <= names_of(kubectl, "pvc"), "the claims")
    kubectl("delete", "--cascade=foreground", "-f=-", text=text).check_returncode()
    assert claims <= names_of(kubectl, "pvc")
    kubectl("delete", "pvc", "-l", "app.kubernetes.io/instance=kept").check_returncode()
    assert not claims & names_of(kubectl, "pvc")


def test_no_later_apply_changes_the_token(kubectl, monkeypatch):
    def apply():
        done = kubectl("apply", "-f=-", text=manifests(CONFIG, "--image=i", "--name=again"))
        return done.returncode, kubectl("get", "secret", "again-token", "-o=jsonpath={.data.token}").stdout

    code, token = apply()
    assert (code, bool(token), apply()) == (0, True, (0, token))
    monkeypatch.setenv("TFDIST_TOKEN", "another user's")
    assert apply() == (1, token)


def test_the_users_text_stays_text(kubectl):
    note = "no\n---\nkind: Secret # é $(HOME) \x85"
    text = manifests("env=X", f"env_kwargs.note={json.dumps(note)}", "--name", "no", "--image", "1:30")
    done = create(kubectl, text)
    assert done.returncode == 0, done.stderr
    assert '"image": "1:30"' in done.stdout
    config_map = json.JSONDecoder().raw_decode(done.stdout)[0]
    assert config_map["metadata"]["name"] == "no"
    assert objects(config_map["data"]["config.yaml"])[0]["env_kwargs"] == {"note": note}


@pytest.mark.parametrize("kind", ["job", "jobset", "tfjob"])
def test_the_rendered_examples_are_current(kind):
    command = f"tfdist manifests configs/cartpole.yaml --image tfdist --kind {kind} --token-secret tfdist-token"
    expected = f"# {command}\n" + manifests(CONFIG, *command.split()[3:])
    assert (ROOT / f"launch/kubernetes/{kind}.yaml").read_text() == expected


@pytest.mark.parametrize("word", ["--name=Bad_Name", "--memory=lots", "security.token_file=t"])
def test_what_a_cluster_would_refuse_is_refused_here(word, capsys):
    assert main(["manifests", "env=X", "--image", "i", word]) == 2
    assert word.partition("=")[0].partition(".")[0] in capsys.readouterr().err
