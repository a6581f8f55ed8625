"""A real API server, on loopback, judges the manifests."""

import contextlib
import json
import os
import subprocess

import pytest
from keys import make_certificate
from pods import manifests, objects
from processes import ROOT, Command, free_address, program, wait_until

from tfdist.cli import main

CONFIG = ROOT / "configs/cartpole.yaml"
EVERYTHING = ["--gpus", 1, "--token-secret", "t", "--tls-secret", "s", "metrics_port=9090", "cluster.evaluator=e:1"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    programs = {name: program(name) for name in ("etcd", "kube-apiserver", "kubectl")}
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
        yield kubectl


def create(kubectl, text):
    return kubectl(
        "create", "--validate=strict", "--warnings-as-errors", "--dry-run=server", "-o=json", "-f=-", text=text
    )


@pytest.mark.parametrize("kind", ["job", "tfjob"])
def test_both_kinds_pass_strict_validation_and_the_restricted_pod_standard(kubectl, kind):
    if kind == "tfjob":
        schema = os.environ.get("TFDIST_TFJOB_SCHEMA") or pytest.skip("needs TFDIST_TFJOB_SCHEMA")
        kubectl("create", "-f", schema).check_returncode()
        wait_until(lambda: kubectl("get", "tfjobs").returncode == 0, "TFJob to be served")
    for more in ([], EVERYTHING):
        text = manifests(CONFIG, "--image", "example/tfdist:1", "--kind", kind, *more)
        done = create(kubectl, text)
        assert done.returncode == 0, done.stderr
    assert "unknown field" in create(kubectl, text.replace("enableServiceLinks", "enableServiceLynx")).stderr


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
