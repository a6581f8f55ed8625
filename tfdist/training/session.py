"""One start of a chief: all that it holds open, from before there is a network until the end."""

from __future__ import annotations

import socket
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing
from types import TracebackType

from tfdist.cluster.control.cluster import Cluster, GrpcCluster, Outcome
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.processes.resources import tune_tensorflow
from tfdist.cluster.spec import Placement
from tfdist.config.schema import Config
from tfdist.config.unused import unused_settings
from tfdist.core.events import Callback
from tfdist.core.quiet import import_tensorflow
from tfdist.envs.factories import STORED_DATA, EnvFactory
from tfdist.envs.multiagent.roster import AnySpaces
from tfdist.reporting.log import RunLog
from tfdist.store.directory import OWN_LOOP, RunDirectory, fresh_directory
from tfdist.training.callbacks import Callbacks, as_callbacks
from tfdist.training.casting import refuse_unsuited_settings
from tfdist.training.controls import RunControls
from tfdist.training.device import describe_device
from tfdist.training.setup import pack_envs, source_class
from tfdist.training.starting_point import StartingPoint
from tfdist.training.status import RunStatus


class Session:
    """Opens the directory, starts the cluster, and connects the source of experience. `close` undoes it all."""

    def __init__(
        self,
        config: Config,
        placement: Placement,
        callbacks: Sequence[Callback],
        *,
        own_loop: bool,
        replaces_chief: bool = False,
        cluster: Cluster | None = None,
    ) -> None:
        """With `replaces_chief`, it waits for another chief to leave the directory. A given `cluster` is left open."""
        self.own_loop, self.closed = own_loop, False
        self._outcome: tuple[Outcome, str] = ("finished", "")
        self._stack = ExitStack()
        self.log, self.interrupts = RunLog(verbose=bool(config.progress)), Interrupts()
        try:
            callbacks = as_callbacks(callbacks)
            envs = pack_envs(config, placement)
            env_name = STORED_DATA if config.source == "data" else EnvFactory.for_training(config).name
            algorithm = OWN_LOOP if own_loop else config.algorithm.name
            # In a cluster, a chief's replacement may start before that has gone.
            waits = replaces_chief or not placement.private
            self.directory = directory = self._open_directory(config, algorithm, env_name, waits)
            self.config = _resolved(config, placement, directory)
            self.derived_settings = [key for key in ("workers", "envs_per_worker") if getattr(config, key) is None]
            self.start = StartingPoint(self.config, directory, self.log, own_loop)
            self.statistics = self.start.statistics()
            logs = directory.logs if directory and not self.start.finished else None
            if logs:
                self.log.write_to(logs / "chief.log")
            for warning in unused_settings(config, own_loop):
                self.log.warning(warning)

            run_id, starts = (directory.run_id, directory.starts) if directory else (uuid.uuid4().hex, 0)
            session, job = uuid.uuid4().hex[:16], source_class(config).job
            env_state = self.start.env_state()
            self.plan = RunPlan(
                self.config, placement, starts, session, job, env_state, own_loop, self.start.keeps_normalizers
            )
            if cluster is None:
                cluster = GrpcCluster(self.plan, run_id, envs, self.log, logs)
                self._stack.callback(lambda: self.cluster.close(*self._outcome))
            self.cluster = cluster
            service = cluster.new_service(self.plan, self.log)
            self.coordinator = service.coordinator
            self.source = source_class(config)(self.plan, service, self.log)
            self._stack.callback(self.source.close)
            self.controls = RunControls(self.source, self.statistics, directory is not None, self.log)
            self._stack.callback(self.controls.close)
            self.callbacks = Callbacks(callbacks, self.controls, config, self.log)
            about = {"run_id": run_id, "address": cluster.address}
            self.status = RunStatus(
                self.plan, about, self.statistics, self.coordinator, self.source, directory, self.log
            )
            self._stack.callback(lambda: self.status.close(*self._outcome))
            cluster.serve(service, self.status.read)
            self._serve_metrics()
            self._introduce(algorithm, env_name)
        except BaseException as error:
            self.close(error)
            raise

    def _open_directory(self, config: Config, algorithm: str, env_name: str, waits: bool) -> RunDirectory | None:
        if self.own_loop and not config.directory:
            return None
        path, seconds = config.directory or fresh_directory(env_name), config.timeouts.join if waits else 0
        directory = RunDirectory(path, {"algorithm": algorithm, "env": env_name}, seconds, self.log.warning)
        return self._stack.enter_context(closing(directory))

    def _serve_metrics(self) -> None:
        if self.config.metrics_port:
            from tfdist.reporting.prometheus import Exporter

            everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
            exporter = Exporter(self.status.read, self.cluster.listen_host or everywhere, self.config.metrics_port)
            self._stack.callback(exporter.close)

    def _introduce(self, algorithm: str, env_name: str) -> None:
        where = f" Results go to {self.config.directory}." if self.config.directory else ""
        who = self.source.describe()
        self.log.info(f"Training {algorithm} on {env_name}{who}, chief at {self.cluster.address}.{where}")
        tune_tensorflow()
        with self.interrupts.deferred():  # an import may swallow the exception that a signal raises
            import_tensorflow()  # while the supervisor does the same
        self.log.info(describe_device())

    def spaces(self) -> AnySpaces:
        """Waits for those of the envs."""
        stored = self.start.resumed.program.spaces if self.start.resumed else None
        if stored and self.start.has_all_steps and self.source.has_envs:  # its workers may be gone for good
            spaces = stored
        else:
            spaces = self.source.spaces(self.interrupts.raise_held, stored)
        refuse_unsuited_settings(self.config, spaces)
        return spaces

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the run, unless it has finished."""
        if self.closed:
            return
        self.closed = True
        if isinstance(error, Exception):
            self._outcome = ("failed", str(error))
            self.log.debug(f"Failed: {error}")
        elif error:
            self._outcome = ("stopped", "")
            self.log.debug("Interrupted.")
        with closing(self.log), closing(self.interrupts), self.interrupts.deferred():
            self._stack.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)


def _resolved(config: Config, placement: Placement, directory: RunDirectory | None) -> Config:
    """With what was worked out for this machine filled in, as the run stores it."""
    update: dict[str, object] = {"max_policy_lag": config.policy_lag, "sweep": None}
    if not config.envs:
        update["envs_per_worker"] = placement.envs_per_worker
    if config.cluster.worker is None and placement.tasks("worker"):
        update["workers"] = len(placement.tasks("worker"))
    if directory:
        update["directory"] = directory.shown
    return config.model_copy(update=update)
