"""The settings of the built-in algorithms, apart from their code so that checking them needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from tfdist.config.names import import_object
from tfdist.config.optimizers import (
    OptimizerRecipe,
    has_own_learning_rate,
    is_optimizer,
    read_extra_loss,
    read_optimizer,
)
from tfdist.config.values import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Real,
    Scheduled,
    Section,
    Whole,
    normal_key,
    schedule,
    suggestion,
)

LIVE_DQN = {"epsilon": schedule(0.05), "n_steps": 3}
"""Real traffic must not start out at random. A fallback decides much of it, and long returns would learn its value."""


class AlgorithmSettings(Section):
    """What every algorithm has."""

    default_policy_lag: ClassVar[int] = 0
    actions: ClassVar[str] = "any"
    """The action spaces that it suits: any, Discrete, or Box."""
    needs_workers: ClassVar[bool] = False
    is_offline: ClassVar[bool] = False
    """Whether it learns from `data` alone."""

    name: str
    """Which algorithm."""
    batch_steps: Count = 2048
    """Steps sampled for each update, rounded up to a multiple of `unroll_steps`."""
    unroll_steps: Count = 128
    """Consecutive steps from one env."""
    learning_rate: Scheduled | None = schedule(3e-4)
    """The optimizer's step size. It is null if `optimizer` has its own."""
    discount: Fraction = 0.99
    """How much a reward one step later is worth."""
    max_gradient_norm: NonNegative = 0.5
    """Gradients are scaled down to this global norm. 0 turns that off."""
    normalize_observations: bool | None = False
    """Whether `Network` has a normaliser, which the algorithm must then update."""

    @property
    def unrolls(self) -> int:
        """B, the number of unrolls in a batch."""
        return -(-self.batch_steps // self.unroll_steps)


class BuiltInSettings(AlgorithmSettings):
    """What every built-in algorithm has."""

    normalize_observations: bool | None = None
    """Standardise Box observations, except large uint8 images. Unless set, only the default network's."""
    optimizer: Annotated[Any, BeforeValidator(read_optimizer)] = None
    """A Keras optimizer's name, `{name: ..., kwargs: {...}}`, a factory, or in Python an instance. Adam unless set."""
    extra_loss: Annotated[Any, BeforeValidator(read_extra_loss)] = None
    """A function of `(batch, outputs)`, or `module:callable`. The numbers that it returns are added to the loss."""

    @model_validator(mode="after")
    def _one_learning_rate(self) -> BuiltInSettings:
        if has_own_learning_rate(self.optimizer):
            if "learning_rate" in self.model_fields_set:
                raise ValueError(
                    "this optimizer keeps its own learning rate, so learning_rate cannot be set too. Unset it with "
                    "null, or give the optimizer as a name, such as adamw, with no learning_rate in its kwargs."
                )
            vars(self)["learning_rate"] = None  # the settings are frozen
        return self

    def __getstate__(self) -> dict[Any, Any]:
        state = super().__getstate__()
        if is_optimizer(self.optimizer):
            state["__dict__"] = {**state["__dict__"], "optimizer": OptimizerRecipe(self.optimizer)}
        return state


class ActorCriticSettings(BuiltInSettings):
    value_weight: NonNegative = 0.5
    """The weight of the value loss, which is half the mean squared error."""
    entropy_weight: Scheduled = schedule(0.0)
    """The weight of the entropy bonus."""
    normalize_rewards: bool = True
    """Divide rewards by the usual size of the discounted return."""
    clip_rewards: bool = False
    """Clip scaled rewards to 10, and standardise each gradient step's advantages. That hides rare, large rewards."""


class PPOSettings(ActorCriticSettings):
    name: str = "ppo"
    learning_rate: Scheduled | None = schedule(1e-3, 0.0)
    minibatch_steps: Count = 256
    """Steps in each gradient step."""
    epochs: Count = 10
    """Passes over each batch."""
    gae_lambda: Fraction = 0.95
    """GAE's trade between bias (0) and variance (1)."""
    clip: Scheduled = schedule(0.2)
    """How far the probability ratio may leave 1 before its gradient is cut."""
    value_clip: Positive | None = None
    """How far a value may move in one update before its gradient is cut."""
    normalize_advantages: bool = True
    """Divide the advantages by their running deviation."""
    target_kl: Positive | None = None
    """An update stops at the first minibatch whose `approx_kl` is over 1.5 times this."""
    central_critic: bool = False
    """With several agents, learn values from the env's `state()`, or else from all observations (MAPPO)."""


class ImpalaSettings(ActorCriticSettings):
    default_policy_lag: ClassVar[int] = 4

    name: str = "impala"
    batch_steps: Count = 512
    unroll_steps: Count = 32
    learning_rate: Scheduled | None = schedule(2e-3, 0.0)
    entropy_weight: Scheduled = schedule(0.01)
    normalize_advantages: bool = True
    """Divide the advantages by their running deviation."""
    trace_lambda: Fraction = 0.95
    """V-trace's trade between bias (0) and variance (1)."""
    max_rho: Positive = 1.0
    """The largest importance weight of a step's own error."""
    max_c: Positive = 1.0
    """The largest importance weight by which later errors reach back."""
    clip: Positive | None = None
    """Use PPO's clipped surrogate, with this clip, for the policy's loss (APPO)."""
    central_critic: bool = False
    """With several agents, learn values from the env's `state()`, or else from all observations (MAPPO)."""


class A2CSettings(ActorCriticSettings):
    needs_workers: ClassVar[bool] = True

    name: str = "a2c"
    batch_steps: Count = 512
    unroll_steps: Count = 32
    learning_rate: Scheduled | None = schedule(2e-3, 0.0)
    gae_lambda: Fraction = 1.0
    """GAE's trade between bias (0) and variance (1)."""


class A3CSettings(A2CSettings):
    default_policy_lag: ClassVar[int] = 16

    name: str = "a3c"
    learning_rate: Scheduled | None = schedule(1e-3, 0.0)


class ReplaySettings(BuiltInSettings):
    default_policy_lag: ClassVar[int] = 1

    batch_steps: Count = 256
    unroll_steps: Count = 16
    replay_steps: Count = 100_000
    """How many observations the replay holds. Unless set, `dqn`, `sac` and `crossq` add room for all of `data`."""
    learning_starts: Whole = 1000
    """Steps that are stored before the first gradient step."""
    minibatch_steps: Count = 128
    """Transitions in each gradient step."""
    samples_per_insert: Positive = 32.0
    """Transitions learned from for each one stored. Equal to `minibatch_steps`, it is one gradient step a step."""
    n_steps: Annotated[Count, Field(le=100)] = 1
    """Rewards summed before the target bootstraps."""
    priority_exponent: Fraction = 0.0
    """Above 0, transitions are drawn in proportion to their error to this power. 0.6 is usual."""
    priority_correction: Scheduled = schedule(0.4, 1.0)
    """The exponent of the importance weights that undo that bias."""

    @model_validator(mode="after")
    def _holds_a_batch(self) -> ReplaySettings:
        if self.replay_steps <= 2 * self.unroll_steps:
            raise ValueError("replay_steps must be more than twice unroll_steps")
        return self


class OnlineReplaySettings(ReplaySettings):
    normalize_rewards: bool = True
    """Learn from rewards divided by their root mean square. Q-values stay in the env's units."""
    hindsight: bool = False
    """Also learn from each episode as if its goal had been one that it reached. For goal-conditioned envs."""

    @model_validator(mode="after")
    def _one_step_with_hindsight(self) -> OnlineReplaySettings:
        """The steps that follow were taken for another goal, so their rewards would understate the new one's value."""
        if self.hindsight and "n_steps" not in self.model_fields_set:
            vars(self)["n_steps"] = 1  # the settings are frozen
        return self


class DQNSettings(OnlineReplaySettings):
    actions: ClassVar[str] = "Discrete"

    name: str = "dqn"
    learning_rate: Scheduled | None = schedule(1e-3, 0.0)
    max_gradient_norm: NonNegative = 10.0
    n_steps: Annotated[Count, Field(le=100)] = 8
    """Rewards summed before the target bootstraps. Unless set, 3 for live agents, and 1 with `hindsight`."""
    target_every_steps: Count = 256
    """The target network is renewed before the first batch that passes each multiple of this many steps."""
    double: bool = True
    """Choose the next action with the online network."""
    dueling: bool = True
    """Give the default network separate heads for the value and the advantages."""
    epsilon: Scheduled = schedule(1.0, 0.05, 0.15)
    """The chance of a random action. For live agents, 0.05 unless set."""
    epsilon_spread: NonNegative = 0.0
    """Above 0, env i of N explores with epsilon ** (1 + spread * i / (N - 1)). Ape-X has 7, with epsilon 0.4."""

    @model_validator(mode="after")
    def _epsilon_is_a_chance(self) -> DQNSettings:
        if max(self.epsilon.start, self.epsilon.end) > 1:
            raise ValueError("epsilon is a chance, so it must be from 0 to 1")
        return self


class SoftActorSettings(OnlineReplaySettings):
    actions: ClassVar[str] = "Box"

    batch_steps: Count = 64
    learning_rate: Scheduled | None = schedule(1e-3)
    max_gradient_norm: NonNegative = 0.0
    replay_steps: Count = 1_000_000
    learning_starts: Whole = 1000
    """Steps stored before the first gradient step. Unless set, a run of 100,000 or more takes 5%, up to 10,000."""
    minibatch_steps: Count = 256
    samples_per_insert: Positive = 256.0
    initial_temperature: Positive = 1.0
    """The first weight of the entropy."""
    target_entropy: Real | None = None
    """What the temperature steers the entropy to, for actions scaled to (-1, 1). Minus their number unless set."""
    noise_correlation: Annotated[Fraction, Field(lt=1)] = 0.0
    """How alike the exploration noise of consecutive steps is. At 0.9 it keeps its direction for about 10 steps."""


class SACSettings(SoftActorSettings):
    name: str = "sac"
    tau: Annotated[Fraction, Field(gt=0)] = 0.005
    """How far the target critics move towards the critics at each gradient step."""


class CrossQSettings(SoftActorSettings):
    name: str = "crossq"
    learning_rate: Scheduled | None = schedule(1.5e-3, 0.0)
    learning_starts: Whole = 200
    """Steps stored before the first gradient step. Unless set, a run of 100,000 or more takes 5%, up to 10,000."""
    minibatch_steps: Count = 128
    samples_per_insert: Positive = 512.0
    initial_temperature: Positive = 0.1
    policy_delay: Count = 3
    """Gradient steps of the critics for each one of the policy."""


class OfflineSettings(ReplaySettings):
    is_offline: ClassVar[bool] = True

    batch_steps: Count = 2048
    learning_rate: Scheduled | None = schedule(1e-3, 0.0)
    max_gradient_norm: NonNegative = 0.0
    minibatch_steps: Count = 256


class BCSettings(OfflineSettings):
    name: str = "bc"
    samples_per_insert: Positive = 8.0


class IQLSettings(OfflineSettings):
    name: str = "iql"
    samples_per_insert: Positive = 16.0
    expectile: Annotated[Fraction, Field(ge=0.5, lt=1)] = 0.7
    """At 0.5 the values are those of the data's own actions. Nearer 1, they are those of its best."""
    greed: NonNegative = 3.0
    """An action is imitated e to this power times more for each standard deviation of advantage. 0 gives `bc`."""
    tau: Annotated[Fraction, Field(gt=0)] = 0.02
    """How far the target critics move towards the critics at each gradient step."""


BUILT_IN: dict[str, tuple[type[AlgorithmSettings], str]] = {
    "ppo": (PPOSettings, "tfdist.algorithms.ppo:PPO"),
    "impala": (ImpalaSettings, "tfdist.algorithms.impala:Impala"),
    "a2c": (A2CSettings, "tfdist.algorithms.a2c:A2C"),
    "a3c": (A3CSettings, "tfdist.algorithms.a2c:A3C"),
    "dqn": (DQNSettings, "tfdist.algorithms.dqn:DQN"),
    "sac": (SACSettings, "tfdist.algorithms.sac:SAC"),
    "crossq": (CrossQSettings, "tfdist.algorithms.crossq:CrossQ"),
    "bc": (BCSettings, "tfdist.algorithms.bc:BC"),
    "iql": (IQLSettings, "tfdist.algorithms.iql:IQL"),
}


def with_first_exploration(settings: AlgorithmSettings, steps: int) -> AlgorithmSettings:
    """Returns the settings with the default `learning_starts` for a run of `steps` steps in a simulator.

    SAC and CrossQ soon stop trying an action that seems worse, so only the untrained policy can find its rare prize.
    A short run cannot spare the steps for that.
    """
    is_unset = isinstance(settings, SoftActorSettings) and "learning_starts" not in settings.model_fields_set
    if is_unset and steps >= 100_000:
        return settings.model_copy(update={"learning_starts": min(steps // 20, 10_000)})
    return settings


def algorithm_reference(name: str) -> str:
    """Where an algorithm's class is, as `module:Class`."""
    return BUILT_IN[name][1] if name in BUILT_IN else name


def read_algorithm(value: Any) -> AlgorithmSettings:
    """Validates a name, or a mapping with a name, against that algorithm's own settings."""
    if isinstance(value, AlgorithmSettings):
        return value
    given = {normal_key(k): v for k, v in value.items()} if isinstance(value, Mapping) else {"name": value}
    name = given.get("name") or "ppo"
    if not isinstance(name, str):
        raise ValueError(f"expected a name such as ppo, or a mapping with one, but got {name!r}")
    name = name.strip() if ":" in name else name.strip().lower()
    return settings_class(name).model_validate({**given, "name": name})


def settings_class(name: str) -> type[AlgorithmSettings]:
    if name in BUILT_IN:
        return BUILT_IN[name][0]
    if ":" not in name:
        raise ValueError(f"unknown algorithm {name!r}; {suggestion(name, [*BUILT_IN, 'module:Class'])}")
    try:
        settings = getattr(import_object(name), "Settings", None)
    except ImportError as error:
        raise ValueError(f"cannot import {name}: {error}") from None
    if not (isinstance(settings, type) and issubclass(settings, AlgorithmSettings)):
        raise ValueError(f"{name} is not an algorithm; derive it from tfdist.algorithms.Algorithm")
    return settings
