"""Writes the Kubernetes objects for a run, as plain Jobs, a JobSet or a Kubeflow TFJob."""

import base64
import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from tfdist.cluster.launch.chief_job import ACCOUNT_FOLDER, CHIEF_JOB_VARIABLE
from tfdist.cluster.wire.token import SERVE_KEY_VARIABLE
from tfdist.config.loading import load_config
from tfdist.config.references import as_written, variables_in
from tfdist.config.schema import Config
from tfdist.config.secrets import Secret, withhold
from tfdist.config.sections import SecuritySettings
from tfdist.config.writing import plain, to_yaml
from tfdist.core.errors import ConfigError

PORT = 2222
HEALTH_PORT = 2223
SERVE_PORT = 8000
DEFAULT_WORKERS = 2
DEFAULT_SERVERS = 2
GPUS_VARIABLE = "TFDIST_GPUS"
"""The environment variable that tells the chief how many GPUs its pod asked for."""
_HEALTH_VARIABLE = "TFDIST_HEALTH_PORT"
_RESCUE_VARIABLE = "TFDIST_RESCUE_DIRECTORY"

_CONFIG = "/mnt/config"
_RUNS = "/mnt/runs"
_RESCUE = "/mnt/rescue"
_SECRET = "/mnt/secret"
_HOST_NAMES = {
    "job": "{name}-{job}-{index}.{name}",
    "jobset": "{name}-{job}-0-{index}.{name}",
    "tfjob": "{name}-{job}-{index}",
}
_PROBED_JOBS = ("chief", "ps")
_LONGEST_NAME = 40  # a pod's name adds a job, an index and a suffix, and must fit in 63
_CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
_POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "runAsGroup": 1000,
    "fsGroup": 1000,
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True, kw_only=True)
class ManifestOptions:
    """The options of `tfdist manifests`."""

    name: str
    image: str
    kind: Literal["job", "jobset", "tfjob"]
    gpus: int
    storage: str
    memory: str
    claim: str | None
    """The name of an existing PersistentVolumeClaim for the run's directory, or None to make one."""
    token: str | None = field(repr=False)
    """The run's access token, to write into a new Secret. It is None if a Secret exists, or no token is needed."""
    token_secret: str | None
    tls_secret: str | None
    servers: int | None = None
    """The number of pods that run `tfdist serve` beside a live trainer, or None for the default."""
    fallback: str | None = None
    serve_key: str | None = field(default=None, repr=False)
    """The bearer key of `tfdist serve`, to write into a new Secret. It is None if `token_secret` holds the key."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", self.name) or len(self.name) > _LONGEST_NAME:
            raise ConfigError(f"--name: use up to {_LONGEST_NAME} of a-z, 0-9 and -, from a letter; got {self.name!r}")
        if not re.fullmatch(r"[!-~]+", self.image):
            raise ConfigError(f"--image: expected a name such as registry/tfdist:1, but got {self.image!r}")
        names = {"--claim": self.claim, "--token-secret": self.token_secret, "--tls-secret": self.tls_secret}
        for flag, name in names.items():
            if name is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
                raise ConfigError(f"{flag}: expected the name of a Kubernetes object, but got {name!r}")
        if self.fallback is not None and not re.fullmatch(r"[\w.]+:[\w.]+", self.fallback):
            raise ConfigError(f"--fallback: expected module:function, but got {self.fallback!r}")
        for flag, size in (("--storage", self.storage), ("--memory", self.memory)):
            if not re.fullmatch(r"\d+(\.\d+)?[MGT]i?", size):
                raise ConfigError(f"{flag}: expected a size such as 10Gi or 512Mi, but got {size!r}")


def health_port() -> int | None:
    """Returns the port on which this pod's manifest expects its probes to be answered, or None outside a pod."""
    text = os.environ.get(_HEALTH_VARIABLE)
    if text and not (text.isdecimal() and 0 < int(text) < 65536):
        raise ConfigError(f"{_HEALTH_VARIABLE}: expected a port, but got {text!r:.100}")
    return int(text) if text else None


def name_from(text: str) -> str:
    """Turns any text into a valid name for a Kubernetes object."""
    words = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return (words if words[:1].isalpha() else f"run-{words}")[:_LONGEST_NAME].rstrip("-")


def worker_pods(config: Config) -> int:
    """Returns the number of worker pods that a config needs."""
    if config.workers == 0:
        raise ConfigError("workers=0 runs the envs in one process, with no cluster; set the number of worker pods")
    return (config.workers or len(config.cluster.worker or ()) or DEFAULT_WORKERS) if config.source.has_envs else 0


