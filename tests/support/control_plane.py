"""A real Kubernetes API server, with its store and the controllers that the manifests need. There is no node."""

import contextlib
import json
import subprocess

from keys import make_certificate
from processes import Command, free_address, program

CONTROLLERS = "statefulset,serviceaccount,garbagecollector,pvc-protection,job"


class ControlPlane(contextlib.ExitStack):
    """Call it as `kubectl`. It is on loopback, or on the test host `name` of `network`."""

    def __init__(self, folder, network=None, name="localhost"):
        super().__init__()
        self._programs = {one: program(one) for one in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")}
        self._folder, self.host = folder, name
        self._ip = network.addresses[name] if network else "127.0.0.1"
        self._prefix = network.prefix(name) if network else []
        self._keys = make_certificate(folder / "keys", name)
        self.port = free_address().partition(":")[2]
        self.authority = self._keys / "ca.crt"

    def __enter__(self):
        with contextlib.ExitStack() as undoing:
            undoing.callback(self.close)
            clients, peers = (free_address().replace("localhost", "http://127.0.0.1") for _ in range(2))
            etcd = ["--unsafe-no-fsync", f"--initial-cluster=default={peers}"]
            etcd += [f"--{kind}-client-urls={clients}" for kind in ("listen", "advertise")]
            self._start("etcd", *etcd, *(f"--{kind}-peer-urls={peers}" for kind in ("listen", "initial-advertise")))
            self._write_access()
            server = self._start(
                "kube-apiserver", *(f"--{key}={value}" for key, value in self._options(clients).items())
            )
            server.until(lambda: self("get", "namespace", "default").returncode == 0, "it was ready")
            self.must("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
            flags = ["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"]
            self._start("kube-controller-manager", *flags, f"--controllers={CONTROLLERS}")
            undoing.pop_all()
        return self

    def _start(self, name, *flags):
        return self.enter_context(Command([*self._prefix, self._programs[name], *flags], self._folder))

    def _options(self, etcd):
        return {
            "etcd-servers": etcd,
            "bind-address": self._ip,
            "advertise-address": self._ip,
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "authorization-mode": "RBAC",
            "tls-cert-file": self._keys / "tls.crt",
            "tls-private-key-file": self._keys / "tls.key",
            "token-auth-file": "tokens.csv",
            "service-account-issuer": "https://localhost",
            "service-account-key-file": self._keys / "tls.key",
            "service-account-signing-key-file": self._keys / "tls.key",
            "service-cluster-ip-range": "10.96.0.0/24",
        }

    def _write_access(self):
        (self._folder / "tokens.csv").write_text("secret,tester,1,system:masters\n")
        cluster = {"server": f"https://{self._ip}:{self.port}", "tls-server-name": self.host}
        config = {
            "clusters": [{"name": "test", "cluster": {**cluster, "certificate-authority": str(self.authority)}}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(config))

    def __call__(self, *words, text=None):
        access = [f"--kubeconfig={self._folder / 'kubeconfig'}", f"--cache-dir={self._folder}"]
        command = [*self._prefix, self._programs["kubectl"], *access, *words]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=90)

    def must(self, *words, text=None):
        done = self(*words, text=text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def items(self, kind, *words):
        return json.loads(self.must("get", kind, "-o=json", *words))["items"]

    def set_status(self, pod, exit_code=None):
        """Says, as a kubelet would, that a pod runs, or has ended with `exit_code`."""
        state = {"running": {}} if exit_code is None else {"terminated": {"exitCode": exit_code}}
        container = {
            "name": "tensorflow",
            "image": "i",
            "imageID": "",
            "ready": False,
            "restartCount": 0,
            "state": state,
        }
        status = {"phase": {None: "Running", 0: "Succeeded"}.get(exit_code, "Failed"), "containerStatuses": [container]}
        self.must("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))

    def write_account(self, name, folder):
        """Writes the files of a pod's projected volume for its service account."""
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(self.must("create", "token", name).strip())
        (folder / "namespace").write_text("default")
        (folder / "ca.crt").write_bytes(self.authority.read_bytes())
