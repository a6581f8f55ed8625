"""Does what Kubernetes and Kubeflow would with rendered manifests, on test hosts."""

import base64
import contextlib
import io
import json
import os
import sys
from pathlib import Path

from ruamel.yaml import YAML

from tfdist.cli import main


def manifests(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main(["manifests", *map(str, words)]) == 0
    return text.getvalue()


def objects(text):
    return list(YAML(typ="safe", pure=True).load_all(text))


def secret_values(items):
    """The keys and values of each rendered Secret, by its name."""
    return {
        item["metadata"]["name"]: {key: base64.b64decode(text).decode() for key, text in item["data"].items()}
        for item in items
        if item["kind"] == "Secret"
    }


def pods(items):
    """For each pod: its DNS name, its spec, its index, and the environment that its controller adds."""
    for item in items:
        name, spec = item["metadata"]["name"], item.get("spec")
        for index in range(spec["completions"]) if item["kind"] == "Job" else ():
            yield f"{name}-{index}.{spec['template']['spec']['subdomain']}", spec["template"]["spec"], index, {}
        for role, replicas in spec["tfReplicaSpecs"].items() if item["kind"] == "TFJob" else ():
            assert spec["enableDynamicWorker"]
            for index in range(replicas["replicas"]):
                job, host = role.lower(), f"{name}-{role.lower()}-{index}"
                own = f"{host}.default.svc:2222"
                cluster = {"worker": {str(index): own} if job == "worker" else {}, "ps": [own] if job == "ps" else []}
                tf_config = {"cluster": cluster, "task": {"type": job, "index": index}}
                is_alone = sum(each["replicas"] for each in spec["tfReplicaSpecs"].values()) == 1
                yield (
                    host,
                    replicas["template"]["spec"],
                    index,
                    {} if is_alone else {"TF_CONFIG": json.dumps(tf_config)},
                )


def start_pod(network, pod, items, folder, secrets):
    """`secrets` maps the name of each Secret that the manifests do not hold to a folder of its keys."""
    host, spec, index, env = pod
    (container,) = spec["containers"]
    assert "TFDIST_TOKEN" in [variable["name"] for variable in container["env"]], "it would inherit the tests' token"
    env = {**env, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            rendered = secret_values(items).get(secret["name"])
            key = secret["key"]
            env[variable["name"]] = rendered[key] if rendered else (secrets[secret["name"]] / key).read_text()
        else:
            assert not source or "job-completion-index" in source["fieldRef"]["fieldPath"]
            env[variable["name"]] = variable.get("value", str(index))
    sources = {}
    for volume in spec["volumes"]:
        sources[volume["name"]] = path = (
            secrets[volume["secret"]["secretName"]] if "secret" in volume else folder / volume["name"]
        )
        path.mkdir(exist_ok=True)
        for item in items:
            if item["kind"] == "ConfigMap" and volume.get("configMap", {}).get("name") == item["metadata"]["name"]:
                for name, text in item["data"].items():
                    if not (path / name).exists():
                        (path / name).write_text(text)
    volumes = {mount["mountPath"]: sources[mount["name"]] for mount in container["volumeMounts"]}
    env["HOME"] = str(volumes.pop("/tmp"))  # the test's own files are under the real one
    command = [
        next((value for name, value in env.items() if word == f"$({name})"), word) for word in container["command"]
    ]
    return network.start(host, command, env=env, volumes=volumes)