def render(config: Config, options: ManifestOptions) -> str:
    """Returns the YAML of all the Kubernetes objects for a run."""
    return "".join(f"---\n{to_yaml(item)}" for item in _Objects(config, options).all())


class _Objects:
    """Builds the Kubernetes objects of one run, as plain data."""

    def __init__(self, config: Config, options: ManifestOptions) -> None:
        if config.security != SecuritySettings(open=config.security.open):
            raise ConfigError(
                "security: in a pod these come from Secrets; unset it, and pass --token-secret or --tls-secret"
            )
        if config.security.open and (options.token_secret or options.tls_secret):
            raise ConfigError("security.open turns off the token and TLS; leave out --token-secret and --tls-secret")
        if config.metrics_port in (PORT, HEALTH_PORT):
            raise ConfigError(f"metrics_port: the chief's pod uses {PORT} and {HEALTH_PORT} already; name another")
        if not config.source.is_served and (options.servers or options.fallback):
            raise ConfigError("--servers and --fallback are for a live run, which has spaces in place of an env")
        if options.fallback and options.servers == 0:
            raise ConfigError("--fallback is for the pods of `serve`, and --servers is 0; leave one out")
        self._servers = config.source.is_served * (DEFAULT_SERVERS if options.servers is None else options.servers)
        self._config = config
        self._options = options
        self._name = options.name
        self._labels = {"app.kubernetes.io/name": "tfdist", "app.kubernetes.io/instance": options.name}
        self._clients = {"podSelector": {"matchLabels": {"tfdist-client": options.name}}}
        workers = worker_pods(config)
        counts = {"chief": 1, "ps": (len(config.cluster.ps or ()) or 1) if workers else 0, "worker": workers}
        counts |= {job: len(getattr(config.cluster, job) or ()) for job in ("evaluator", "learner")}
        if counts["learner"] and options.kind == "tfjob":
            raise ConfigError("cluster.learner: a TFJob has no such role; use --kind jobset")
        if counts["learner"] and options.gpus > 1:
            raise ConfigError("--gpus: a learner pod uses one GPU; pass --gpus 1, and list more in cluster.learner")
        self._learning_job = "learner" if counts["learner"] else "chief"
        self._replicas = {job: count for job, count in counts.items() if count}
        self._literals: dict[str, str] = {}  # the config's secrets, by the variable through which pods get each
        settings = self._pod_config()
        self._user_variables = variables_in(settings)
        self._settings = withhold(settings, self._refer_to)

    def _refer_to(self, secret: Secret) -> str:
        """Moves a secret from the config to an environment variable, and returns an `${env:...}` reference to it."""
        variable = f"TFDIST_SECRET_{secret.variable}"
        while self._literals.setdefault(variable, secret.text) != secret.text:  # two settings may give one name
            variable += "_"
        return f"${{env:{variable}}}"

    def all(self) -> list[dict[str, Any]]:
        return [
            self._object("v1", "ConfigMap", data={"config.yaml": to_yaml(self._settings)}),
            *self._secrets(),
            self._volumes(),
            *self._network_policies(),
            *{"job": self._jobs, "jobset": self._jobset, "tfjob": self._tfjob}[self._options.kind](),
            *(self._serving() if self._servers else ()),
        ]

    def _object(self, api: str, kind: str, suffix: str = "", **body: Any) -> dict[str, Any]:
        metadata = {"name": self._name + suffix, "labels": self._labels}
        return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}

    def _pod_config(self) -> dict[str, Any]:
        """Returns the config for the pods: the user's, with the pods' addresses and the run's directory filled in."""
        host = _HOST_NAMES[self._options.kind]
        cluster = {
            job: [f"{host.format(name=self._name, job=job, index=index)}:{PORT}" for index in range(count)]
            for job, count in self._replicas.items()
        }
        if self._options.kind == "tfjob" and "worker" in cluster:
            cluster["worker"] = []  # they are dynamic, so they join as they come
        ours: dict[str, Any] = {"directory": f"{_RUNS}/{self._name}", "cluster": cluster}
        if "worker" in cluster:
            ours["workers"] = self._replicas["worker"]
        if "learner" in cluster and self._options.gpus and self._config.device is None:
            ours["device"] = "gpu"  # so that an image with no CUDA does not leave them idle
        if self._options.tls_secret:
            files = {"tls_certificate": "tls.crt", "tls_key": "tls.key", "tls_ca": "ca.crt"}
            ours["security"] = {"mutual_tls": True, **{key: f"{_SECRET}/{file}" for key, file in files.items()}}
        load_config({**plain(self._config, given_only=True), **ours})  # so that a mistake shows here, and not in a pod
        return {**as_written(self._config, given_only=True), **ours}

    def _secrets(self) -> list[dict[str, Any]]:
        """Returns the run's Secrets.

        The access token's Secret is immutable, so `kubectl apply` cannot lock pods out.
        """
        secrets = []
        if token := self._options.token:
            secrets.append(self._object("v1", "Secret", "-token", immutable=True, data=_encoded({"token": token})))
        if self._servers and (key := self._options.serve_key):
            secrets.append(
                self._object("v1", "Secret", "-serve-key", immutable=True, data=_encoded({"serve-key": key}))
            )
        if self._literals:
            secrets.append(self._object("v1", "Secret", "-settings", data=_encoded(self._literals)))
        return secrets

    def _volumes(self) -> dict[str, Any]:
        """Returns a StatefulSet that only makes the chief's PersistentVolumeClaims. Its pod is never scheduled.

        `kubectl delete -f` would delete a claim that the manifest lists, but leaves those that a StatefulSet has made.
        """
        labels = {**self._labels_of("volumes"), "app.kubernetes.io/name": "tfdist-volumes"}
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": self._options.storage}}}
        names = ["rescue"] if self._options.claim else ["runs", "rescue"]
        least = {"cpu": "1m", "memory": "1Mi"}
        container = {
            "name": "unused",
            "image": self._options.image,
            "resources": {"requests": least, "limits": least},
            "securityContext": _CONTAINER_SECURITY,
        }
        pod = {
            "schedulingGates": [{"name": "tfdist/never"}],
            "automountServiceAccountToken": False,
            "securityContext": _POD_SECURITY,
            "containers": [container],
        }
        spec = {
            "serviceName": self._name,
            "selector": {"matchLabels": labels},
            "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            "volumeClaimTemplates": [{"metadata": {"name": name}, "spec": claim} for name in names],
        }
        return self._object("apps/v1", "StatefulSet", "-volumes", spec=spec)

    def _network_policies(self) -> list[dict[str, Any]]:
        """Returns the run's NetworkPolicies.

        They let the run's pods reach each other, pods labelled `tfdist-client` reach the chief, and any pod reach the
        metrics port.
        """
        rules = [{"from": [self._clients], "ports": [{"port": PORT}]}]
        if port := self._config.metrics_port:
            rules.append({"from": [{"namespaceSelector": {}}], "ports": [{"port": port}]})
        return [
            self._ingress("", self._labels, [{"from": [{"podSelector": {"matchLabels": self._labels}}]}]),
            self._ingress("-clients", self._labels_of("chief"), rules),
        ]

    def _ingress(self, suffix: str, labels: dict[str, str], rules: list[Any]) -> dict[str, Any]:
        spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"], "ingress": rules}
        return self._object("networking.k8s.io/v1", "NetworkPolicy", suffix, spec=spec)

    def _labels_of(self, job: str) -> dict[str, str]:
        return {**self._labels, "app.kubernetes.io/component": job}

    def _service(self) -> dict[str, Any]:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": self._labels}
        return self._object("v1", "Service", spec={**spec, "ports": [{"name": "grpc", "port": PORT}]})

    def _jobs(self) -> list[dict[str, Any]]:
        """Returns a Job for each job. They share no fate, so the others read the chief's, to see if it has ended."""
        specs = {job: self._job_spec(job) for job in self._replicas}
        for job in specs.keys() - {"chief"}:
            self._let_read_chief_job(specs[job]["template"]["spec"])
        jobs = [self._object("batch/v1", "Job", f"-{job}", spec=spec) for job, spec in specs.items()]
        return [self._service(), *(self._reader_of_chief_job() if len(jobs) > 1 else ()), *jobs]

    def _reader_of_chief_job(self) -> list[dict[str, Any]]:
        """Returns a ServiceAccount that may read the chief's Job, and nothing else."""
        rbac = "rbac.authorization.k8s.io"
        rule = {
            "apiGroups": ["batch"],
            "resources": ["jobs"],
            "resourceNames": [f"{self._name}-chief"],
            "verbs": ["get"],
        }
        role = {"apiGroup": rbac, "kind": "Role", "name": self._name}
        subject = {"kind": "ServiceAccount", "name": self._name}
        return [
            self._object("v1", "ServiceAccount", automountServiceAccountToken=False),
            self._object(f"{rbac}/v1", "Role", rules=[rule]),
            self._object(f"{rbac}/v1", "RoleBinding", roleRef=role, subjects=[subject]),
        ]

    def _let_read_chief_job(self, pod: dict[str, Any]) -> None:
        namespace = {"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}
        sources = [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt"}},
            {"downwardAPI": {"items": [namespace]}},
        ]
        pod["serviceAccountName"] = self._name
        pod["volumes"].append({"name": "account", "projected": {"sources": sources}})
        container = pod["containers"][0]
        container["volumeMounts"].append({"name": "account", "mountPath": ACCOUNT_FOLDER})
        container["env"].append({"name": CHIEF_JOB_VARIABLE, "value": f"{self._name}-chief"})

    def _jobset(self) -> list[dict[str, Any]]:
        """Returns one JobSet, which is admitted as a whole, and ends with its chief or fails with any of its Jobs."""
        spec = {
            "network": {"enableDNSHostnames": True, "subdomain": self._name, "publishNotReadyAddresses": True},
            "successPolicy": {"operator": "All", "targetReplicatedJobs": ["chief"]},
            "failurePolicy": {"maxRestarts": 0},
            "replicatedJobs": [
                {"name": job, "replicas": 1, "template": {"spec": self._job_spec(job)}} for job in self._replicas
            ],
        }
        return [self._object("jobset.x-k8s.io/v1alpha2", "JobSet", spec=spec)]

    def _job_spec(self, job: str) -> dict[str, Any]:
        template = self._template(job)
        template["spec"] |= {"subdomain": self._name, "restartPolicy": "Never"}
        container = template["spec"]["containers"][0]
        container["command"] += ["--job", job, "--index", "$(TASK_INDEX)"]
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        container["env"].append({"name": "TASK_INDEX", "valueFrom": index})
        rules = [
            # A pod that is preempted or told to stop comes back for free. One with a bad config does not come back.
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}},
            {"action": "FailIndex", "onExitCodes": {"operator": "In", "values": [2]}},
        ]
        count = self._replicas[job]
        spec = {"completionMode": "Indexed", "completions": count, "parallelism": count, "backoffLimitPerIndex": 6}
        return spec | {"podFailurePolicy": {"rules": rules}, "template": template}

    def _serving(self) -> list[dict[str, Any]]:
        """Returns the Deployment of `tfdist serve`, with its Service, its key, and the policy that admits clients."""
        labels = self._labels_of("serve")
        template = self._template("serve")
        container = template["spec"]["containers"][0]
        container["command"] = ["tfdist", "serve", f"{_CONFIG}/config.yaml", "--address", f"0.0.0.0:{SERVE_PORT}"]
        container["command"] += ["--fallback", self._options.fallback] if self._options.fallback else []
        key_secret = self._options.token_secret or f"{self._name}-serve-key"
        container["env"].append(_from_secret(SERVE_KEY_VARIABLE, key_secret, "serve-key"))
        container["ports"] = [{"name": "http", "containerPort": SERVE_PORT}]
        probe = {"httpGet": {"path": "/healthz", "port": SERVE_PORT}, "timeoutSeconds": 10}
        container["startupProbe"] = {**probe, "periodSeconds": 2, "failureThreshold": 60}
        container["readinessProbe"] = container["livenessProbe"] = {**probe, "periodSeconds": 10}
        # The pod answers on until the Service has stopped sending it requests.
        container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", "5"]}}}
        deployment = {
            "replicas": self._servers,
            "selector": {"matchLabels": labels},
            "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
            "template": template,
        }
        service = {"selector": labels, "ports": [{"name": "http", "port": SERVE_PORT}]}
        return [
            self._ingress("-serve", labels, [{"from": [self._clients], "ports": [{"port": SERVE_PORT}]}]),
            self._object("apps/v1", "Deployment", "-serve", spec=deployment),
            self._object("v1", "Service", "-serve", spec=service),
        ]

    def _tfjob(self) -> list[dict[str, Any]]:
        replicas = {}
        for job, count in self._replicas.items():
            template = self._template(job)
            if self._replicas == {"chief": 1}:  # Kubeflow gives a job of one replica no TF_CONFIG
                template["spec"]["containers"][0]["command"] += ["--job", "chief"]
            # Istio's sidecar never exits, and holds up the first calls.
            template["metadata"]["annotations"] = {"sidecar.istio.io/inject": "false"}
            # Under ExitCode, one worker that exits 1 would fail the whole job.
            restart = "OnFailure" if job == "worker" else "ExitCode"
            name = "PS" if job == "ps" else job.title()
            replicas[name] = {"replicas": count, "restartPolicy": restart, "template": template}
        spec = {"enableDynamicWorker": True, "runPolicy": {"cleanPodPolicy": "Running"}, "tfReplicaSpecs": replicas}
        return [self._object("kubeflow.org/v1", "TFJob", spec=spec)]

    def _template(self, job: str) -> dict[str, Any]:
        options = self._options
        volumes: dict[str, tuple[str, dict[str, Any]]] = {
            "config": (_CONFIG, {"configMap": {"name": self._name}}),
            "scratch": ("/tmp", {"emptyDir": {}}),
        }
        if job == "chief":
            runs_claim = options.claim or f"runs-{self._name}-volumes-0"
            volumes["runs"] = (_RUNS, {"persistentVolumeClaim": {"claimName": runs_claim}})
            volumes["rescue"] = (_RESCUE, {"persistentVolumeClaim": {"claimName": f"rescue-{self._name}-volumes-0"}})
        if options.tls_secret:
            volumes["tls"] = (_SECRET, {"secret": {"secretName": options.tls_secret}})
        ports = [{"name": "tfjob-port" if options.kind == "tfjob" else "grpc", "containerPort": PORT}]
        if job == "chief" and self._config.metrics_port:
            ports.append({"name": "metrics", "containerPort": self._config.metrics_port})
        container = {
            "name": "tensorflow",  # which TFJob insists on
            "image": options.image,
            "command": ["tfdist", "task", f"{_CONFIG}/config.yaml"],
            "env": self._variables(job),
            "ports": ports,
            "resources": self._resources(job),
            "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
            "securityContext": _CONTAINER_SECURITY,
            **self._probes(job),
        }
        if self._user_variables:  # it is optional, since the image may set them
            container["envFrom"] = [{"secretRef": {"name": f"{self._name}-env", "optional": True}}]
        spec = {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service's name could pass for one of tfdist's variables
            "terminationGracePeriodSeconds": 60,
            "securityContext": _POD_SECURITY,
            "containers": [container],
            "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        }
        return {"metadata": {"labels": self._labels_of(job)}, "spec": spec}

    def _variables(self, job: str) -> list[dict[str, Any]]:
        values = {"HOME": "/tmp"}
        if job in _PROBED_JOBS:
            values[_HEALTH_VARIABLE] = str(HEALTH_PORT)
        if job == "chief":
            values[_RESCUE_VARIABLE] = _RESCUE
        if job == self._learning_job == "chief" and self._options.gpus:
            values[GPUS_VARIABLE] = str(self._options.gpus)
        variables: list[dict[str, Any]] = [{"name": name, "value": value} for name, value in values.items()]
        if not self._config.security.open:
            variables.append(_from_secret("TFDIST_TOKEN", self._options.token_secret or f"{self._name}-token", "token"))
        return variables + [_from_secret(name, f"{self._name}-settings", name) for name in self._literals]

    def _resources(self, job: str) -> dict[str, Any]:
        """Returns the CPUs, memory and GPUs of a job's pod. The CPU limit also sets the size of its thread pools."""
        cpus = {"chief": 2, "learner": 2, "worker": self._config.worker_processes}.get(job, 1)
        limits: dict[str, Any] = {"cpu": str(cpus), "memory": self._options.memory}
        if job == self._learning_job and self._options.gpus:
            limits["nvidia.com/gpu"] = str(self._options.gpus)
        return {"requests": limits, "limits": limits}

    def _probes(self, job: str) -> dict[str, Any]:
        """Returns the health probes of a job's pod. Workers have none, since their supervisor replaces what hangs."""
        if job not in _PROBED_JOBS:
            return {}
        probe = {"grpc": {"port": HEALTH_PORT}, "timeoutSeconds": 10}
        start = int(self._config.timeouts.join / 2) + 60  # a new chief may wait that long for the old one's lock
        return {
            "startupProbe": {**probe, "periodSeconds": 2, "failureThreshold": start},
            "readinessProbe": {**probe, "periodSeconds": 10, "failureThreshold": 12},
            "livenessProbe": {**probe, "periodSeconds": 10, "failureThreshold": 12},
        }


def _from_secret(variable: str, secret: str, key: str) -> dict[str, Any]:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _encoded(values: dict[str, str]) -> dict[str, str]:
    return {key: base64.b64encode(text.encode()).decode() for key, text in values.items()}
