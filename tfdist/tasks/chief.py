"""The chief as users hold it: an iterator of batches from the workers, and a way to publish new weights."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.cluster.spec import Placement, place
from tfdist.config import tagged
from tfdist.config.limits import MAX_BATCH_STEPS, MAX_EPISODES
from tfdist.config.loading import Source
from tfdist.config.schema import Config, ModelSettings
from tfdist.envs.masks import find_mask
from tfdist.errors import ConfigError
from tfdist.experience import Delivery, Experience, join_columns, weighted_mean
from tfdist.policy.policy import Policy
from tfdist.run.directory import OWN_LOOP
from tfdist.run.events import Callback
from tfdist.run.settings import load_run_config
from tfdist.tasks.quotas import Order, Round, Stream
from tfdist.tasks.session import Session

if TYPE_CHECKING:
    from tfdist.policy.distributions import Distribution
    from tfdist.policy.network import Blueprint, Network, Outputs


_KEPT_LOSSES = 8


class Chief:
    """Starts a cluster that samples for your own training loop. It takes the same settings as `train`.

        with tfdist.Chief(env="CartPole-v1", model=model, workers=4) as chief:
            for batch in chief.batches(steps=200_000):
                ...  # change chief.trainable_variables
                chief.publish()

    With a `directory`, it saves the model and each object in `track`, and restores them when it starts there again.
    """

    _needs_directory, _replaces_chief, _on_policy = False, False, True

    def __init__(
        self,
        config: Source = None,
        /,
        *,
        track: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        loaded = load_run_config(config, keywords=settings, own_loop=True)
        self._track = dict(track or {})
        self._open(loaded, place(loaded), callbacks, OWN_LOOP)

    def _open(self, config: Config, placement: Placement, callbacks: Sequence[Callback], algorithm: str) -> None:
        callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(f"callbacks: expected instances of tfdist.Callback, but got {callback!r:.100}")
        self._session = session = Session(config, placement, callbacks)
        self._stream: Stream | None = None
        self._orders: dict[Any, Order] = {}
        try:
            session.start(algorithm, needs_directory=self._needs_directory, replaces_chief=self._replaces_chief)
            if session.record.origin.finished:
                session.record.restore_result()
                return
            from tfdist.policy.network import Blueprint

            blueprint = Blueprint.of(config, session.spaces())
            blueprint = dataclasses.replace(blueprint, revision=session.record.origin.network_revision)
            self._network, tracked = self._build(blueprint)
            session.begin(self._network, tracked, self._on_policy, self._warm_start)
        except BaseException as error:
            session.abort(error)
            raise
        self._credit = self.steps

    def _build(self, blueprint: Blueprint) -> tuple[Network, Mapping[str, Any]]:
        from tfdist.policy.network import Network

        return Network(blueprint, value=isinstance(blueprint.model, ModelSettings)), self._track

    def _warm_start(self, state: Mapping[str, np.ndarray]) -> None:
        """A loop of the user's takes only the weights of another run."""

    @property
    def model(self) -> Any:
        """The working copy: your own instance, if you gave one. Workers see its changes after `publish`."""
        return self._network.model

    @property
    def trainable_variables(self) -> list[Any]:
        """The model's, and those of the parts that tfdist added, such as the spread of Box actions."""
        return self._network.trainable_variables

    @property
    def steps(self) -> int:
        """Env steps handed over so far, counting those before a resume."""
        return self._session.record.journal.counters.steps

    @property
    def stopped(self) -> bool:
        """Whether a callback or `stop_at_return` has asked to stop. `batches` then ends by itself."""
        return self._session.record.stopped

    @property
    def address(self) -> str:
        """Where agents, more workers and `tfdist status` reach it."""
        return self._session.address

    @property
    def policy(self) -> Policy:
        """The version that was published last."""
        return Policy(self._session.record.program, self._session.record.snapshot)

    def distribution(self, observations: Any, masks: Any = None, *, training: bool = False) -> Distribution:
        """The working copy's distribution, with `log_prob(actions)` and `entropy()`, for any leading dimensions.

        For a recurrent policy, pass the whole batch or episode in place of its observations.
        """
        if masks is None and self._network.spaces.masked:
            is_whole = isinstance(observations, Experience)
            masks = observations.action_masks if is_whole else find_mask(observations, None, None)
            if masks is None and self._session.config.env is not None:
                warnings.warn(
                    "the env masks actions, so pass masks=batch.action_masks to match log_probs", stacklevel=2
                )
        return self._network.distribution(self._outputs(observations, training), masks)

    def values(self, observations: Any, *, training: bool = False) -> Any:
        """The model's `value` output, differentiable, for whatever `distribution` takes."""
        if (values := self._outputs(observations, training).value) is None:
            raise ConfigError("the model has no value; have it return a dict that holds `value`")
        return values

    def _outputs(self, observations: Any, training: bool) -> Outputs:
        if isinstance(observations, Experience):
            return self._network.along(observations, training)
        if self._network.state_size:
            raise ConfigError("this policy is recurrent, so pass the whole batch or episode, not its observations")
        return self._network(observations, training=training)

    def batches(
        self, *, steps: int | None = None, batch_steps: int | None = None, unroll_steps: int | None = None
    ) -> Iterator[Experience]:
        """Yields `[T, B, ...]` batches until `steps` more steps have come, less those that a resume restored.

        Without `steps`, it ends at the config's `steps`, if there is one. The sizes default to the algorithm's.
        """
        config, (length, size) = self._session.config, self._batch_shape(batch_steps, unroll_steps)
        wanted = config.steps and config.steps - self.steps
        if steps is not None:
            credit = min(self._credit, _count("steps", steps))
            wanted, self._credit = int(steps) - credit, self._credit - credit
        return map(joined, self._deliveries(Order(length), size, wanted))

    def _batch_shape(self, batch_steps: int | None, unroll_steps: int | None) -> tuple[int, int]:
        settings = self._session.config.algorithm
        length = _count("unroll_steps", unroll_steps, settings.unroll_steps, MAX_BATCH_STEPS)
        return length, -(-_count("batch_steps", batch_steps, settings.batch_steps, MAX_BATCH_STEPS) // length)

    def _deliveries(self, order: Order, size: int, wanted: int | None, **stream: bool) -> Iterator[list[Delivery]]:
        session = self._session
        unroll_bytes = session.unroll_bytes(order, size)
        while (wanted is None or wanted > 0) and session.may_sample():
            if lag := session.config.policy_lag:
                if not self._stream or (self._stream.order, self._stream.size) != (order, size):
                    self._stream = Stream(order, size, lag, unroll_bytes, **stream)
                deliveries = session.collect_stream(self._stream)
            else:
                deliveries = [delivery for _, delivery in session.collect_round(Round(order, size))]
            if wanted is not None:
                wanted -= sum(delivery.steps for delivery in deliveries)
            yield deliveries

    def episodes(self, count: int, /, *, reset_options: Any = None) -> list[Experience]:
        """`count` whole episodes, `[T, ...]`, of the version that was published last.

        `reset_options` goes to `env.reset(options=...)`: one mapping for all, or a list with one for each.
        """
        episodes: dict[int, Experience] = {}
        for work, delivery in self._play(Order(None), count, reset_options):
            episodes.update(zip(work.tickets, delivery.experience, strict=True))
        return [episodes[ticket] for ticket in sorted(episodes)]

    def gradients(
        self,
        loss_fn: Callable[[Experience], Any],
        /,
        *,
        episodes: int | None = None,
        batch_steps: int | None = None,
        unroll_steps: int | None = None,
        reset_options: Any = None,
    ) -> tuple[list[np.ndarray], float]:
        """The mean gradient of `loss_fn` for each of `trainable_variables`, and the mean loss, computed by the workers.

            gradients, loss = chief.gradients(loss_fn, episodes=8)
            optimizer.apply(gradients, chief.trainable_variables)
            chief.publish()

        `loss_fn` is traced once. It gets each whole episode, or each worker's share of a batch, as tensors, and
        sees the version that was published last.
        """
        if (episodes is None) == (batch_steps is None) or (unroll_steps if episodes else reset_options) is not None:
            raise ConfigError("gradients() takes episodes (and reset_options), or else batch_steps (and unroll_steps)")
        length, size = self._batch_shape(batch_steps, unroll_steps)
        order = self._order_for(loss_fn, None if episodes is not None else length)
        if episodes is not None:
            done = self._play(order, episodes, reset_options)
        else:
            self._session.may_sample()
            done = self._session.collect_round(Round(order, size))
        loss, *gradients = averaged([delivery for _, delivery in done])
        return gradients, float(loss)

    def _order_for(self, loss_fn: Callable[[Experience], Any], unroll_steps: int | None) -> Order:
        from tfdist.policy.functions import trace_loss

        if (order := self._orders.pop((loss_fn, unroll_steps), None)) is None:
            order = Order(unroll_steps, trace_loss(loss_fn, self._network, unroll_steps))
        self._orders = {**dict(list(self._orders.items())[-_KEPT_LOSSES:]), (loss_fn, unroll_steps): order}
        return order

    def _play(self, order: Order, count: int, reset_options: Any) -> list[tuple[Any, Delivery]]:
        count = _count("the number of episodes", count, limit=MAX_EPISODES)
        options = list(reset_options) if isinstance(reset_options, list | tuple) else [reset_options] * count
        if len(options) != count or not all(isinstance(option, Mapping | None) for option in options):
            raise ConfigError(
                f"reset_options: expected one mapping, or a list of {count}, but got {reset_options!r:.200}"
            )
        try:
            texts = [tagged.dumps(option) for option in options]
        except TypeError as error:
            raise ConfigError(f"reset_options: {error}") from None
        self._session.may_sample()
        done = self._session.collect_round(Round(order, count, texts))
        if capped := sum(delivery.capped_episodes for _, delivery in done):
            self._session.console.warn(f"{capped} episodes did not end, and were cut off; give the env a time limit.")
        return done

    def publish(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Makes the working copy the next version. `metrics` are numbers to log with it, such as the loss."""
        try:
            values = {str(name): float(value) for name, value in (metrics or {}).items()}
        except (TypeError, ValueError, AttributeError):
            raise ConfigError(
                f"metrics: expected a mapping of names to single numbers, but got {metrics!r:.200}"
            ) from None
        self._session.publish(values)

    def close(self) -> None:
        """Evaluates if asked to, saves, and stops every process. Leaving the `with` block does this."""
        if not self._session.closed:
            self._session.finish()

    def __enter__(self) -> Chief:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._session.abort(error)


def joined(deliveries: Sequence[Delivery]) -> Experience:
    return join_columns([batch for delivery in deliveries for batch in delivery.experience])


def averaged(deliveries: Sequence[Delivery]) -> list[np.ndarray]:
    return weighted_mean([delivery.outputs for delivery in deliveries], [delivery.columns for delivery in deliveries])


def _count(name: str, value: Any, default: int = 0, limit: int = 2**62) -> int:
    if value is None and default:
        return default
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.integer)
        or not 0 < value < 2**62
        or value != int(value)
    ):
        raise ConfigError(f"{name}: expected a whole number above 0, but got {value!r}")
    if value > limit:
        raise ConfigError(f"{name}: {value:,.0f} is over the limit of {limit:,}; lower it")
    return int(value)
