"""Builds launch/Dockerfile, and runs each pod that a real Job controller asks for from that image, on a test host.

It needs root, and Debian's buildah, debootstrap and bubblewrap. `Kubelet` below stands in for the kubelet.
"""

import base64
import contextlib
import json
import os
import shutil
import signal
import ssl
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from control_plane import ControlPlane
from network import Network
from pods import manifests
from processes import ROOT, program, status_of, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

STEPS = 1_024_000
# The mark stays, so that the test can find what it has started.
BWRAP = 'exec bwrap --clearenv --setenv TFDIST_TEST_MARK "$TFDIST_TEST_MARK" "$@"'


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The image's files and settings. Its base is a small Debian with a virtual environment on the PATH."""
    if os.geteuid() != 0:
        pytest.skip("building the image needs root")
    folder = tmp_path_factory.mktemp("image")
    storage = [program("buildah"), "--root", folder / "storage", "--runroot", folder / "run"]

    def buildah(*words):
        done = subprocess.run([*storage, *words], capture_output=True, text=True, cwd=ROOT)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    base = folder / "base"
    debootstrap = [program("debootstrap"), "--variant=minbase", "--include=python3-venv", "bookworm", base]
    subprocess.run(debootstrap, check=True, capture_output=True)
    subprocess.run(["chroot", base, "python3", "-m", "venv", "/venv"], check=True)
    shutil.copy(ssl.get_default_verify_paths().cafile, base / "etc/ssl/certs/ca-certificates.crt")
    try:
        container = buildah("from", "scratch")
        buildah("add", container, base, "/")
        buildah("config", "--env=PATH=/venv/bin:/usr/bin:/usr/sbin", container)
        buildah("config", "--env=PIP_CERT=/etc/ssl/certs/ca-certificates.crt", container)
        buildah("commit", container, "base")
        buildah(
            "bud", "--isolation=chroot", "--build-arg=BASE=localhost/base", "-f=launch/Dockerfile", "-t=tfdist", "."
        )
        settings = json.loads(buildah("inspect", "--type=image", "tfdist"))["OCIv1"]["config"]
        root = Path(buildah("mount", buildah("from", "localhost/tfdist")))
        for name in ("hosts", "resolv.conf"):  # a runtime mounts its own over these
            (root / "etc" / name).touch()
        yield SimpleNamespace(
            root=root, folder=settings["WorkingDir"], env=dict(one.split("=", 1) for one in settings["Env"])
        )
    finally:
        buildah("rm", "--all")
        buildah("rmi", "--all", "--force")
        subprocess.run(["umount", folder / "storage/overlay"], check=False, capture_output=True)


def contained(image, env, mounts, user, command):
    """The words that run `command` from the image, as process 1 and as `user`, on a read-only root."""
    words = [
        "sh",
        "-c",
        BWRAP,
        "sh",
        "--ro-bind",
        image.root,
        "/",
        "--dev",
        "/dev",
        "--proc",
        "/proc",
        "--tmpfs",
        "/mnt",
    ]
    for path, source in mounts.items():
        words += ["--bind", source, path]
    for name, value in (image.env | env).items():
        words += ["--setenv", name, value]
    words += ["--unshare-pid", "--as-pid-1", "--chdir", image.folder]
    return [*words, "setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs", *command]


