"""Starts `tfdist serve`: finds its key, opens the agent or the stored policy, and runs uvicorn."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfdist.cluster.wire.token import SERVE_KEY_VARIABLE, TOKEN_VARIABLE, find_serve_key, find_token
from tfdist.config.loading import load_config
from tfdist.config.reading import read_override
from tfdist.config.schema import Config
from tfdist.config.sections import SecuritySettings
from tfdist.config.sources import learns_from_agents
from tfdist.config.values import split_address
from tfdist.core.errors import ConfigError, import_extra
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.envs.factories import find_rule
from tfdist.live.agent.agent import OPTION_NAMES, Agent, StandbyAgent, open_for, open_with_trainer
from tfdist.live.agent.keeper import MeetingPlace
from tfdist.live.serve.service import ActingService, LearningService, Service
from tfdist.reporting.log import printable
from tfdist.store.finding import find_policy
from tfdist.store.settings import StoredSettings, is_run, load_run_config

if TYPE_CHECKING:
    from starlette.applications import Starlette

_PLAN_VARIABLE = "TFDIST_SERVE_PLAN"
_CLOSING_SECONDS = 10
_STARTING_SECONDS = 120


@dataclass(frozen=True)
class ServePlan:
    """The words of the command that say what to serve. Each of the server's processes opens its own from them."""

    source: str | None
    words: list[str]
    fallback: str | None

    def open(self, kind: type[Agent] = Agent, say: Callable[[str], None] = lambda text: None) -> Service:
        """Opens the stored policy, or else an agent of this `kind`."""
        options: dict[str, Any] = {}
        settings = []
        for word in self.words:
            if (layer := read_override(word)).key[0] in OPTION_NAMES:
                options |= layer.data
            else:
                settings.append(word)
        if name := self.fallback or options.get("fallback"):
            options["fallback"] = find_rule(name, "--fallback")
        if self.source and (self.source.endswith(".zip") or (is_run(self.source) and not _is_live(self.source))):
            return self._open_stored(self.source)
        config = load_run_config(self.source, settings)
        if not config.source.is_served:
            raise ConfigError(
                "serve: give a config with observation_space and action_space in place of an env, to learn; or the "
                "directory of a finished run, to act"
            )
        _refuse_token_as_key(config.security)
        agent = self._open_agent(config, settings, options, kind, say)
        return LearningService(agent, Spaces.live(config.observation_space, config.action_space, SetRules.of(config)))

    def _open_stored(self, run: str) -> Service:
        for unused in self.words + ["--fallback"] * bool(self.fallback):
            raise ConfigError(f"{unused}: a finished run only acts, so leave it out")
        if TOKEN_VARIABLE in os.environ:
            _refuse_token_as_key(SecuritySettings())
        return ActingService(find_policy(run, "served").of_policy(None, "its export, with --policy {},"))

    def _open_agent(
        self,
        config: Config,
        settings: list[str],
        options: dict[str, Any],
        kind: type[Agent],
        say: Callable[[str], None],
    ) -> Agent:
        """Opens an agent for the trainer that `cluster.chief` names, or else one that shares a local trainer."""
        address = config.cluster.chief[0] if config.cluster.chief else None
        if address and is_run(self.source) and not load_config(None, settings, env_is_optional=True).cluster.chief:
            place = MeetingPlace(Path(str(config.directory)))
            running = place.running_address()
            if running and running != address:
                settings = [*settings, f"cluster.chief={running}"]
            if running or place.has_local_trainer_at(address):
                address = None
            else:
                advice = "To start one here, add cluster.chief=null."
                say(f"Using the trainer at {address}, as the run has stored. {advice}")
        if address:
            return open_for(config, address, options, kind)
        return open_with_trainer(self.source, settings, {}, options, kind)


def _is_live(run: str) -> bool:
    """Checks whether a run directory holds a run that learns from live agents."""
    stored = StoredSettings.read(Path(run).expanduser())
    return stored is not None and learns_from_agents(stored.values)


def _refuse_token_as_key(security: SecuritySettings) -> None:
    if not security.open and find_serve_key().text == find_token(security.token_file).text:
        raise ConfigError(
            f"{SERVE_KEY_VARIABLE} is the cluster's token, which opens far more than this server. Set it to another, "
            "such as the output of `openssl rand -hex 32`."
        )


def serve(plan: ServePlan, address: str, processes: int) -> None:
    """Answers HTTP at `address` until a signal ends the process."""
    uvicorn = import_extra("uvicorn", "serve", "`tfdist serve`")
    import_extra("starlette", "serve", "`tfdist serve`")
    from tfdist.live.serve.app import make_app

    key = find_serve_key()
    kind = Agent if processes == 1 else StandbyAgent
    with _listen(address) as listener, contextlib.closing(plan.open(kind, _say)) as service:
        _say(f"Serving on http://{address}. The bearer key is in {key.place}.")
        os.environ[_PLAN_VARIABLE] = json.dumps(asdict(plan))
        uvicorn.run(
            make_app(service, key.text) if processes == 1 else f"{__name__}:app_of_a_process",
            factory=processes > 1,
            workers=processes,
            fd=listener.fileno(),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=_CLOSING_SECONDS,
            timeout_worker_healthcheck=_STARTING_SECONDS,
        )


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def app_of_a_process() -> Starlette:
    """Returns the application for one of several processes that uvicorn has started."""
    from tfdist.live.serve.app import make_app

    return make_app(ServePlan(**json.loads(os.environ[_PLAN_VARIABLE])).open(), find_serve_key().text)


def _listen(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"--address: cannot listen on {address}: {error.strerror}; name another") from None
    # Each connection inherits this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
