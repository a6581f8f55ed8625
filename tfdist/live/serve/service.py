"""What each request of `tfdist serve` does, given its parsed JSON. Nothing here knows of HTTP."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn, Protocol

from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.experience import Nest
from tfdist.core.sets import without_padding
from tfdist.core.spaces import Spaces
from tfdist.live.agent.agent import Agent
from tfdist.live.serve.bodies import finite_or_none, read_numbers, read_value
from tfdist.live.serve.openapi import LONGEST_STREAM
from tfdist.policy.policy import Policy
from tfdist.store.checkpoints import StoredPolicy

Body = dict[str, Any]


class OnlyActs(TfdistError):
    """A reward or an episode's end was sent to a server that does not learn."""


class Service(Protocol):
    """Answers the requests of one server process. A value that does not fit raises `ConfigError`."""

    spaces: Spaces
    may_block: bool
    """True if `act` may wait for long, and so must not run in the server's event loop."""

    def act(self, body: Body) -> Body: ...

    def reward(self, body: Body) -> Body: ...

    def end_episode(self, body: Body) -> Body: ...

    def stats(self) -> Body: ...

    def close(self) -> None: ...


class _Reading:
    """Reads the observations and masks in the requests for one pair of spaces."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._space = without_padding(spaces.observation.space)

    def _observation(self, body: Body) -> Nest:
        return read_value(self._space, body["observation"], "observation")

    def _mask(self, body: Body) -> Nest:
        if body.get("mask") is None:
            return None
        mask = read_numbers(body["mask"], "mask")
        if mask.ndim != 1 or not set(body["mask"]) <= {0, 1}:
            raise ConfigError(f"mask: expected a list of true and false, but got {body['mask']!r:.100}")
        return mask.astype(bool)


class LearningService(_Reading):
    """Decides through a live `Agent`, and passes it the rewards."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.may_block = agent.wait
        self.stats = agent.stats
        self.close = agent.close
        self._agent = agent

    def act(self, body: Body) -> Body:
        decision = self._agent.act(self._observation(body), stream=_stream(body), mask=self._mask(body))
        return {
            "id": decision.id,
            "action": decision.action,
            "probability": finite_or_none(decision.probability),
            "policy_version": decision.policy_version,
        }

    def reward(self, body: Body) -> Body:
        number = body["id"]
        is_whole = isinstance(number, float) and number.is_integer()  # as a client with only doubles may write it
        return {"accepted": self._agent.reward(int(number) if is_whole else number, body["reward"])}

    def end_episode(self, body: Body) -> Body:
        if not isinstance(truncated := body.get("truncated"), bool | None):
            raise ConfigError(f"truncated: expected true or false, but got {truncated!r:.100}")
        if (stream := _stream(body)) is None:
            raise ConfigError("stream: name the stream whose episode has ended")
        observation = None if body.get("observation") is None else self._observation(body)
        self._agent.end_episode(stream, observation, truncated=bool(truncated), mask=self._mask(body))
        return {}


class ActingService(_Reading):
    """Decides by a stored policy, in its run's mode."""

    may_block = False

    def __init__(self, stored: StoredPolicy) -> None:
        if stored.program.state_size:
            raise ConfigError("serve: a recurrent policy needs its state kept, so export it, or use policy.actor()")
        super().__init__(stored.program.spaces)
        self._policy = Policy(stored.program, stored.snapshot)
        self._decisions = 0

    def act(self, body: Body) -> Body:
        _stream(body)
        action = self._policy.act(self._observation(body), mask=self._mask(body))
        self._decisions += 1
        return {"id": None, "action": action, "probability": None, "policy_version": self._policy.version}

    def reward(self, body: Body) -> NoReturn:
        raise OnlyActs("this server only acts, since it was given a finished run. To learn, give it a run's spaces.")

    end_episode = reward

    def stats(self) -> Body:
        return {"policy_version": self._policy.version, "decisions": self._decisions}

    def close(self) -> None:
        """Does nothing, since a stored policy holds no thread or file."""


def _stream(body: Body) -> Hashable:
    stream = body.get("stream")
    if stream is None or (type(stream) in (str, int) and len(str(stream)) <= LONGEST_STREAM):
        return stream
    raise ConfigError(
        f"stream: expected a whole number, or a name of up to {LONGEST_STREAM} characters, but got {stream!r:.100}"
    )