class Kubelet:
    """Starts each pod, reports how it ends, and stops one that is being deleted. It runs no probe and sets no limit."""

    def __init__(self, kubectl, network, image, folder):
        self._kubectl, self._network, self._image, self._folder = kubectl, network, image, folder
        self.commands, self.exit_codes, self._stopping = {}, {}, set()

    def look(self):
        for pod in self._kubectl.items("pods"):
            name = pod["metadata"]["name"]
            if pod["spec"].get("schedulingGates") or name in self.exit_codes:
                continue
            if name not in self.commands:
                self._start(pod)
            elif (code := self.commands[name].process.poll()) is not None:
                self.exit_codes[name] = code
                self._kubectl.set_status(name, code)
                if name in self._stopping:
                    self._kubectl("delete", "pod", name, "--force", "--wait=false")
            elif "deletionTimestamp" in pod["metadata"] and name not in self._stopping:
                self._stopping.add(name)
                self.first_process(name).terminate()

    def first_process(self, name):
        return psutil.Process(self.commands[name].pid).children()[0]

    def running(self, stem):
        return next(name for name in self.commands if name.startswith(stem) and name not in self.exit_codes)

    def _start(self, pod):
        name, spec = pod["metadata"]["name"], pod["spec"]
        (container,) = spec["containers"]
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": "node"}}
        self._kubectl.must("create", "-f=-", text=json.dumps(binding))
        env = {"KUBERNETES_SERVICE_HOST": self._kubectl.host, "KUBERNETES_SERVICE_PORT": self._kubectl.port}
        env |= {variable["name"]: self._value(variable, pod) for variable in container["env"]}
        volumes = {volume["name"]: self._volume(volume, pod) for volume in spec["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        mounts |= {path: path for path in ("/etc/hosts", "/etc/resolv.conf")}
        command = [env[word[2:-1]] if word.startswith("$(") else word for word in container["command"]]
        words = contained(self._image, env, mounts, spec["securityContext"]["runAsUser"], command)
        self.commands[name] = self._network.start(f"{spec['hostname']}.{spec['subdomain']}", words)
        self._kubectl.set_status(name)

    def _data(self, kind, name):
        return json.loads(self._kubectl.must("get", kind, name, "-o=json"))["data"]

    def _value(self, variable, pod):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(self._data("secret", secret["name"])[secret["key"]]).decode()
        if field := source.get("fieldRef"):
            section, key, _ = field["fieldPath"].removeprefix("metadata.").replace("[", "").split("'")
            return pod["metadata"][section][key]
        return variable["value"]

    def _volume(self, volume, pod):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self._folder / (claim or f"{pod['metadata']['name']}-{volume['name']}")
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        if claim:
            self._kubectl.must("get", "pvc", claim)
        if "configMap" in volume:
            for name, text in self._data("configmap", volume["configMap"]["name"]).items():
                (folder / name).write_text(text)
        if "projected" in volume:
            self._kubectl.write_account(pod["spec"]["serviceAccountName"], folder)
        return folder


def test_a_run_finishes_through_an_evicted_worker_and_a_killed_chief(image, tmp_path):
    settings = ["env=CartPole-v1", f"steps={STEPS}", "workers=2", "checkpoints.every_seconds=2"]
    run = tmp_path / "runs-run-volumes-0/run"

    def until(condition, what):
        def said():
            return "".join(f"\n== {name}\n{command.output[-1500:]}" for name, command in kubelet.commands.items())

        wait_until(lambda: kubelet.look() or time.sleep(0.5) or condition(), lambda: what + said(), 400)

    def endings():
        conditions = {job["metadata"]["name"]: job["status"].get("conditions", []) for job in kubectl.items("jobs")}
        return {name: {one["type"] for one in own} & {"Complete", "Failed"} for name, own in conditions.items()}

    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network(tmp_path))
        network.add("control", *(f"run-{name}.run" for name in ("chief-0", "ps-0", "worker-0", "worker-1")))
        network.publish_names()
        kubectl = stack.enter_context(ControlPlane(tmp_path, network, "control"))
        kubelet = Kubelet(kubectl, network, image, tmp_path)
        kubectl.must("apply", "-f=-", text=manifests(*settings, "--image=tfdist", "--name=run"))
        until(lambda: status_of(run)["steps"] > STEPS / 10, "training")
        evicted = kubelet.running("run-worker-0")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
        url = f"/api/v1/namespaces/default/pods/{evicted}/eviction"
        kubectl.must("create", "--raw", url, "-f=-", text=json.dumps(eviction))
        until(lambda: len(kubelet.commands) == 5 and status_of(run)["steps"] > STEPS / 3, "another worker")
        killed = kubelet.running("run-chief")
        assert kubelet.first_process(killed).uids().real == 1000
        kubelet.first_process(killed).send_signal(signal.SIGKILL)
        until(lambda: all(endings().values()), "every Job to end")
        assert endings() == {f"run-{job}": {"Complete"} for job in ("chief", "ps", "worker")}
    assert {name: code for name, code in kubelet.exit_codes.items() if code} == {evicted: 143, killed: 137}
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["steps"], summary["learned"]) == (STEPS, True)


def test_the_image_has_what_the_docs_examples_need(image, tmp_path):
    code = "import gymnasium as g, ale_py, cv2, matplotlib, minari, mpe2, optuna, simpy, tf2onnx, uvicorn; "
    code += "[g.make(name).reset() for name in ('LunarLander-v3', 'Hopper-v5', 'ALE/Pong-v5')]"
    tmp_path.chmod(0o777)
    words = contained(image, {}, {"/tmp": tmp_path}, 1000, ["python", "-c", code])
    done = subprocess.run(["unshare", "--net", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
