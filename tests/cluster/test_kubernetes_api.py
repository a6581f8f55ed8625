"""A real API server, on loopback, judges the manifests."""

import contextlib
import json
import os
import subprocess

import pytest
from keys import make_certificate
from pods import manifests, objects, pods
from processes import ROOT, Command, free_address, program, wait_until

from tfdist.cli import main

CONFIG = ROOT / "configs/cartpole.yaml"
EVERYTHING = ["--gpus", 1, "--token-secret", "t", "--tls-secret", "s", "metrics_port=9090", "cluster.evaluator=e:1"]
EVERYTHING += ["--claim", "c", "env_kwargs={api_key: literal, region: '${env:REGION}'}"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    programs = {name: program(name) for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")}
    folder = tmp_path_factory.mktemp("kubernetes")
    keys = make_certificate(folder / "keys", "localhost")
    clients, peers, api = (free_address().replace("localhost", "127.0.0.1") for _ in range(3))
    (folder / "tokens.csv").write_text("secret,tester,1,system:masters\n")
    etcd = [programs["etcd"], "--unsafe-no-fsync", f"--initial-cluster=default=http://{peers}"]
    etcd += [f"--{kind}-client-urls=http://{clients}" for kind in ("listen", "advertise")]
    etcd += [f"--{kind}-peer-urls=http://{peers}" for kind in ("listen", "initial-advertise")]
    options = {
        "etcd-servers": f"http://{clients}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api.split(":")[1],
        "endpoint-reconciler-type": "none",
        "tls-cert-file": keys / "tls.crt",
        "tls-private-key-file": keys / "tls.key",
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": keys / "tls.key",
        "service-account-signing-key-file": keys / "tls.key",
        "service-cluster-ip-range": "10.96.0.0/24",
    }
    access = [f"--server=https://localhost:{options['secure-port']}", f"--certificate-authority={keys / 'ca.crt'}"]
    access += ["--token=secret", f"--cache-dir={folder}", "--kubeconfig=/dev/null"]

    def kubectl(*words, text=None):
        return subprocess.run(
            [programs["kubectl"], *access, *words], input=text, capture_output=True, text=True, timeout=90
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(Command(etcd, folder))
        flags = [f"--{name}={value}" for name, value in options.items()]
        server = stack.enter_context(Command([programs["kube-apiserver"], *flags], folder))
        server.until(lambda: kubectl("get", "namespace", "default").returncode == 0, "it was ready")
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted").check_returncode()
        user = {"name": "test", "user": {"token": "secret"}}
        cluster = {"server": access[0].partition("=")[2], "certificate-authority": str(keys / "ca.crt")}
        context = {"name": "test", "context": {"cluster": "test", "user": "test"}}
        config = {"clusters": [{"name": "test", "cluster": cluster}], "users": [user], "contexts": [context]}
        (folder / "kubeconfig").write_text(json.dumps({**config, "current-context": "test"}))
        controllers = "--controllers=statefulset,serviceaccount,garbagecollector,pvc-protection"
        flags = ["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false", controllers]
        stack.enter_context(Command([programs["kube-controller-manager"], *flags], folder))
        yield kubectl


def create(kubectl, text):
    return kubectl(
        "create", "--validate=strict", "--warnings-as-errors", "--dry-run=server", "-o=json", "-f=-", text=text
    )


@pytest.mark.parametrize("kind", ["job", "tfjob"])
def test_the_manifests_pass_the_strictest_admission(kubectl, kind):
    if kind == "tfjob":
        schema = os.environ.get("TFDIST_TFJOB_SCHEMA") or pytest.skip("needs TFDIST_TFJOB_SCHEMA")
        kubectl("create", "-f", schema).check_returncode()
        wait_until(lambda: kubectl("get", "tfjobs").returncode == 0, "TFJob to be served")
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


@pytest.mark.parametrize("kind", ["job", "tfjob"])
def test_the_rendered_examples_are_current(kind):
    command = f"tfdist manifests configs/cartpole.yaml --image tfdist --kind {kind} --token-secret tfdist-token"
    expected = f"# {command}\n" + manifests(CONFIG, *command.split()[3:])
    assert (ROOT / f"launch/kubernetes/{kind}.yaml").read_text() == expected


@pytest.mark.parametrize("word", ["--name=Bad_Name", "--memory=lots", "security.token_file=t"])
def test_what_a_cluster_would_refuse_is_refused_here(word, capsys):
    assert main(["manifests", "env=X", "--image", "i", word]) == 2
    assert word.partition("=")[0].partition(".")[0] in capsys.readouterr().err
