"""The class `Chief`, which gives a user's own training loop batches from workers, and publishes its weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np

from tfdist.cluster.processes.interrupts import debugger_quit_as_ctrl_c
from tfdist.config import tagged
from tfdist.config.limits import MAX_BATCH_STEPS, MAX_EPISODES
from tfdist.config.loading import Source
from tfdist.config.sections import EvaluationSettings
from tfdist.core.autograph import without_autograph
from tfdist.core.errors import ConfigError
from tfdist.core.events import Callback
from tfdist.core.experience import Experience, Nest
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.quiet import import_tensorflow
from tfdist.core.unclosed import close_at_exit, forget_at_exit
from tfdist.envs.info import find_mask
from tfdist.envs.pool import ResetOptions
from tfdist.policy.policy import Policy
from tfdist.policy.program import Function
from tfdist.reporting.statistics import ALWAYS_LOGGED
from tfdist.sampling.batches import Batch, BatchRequest
from tfdist.store.settings import load_run_config
from tfdist.store.tracked import refresh_layers
from tfdist.training.callbacks import as_numbers, sort_callbacks
from tfdist.training.own_loop import OwnLoopLearner
from tfdist.training.run import Run
from tfdist.training.setup import with_env_count

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from tfdist.policy.distributions import Distribution
    from tfdist.policy.network import Network, Outputs

LossFunction = Callable[[Experience], "tf.Tensor"]

_KEPT_LOSSES = 8
_SECONDS_FOR_A_LAST_BATCH = 10


class Chief:
    """Starts a cluster that samples for your own training loop. It takes the same settings as `train`.

        with tfdist.Chief(env="CartPole-v1", model=model, workers=4) as chief:
            for batch in chief.batches(steps=200_000):
                ...  # change chief.trainable_variables
                chief.publish()

    With a `directory`, it saves the model and each object in `track`, and restores them when it starts there again.
    `track` is a mapping of names to objects, or a `tf.train.Checkpoint`.
    """

    def __init__(
        self,
        config: Source = None,
        /,
        *,
        track: Mapping[str, Any] | tf.train.Checkpoint | None = None,
        callbacks: Sequence[Callback | keras.callbacks.Callback] = (),
        **settings: Any,
    ) -> None:
        loaded = with_env_count(load_run_config(config, keywords=settings, own_loop=True))
        ours, of_keras = sort_callbacks(callbacks)
        if of_keras and loaded.evaluation is None and loaded.env is not None:  # each evaluation ends an epoch
            loaded = loaded.model_copy(update={"evaluation": EvaluationSettings()})
        tracked = {} if track is None else track if isinstance(track, Mapping) else {"checkpoint": track}
        with contextlib.ExitStack() as stack, debugger_quit_as_ctrl_c():
            self._run = run = stack.enter_context(Run(loaded, [*ours, *of_keras], own_loop=True))
            self._learner = OwnLoopLearner(run.config, run.policy_mapping(), run.start, tracked, run.log.warning)
            run.begin(self._learner)
            stack.pop_all()
        self._mapping = self._learner.mapping
        self._restored_steps = self.steps
        self._has_forbidden_actions = False  # in a batch so far; live agents may or may not give masks
        self._traced = functools.lru_cache(_KEPT_LOSSES)(self._trace)
        self._has_unpublished_restore = False
        self._warned_of: set[str] = set()
        self._lock = threading.RLock()  # `tf.data` takes a generator's batches in a thread of its own
        close_at_exit(self._abandon)

    @property
    def model(self) -> keras.Model:
        """The Keras model to train: your own instance, if you gave one. Workers see its changes after `publish`."""
        return self._learner.model_of(self._network(None, "chief.models[{!r}]"))

    @property
    def models(self) -> Mapping[str, keras.Model]:
        """The Keras model of each policy that learns, by the policy's name."""
        return {name: self._learner.model_of(network) for name, network in self._learner.networks.items()}

    @functools.cached_property
    def module(self) -> tf.Module:
        """One `tf.Module` with every variable of the policies, also those that tfdist has added, for your checkpoints.

            checkpoint = tf.train.Checkpoint(policy=chief.module, optimizer=optimizer)

        Weights that a checkpoint restores into it reach the workers by themselves, with no call of `publish`.
        """
        from tfdist.policy.module import PolicyModule

        return PolicyModule(self._learner.networks, self._note_restore)

    def _note_restore(self) -> None:
        self._has_unpublished_restore = True

    def _publish_restored(self) -> None:
        """Publishes the weights that the user's checkpoint has restored, if the workers do not have them yet."""
        if self._has_unpublished_restore and not self._run.is_closed:
            self.publish()

    def _before_sampling(self) -> None:
        """Publishes any weights that the loop has loaded, and counts its request."""
        self._run.controls.refuse_if_closed()
        if self._learner.has_new_first_weights():
            self._note_restore()
        self._publish_restored()
        self._learner.note_request()

    @without_autograph
    def variables_of(self, policy: str) -> list[keras.Variable]:
        """Returns the trainable variables of the policy with this name."""
        return self._network(policy).trainable_variables

    def _network(self, policy: str | None, how: str = "policy={!r}") -> Network:
        if (name := self._mapping.select(policy, how)) not in self._learner.networks:
            raise ConfigError(f"the policy {name} is frozen, so it has no model; use chief.policies[{name!r}]")
        return self._learner.networks[name]

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """The variables to train: the model's, and any that tfdist has added, such as the spread of Box actions."""
        return [variable for network in self._learner.networks.values() for variable in network.trainable_variables]

    @property
    def steps(self) -> int:
        """The number of env steps that the loop has been given so far, counting those before a resume."""
        return self._run.steps

    @property
    def stopped(self) -> bool:
        """True once a callback or `stop_at_return` has asked to stop. `batches` then ends by itself."""
        return self._run.callbacks.stop_requested

    @property
    def address(self) -> str:
        """The `host:port` at which agents, more workers and `tfdist status` reach this chief."""
        return self._run.address

    @property
    def policy(self) -> Policy:
        """The policy, with the weights that were published last."""
        return self.policies[self._mapping.select(None, "chief.policies[{!r}]")]

    @property
    def policies(self) -> Mapping[str, Policy]:
        """Each policy by its name, with the weights that were published last."""
        self._publish_restored()
        return {name: Policy(*self._run.programs.one(name, self._run.snapshot)) for name in self._mapping.policies}

    @without_autograph
    def distribution(
        self, observations: Nest | Experience, masks: Nest = None, *, training: bool = False, policy: str | None = None
    ) -> Distribution:
        """Returns the model's distribution over actions, with `log_prob(actions)` and `entropy()`.

        Observations may have any leading dimensions. For a recurrent policy, pass the whole batch or episode instead.
        `masks` marks the legal actions. In a run with several policies, `policy` is the name of the one to use.
        """
        network = self._network(policy)
        if masks is None and network.spaces.masked:
            is_whole = isinstance(observations, Experience)
            masks = observations.action_masks if is_whole else find_mask(observations, None, None)
            if masks is None and (network.spaces.requires_masks or self._has_forbidden_actions):
                raise ConfigError(
                    "distribution: actions are masked, so without the masks its log-probabilities would be wrong. "
                    "Pass masks=batch.action_masks, or the whole batch in place of its observations."
                )
        return network.distribution(_outputs(network, observations, training), masks)

    @without_autograph
    def values(
        self, observations: Nest | Experience, *, training: bool = False, policy: str | None = None
    ) -> tf.Tensor:
        """Returns the model's differentiable `value` output, for observations or for a whole batch or episode."""
        if (values := _outputs(self._network(policy), observations, training).value) is None:
            raise ConfigError("the model has no value; have it return a dict that holds `value`")
        return values

    @without_autograph
    def batches(
        self, *, steps: int | None = None, batch_steps: int | None = None, unroll_steps: int | None = None
    ) -> Iterator[Any]:
        """Yields `[T, B, ...]` batches of experience until they total `steps`. Steps from before a resume count too.

        Without `steps`, it ends at the config's `steps`, if there is one. `batch_steps` is the number of steps in a
        batch, and `unroll_steps` is T; both default to the algorithm's settings. With several policies, it yields a
        dict of batches by policy name.
        """
        _refuse_in_a_graph("batches")
        request = self._unrolls(batch_steps, unroll_steps)
        if steps is None:
            total = self._run.config.steps
            return self._batches(request, None if total is None else total - self.steps)
        steps = max(_whole_number("steps", steps), 0)
        restored = min(self._restored_steps, steps)
        self._restored_steps -= restored
        return self._batches(request, steps - restored)

    def _unrolls(self, batch_steps: int | None, unroll_steps: int | None) -> BatchRequest:
        settings = self._run.config.algorithm
        length = _count("unroll_steps", unroll_steps, settings.unroll_steps, MAX_BATCH_STEPS)
        steps = _count("batch_steps", batch_steps, settings.batch_steps, MAX_BATCH_STEPS)
        return BatchRequest(unroll_steps=length, size=-(-steps // length))

    def _batches(self, request: BatchRequest, wanted: int | None) -> Iterator[Any]:
        """Yields batches until they total `wanted` steps, or with no limit if it is None, or until the run stops."""
        while (wanted is None or wanted > 0) and (batch := self._next_batch(request, wanted)):
            if wanted is not None:
                wanted -= batch.steps
            if len(self._mapping.policies) == 1:
                yield from batch.experience.values()
            elif batch.experience:
                yield batch.experience

    def _next_batch(self, request: BatchRequest, wanted: int | None) -> Batch | None:
        """Waits for a batch, and returns it, or None if the run has been asked to stop."""
        with self._lock, debugger_quit_as_ctrl_c():
            self._before_sampling()
            if not self._run.may_go_on():
                return None
            batch = self._run.next_batch(request, None if wanted is None else self.steps + wanted)
            for name, experience in batch.experience.items():
                spaces = self._mapping.policies[name].spaces
                self._has_forbidden_actions |= spaces.forbids_actions(experience.observations, experience.action_masks)
                self._learner.note(name, experience)
            return batch

    @without_autograph
    def episodes(
        self, count: int, /, *, reset_options: ResetOptions | Sequence[ResetOptions] = None
    ) -> list[Experience]:
        """Returns `count` whole episodes, each `[T, ...]`, played by the version that was published last.

        `reset_options` goes to `env.reset(options=...)`: one mapping for all, or a list with one for each.
        """
        self._mapping.require_one_agent("episodes()", "use batches()")
        episodes = list(self._in_lock_step(_episodes(count, reset_options)).whole_episodes)
        for episode in episodes:
            self._learner.note(ONLY_POLICY, episode)
        return episodes

    @without_autograph
    def gradients(
        self,
        loss_fn: LossFunction,
        /,
        *,
        episodes: int | None = None,
        batch_steps: int | None = None,
        unroll_steps: int | None = None,
        reset_options: ResetOptions | Sequence[ResetOptions] = None,
    ) -> tuple[list[np.ndarray], float]:
        """Runs `loss_fn` on the workers, and returns the mean gradient of each trainable variable and the mean loss.

            gradients, loss = chief.gradients(loss_fn, episodes=8)
            optimizer.apply(gradients, chief.trainable_variables)
            chief.publish()

        `loss_fn` is traced once. It gets each whole episode, or each worker's share of a batch, as tensors, and
        sees the version that was published last.
        """
        self._mapping.require_one_agent("gradients()", "use batches()")
        self._learner.refuse_gradients()
        if (episodes is None) == (batch_steps is None) or (unroll_steps if episodes else reset_options) is not None:
            raise ConfigError("gradients() takes episodes (and reset_options), or else batch_steps (and unroll_steps)")
        request = self._unrolls(batch_steps, unroll_steps) if episodes is None else _episodes(episodes, reset_options)
        request = dataclasses.replace(request, function=self._traced(loss_fn, request.unroll_steps))
        loss, *gradients = self._in_lock_step(request).outputs
        return gradients, float(loss)

    def _trace(self, loss_fn: LossFunction, unroll_steps: int | None) -> Function:
        from tfdist.policy.tracing import trace_loss

        return trace_loss(loss_fn, self._network(None), unroll_steps)

    def _in_lock_step(self, request: BatchRequest) -> Batch:
        source = self._run.config.source
        if not source.has_envs:
            raise ConfigError(
                f"this Chief has no env to play episodes in, but only {source.description}; use batches()"
            )
        _refuse_in_a_graph("gradients" if request.function else "episodes")
        with self._lock, debugger_quit_as_ctrl_c():
            self._before_sampling()
            self._run.may_go_on()
            batch = self._run.next_batch(dataclasses.replace(request, lock_step=True))
        if capped := int(sum(chunk.sums.total("capped_episodes") for chunk in batch.chunks)):
            self._run.log.warning(f"{capped} episodes did not end, and were cut off; give the env a time limit.")
        return batch

    @without_autograph
    def publish(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Sends the model's weights to the workers as the next version, and logs the numbers in `metrics`."""
        _refuse_in_a_graph("publish")
        values = self._without_taken_names(as_numbers("metrics", metrics or {}))
        with self._lock, self._run.interrupts.deferred():
            if self._has_unpublished_restore:
                self._has_unpublished_restore = False
                for network in self._learner.networks.values():
                    refresh_layers(network)
            self._run.publish(values)
            self._run.after_update()

    def _without_taken_names(self, metrics: dict[str, float]) -> dict[str, float]:
        """Returns the metrics whose names are not the run's own, and warns once of each of the others."""
        for name in sorted(ALWAYS_LOGGED.intersection(metrics) - self._warned_of):
            self._warned_of.add(name)
            self._run.log.warning(f"publish: the run itself logs {name}, so yours is left out; choose another name.")
        return {name: value for name, value in metrics.items() if name not in ALWAYS_LOGGED}

    @property
    def env_state(self) -> Mapping[str, Any]:
        """A read-only mapping of the env attributes that `set_env` has set, including those set before a resume."""
        return self._run.controls.env_state

    @without_autograph
    def set_env(self, /, **attributes: Any) -> None:
        """Sets attributes or properties of each training env to plain data, before its next unroll or episode.

            chief.set_env(level=3)

        The values are checkpointed, and reach workers that join or restart later. Evaluation envs are left alone.
        """
        _refuse_in_a_graph("set_env")
        self._run.controls.set_env(**attributes)

    @without_autograph
    def log(self, /, **numbers: SupportsFloat) -> None:
        """Writes each keyword argument as a metric, into the next row of metrics.jsonl and into TensorBoard."""
        _refuse_in_a_graph("log")
        self._run.controls.log(**numbers)

    def close(self) -> None:
        """Ends the run: runs any final evaluation, saves, and stops every process.

        Leaving the `with` block does this.
        """
        forget_at_exit(self._abandon)
        if not self._run.is_closed:
            with self._after_any_batch(), self._run:
                self._publish_restored()
                self._run.finish()

    @contextlib.contextmanager
    def _after_any_batch(self) -> Iterator[None]:
        """Returns a context that first waits, for a few seconds at most, until no other thread is fetching a batch."""
        with contextlib.ExitStack() as stack:
            if self._lock.acquire(timeout=_SECONDS_FOR_A_LAST_BATCH):
                stack.callback(self._lock.release)
            yield

    def __enter__(self) -> Chief:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)

    def _abandon(self, error: BaseException | None = None) -> None:
        """Saves and stops, with no final evaluation, because of `error` or else because the program exits."""
        forget_at_exit(self._abandon)
        with self._after_any_batch():
            self._run.close(error or getattr(sys, "last_value", None) or SystemExit())


def _refuse_in_a_graph(method: str) -> None:
    if import_tensorflow().inside_function():
        raise ConfigError(
            f"chief.{method} is Python, so inside a tf.function it would run only once, while that is traced. Call it "
            "outside, and pass the batch to the function."
        )


def _outputs(network: Network, observations: Nest | Experience, training: bool) -> Outputs:
    if isinstance(observations, Experience):
        return network.along(observations, training)
    if network.state_size:
        raise ConfigError("this policy is recurrent, so pass the whole batch or episode, not its observations")
    return network(observations, training=training)


def _episodes(count: int, reset_options: ResetOptions | Sequence[ResetOptions]) -> BatchRequest:
    count = _count("the number of episodes", count, limit=MAX_EPISODES)
    options = list(reset_options) if isinstance(reset_options, list | tuple) else [reset_options] * count
    if len(options) != count or not all(isinstance(option, Mapping | None) for option in options):
        raise ConfigError(f"reset_options: expected one mapping, or a list of {count}, but got {reset_options!r:.200}")
    try:
        return BatchRequest(unroll_steps=None, size=count, reset_options=[tagged.dumps(option) for option in options])
    except TypeError as error:
        raise ConfigError(f"reset_options: {error}") from None


def _count(name: str, value: Any, default: int = 0, limit: int = 2**62) -> int:
    if value is None and default:
        return default
    count = _whole_number(name, value)
    if count <= 0:
        raise ConfigError(f"{name}: expected a whole number above 0, but got {count}")
    if count > limit:
        raise ConfigError(f"{name}: {count:,} is over the limit of {limit:,}; lower it")
    return count


def _whole_number(name: str, value: Any) -> int:
    """Returns a whole number as an int. It may be given as a float, or in an array, a tensor or a variable."""
    number = np.asarray(value).tolist() if hasattr(value, "dtype") else value
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    if not (is_number and abs(number) < 2**62 and number == int(number)):
        raise ConfigError(f"{name}: expected a whole number, but got {value!r:.200}")
    return int(number)
