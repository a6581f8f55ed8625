"""The settings of the built-in algorithms. They lie apart from the algorithms, so checking them needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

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
    import_object,
    normal_key,
    schedule,
    suggestion,
)


class AlgorithmSettings(Section):
    """The settings that every algorithm has. Derive from this class to give your own algorithm more.

    For example:

        class Settings(AlgorithmSettings):
            entropy_weight: float = 0.0  # set as algorithm.entropy_weight
    """

    default_policy_lag: ClassVar[int] = 0
    actions: ClassVar[str] = "any"
    """The kind of action space that the algorithm suits: any, Box, Discrete, or discrete (any with no Box)."""
    needs_workers: ClassVar[bool] = False
    is_offline: ClassVar[bool] = False
    """True if the algorithm learns only from the logged experience that the `data` setting names."""

    name: str
    """The algorithm's name, or `module:Class` for your own."""
    batch_steps: Count = 2048
    """The number of steps sampled for each update, rounded up to a multiple of `unroll_steps`."""
    unroll_steps: Count = 128
    """The number of consecutive steps from one env in each column of a batch."""
    learning_rate: Scheduled | None = schedule(3e-4)
    """The optimizer's step size. It is null if the `optimizer` setting brings a learning rate of its own."""
    discount: Fraction = 0.99
    """The discount factor (gamma) for each step, or for each unit of time if the `elapsed` setting is given."""
    max_gradient_norm: NonNegative = 0.5
    """The largest global norm of the gradients. Larger gradients are scaled down to it. 0 means no limit."""
    normalize_observations: bool | None = False
    """If true, `Network` standardises observations, and the algorithm must update its normaliser."""

    @property
    def unrolls(self) -> int:
        """The number of unrolls (runs of consecutive steps from one env) in a batch, which is B in `[T, B, ...]`."""
        return -(-self.batch_steps // self.unroll_steps)


class BuiltInSettings(AlgorithmSettings):
    """The settings that every built-in algorithm has."""

    normalize_observations: bool | None = None
    """Standardise Box observations, except large uint8 images. The default is true only for the default network."""
    optimizer: Annotated[Any, BeforeValidator(read_optimizer)] = None
    """The Keras optimizer, by default Adam: a name, `{name: ..., kwargs: {...}}`, a factory, or a Python instance."""
    extra_loss: Annotated[Any, BeforeValidator(read_extra_loss)] = None
    """A function of `(batch, network outputs)`, or its `module:callable`, whose results are added to the loss."""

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
    """The weight of the bonus for the policy's entropy, which keeps it exploring."""
    normalize_rewards: bool = True
    """Divide rewards by the usual size of the discounted return."""
    clip_rewards: bool = False
    """Clip scaled rewards to [-10, 10], and standardise advantages per gradient step. Both mute rare, large rewards."""


class PPOSettings(ActorCriticSettings):
    name: str = "ppo"
    learning_rate: Scheduled | None = schedule(1e-3, 0.0)
    minibatch_steps: Count = 256
    """The number of env steps that each gradient step learns from."""
    epochs: Count = 10
    """The number of passes over each batch."""
    gae_lambda: Fraction = 0.95
    """The lambda of the advantage estimate (GAE), which trades bias (0) against variance (1)."""
    clip: Scheduled = schedule(0.2)
    """The distance from 1 beyond which an action's probability ratio gives no gradient."""
    value_clip: Positive | None = None
    """The most that a value estimate may move in one update. Beyond that, it gives no gradient."""
    normalize_advantages: bool = True
    """Divide the advantages by their running standard deviation."""
    target_kl: Positive | None = None
    """An update stops early once the policy's estimated KL divergence (`approx_kl`) is over 1.5 times this value."""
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
    """Divide the advantages by their running standard deviation."""
    trace_lambda: Fraction = 0.95
    """The lambda of V-trace, which trades bias (0) against variance (1)."""
    max_rho: Positive = 1.0
    """The upper limit (rho-bar) on the V-trace importance weight of each step's own TD error."""
    max_c: Positive = 1.0
    """The upper limit (c-bar) on the V-trace importance weights that carry later TD errors back to earlier steps."""
    clip: Positive | None = None
    """If set, the policy's loss is PPO's clipped surrogate with this clip range, which makes the algorithm APPO."""
    central_critic: bool = False
    """With several agents, learn values from the env's `state()`, or else from all observations (MAPPO)."""


class A2CSettings(ActorCriticSettings):
    needs_workers: ClassVar[bool] = True

    name: str = "a2c"
    batch_steps: Count = 512
    unroll_steps: Count = 32
    learning_rate: Scheduled | None = schedule(2e-3, 0.0)
    gae_lambda: Fraction = 1.0
    """The lambda of the advantage estimate (GAE), which trades bias (0) against variance (1)."""


class A3CSettings(A2CSettings):
    default_policy_lag: ClassVar[int] = 16

    name: str = "a3c"
    learning_rate: Scheduled | None = schedule(1e-3, 0.0)


class ReplaySettings(BuiltInSettings):
    default_policy_lag: ClassVar[int] = 1

    batch_steps: Count = 256
    unroll_steps: Count = 16
    replay_steps: Count = 100_000
    """The replay buffer's size, in observations. By default `dqn`, `sac` and `crossq` add room for any logged data."""
    learning_starts: Whole = 1000
    """The number of steps that are stored before the first gradient step."""
    minibatch_steps: Count = 128
    """The number of transitions that each gradient step learns from."""
    samples_per_insert: Positive = 32.0
    """The transitions sampled for each one stored. Divided by `minibatch_steps`, it is gradient steps per env step."""
    n_steps: Annotated[Count, Field(le=100)] = 1
    """The number of rewards that a target sums before it bootstraps."""
    priority_exponent: Fraction = 0.0
    """For prioritised replay: transitions are drawn in proportion to their TD error to this power. 0.6 is usual."""
    priority_correction: Scheduled = schedule(0.4, 1.0)
    """The exponent of the importance weights that undo the bias of drawing by priority."""

    @model_validator(mode="after")
    def _holds_a_batch(self) -> ReplaySettings:
        if self.replay_steps <= 2 * self.unroll_steps:
            raise ValueError("replay_steps must be more than twice unroll_steps")
        return self


class OnlineReplaySettings(ReplaySettings):
    normalize_rewards: bool = True
    """Learn from rewards divided by their root mean square. Q-values stay in the env's units."""
    hindsight: bool = False
    """Use hindsight experience replay: also learn from each episode as if a state that it reached had been the goal."""

    @model_validator(mode="after")
    def _one_step_with_hindsight(self) -> OnlineReplaySettings:
        """Makes the default of `n_steps` 1 when hindsight experience replay is on.

        The steps after a relabelled one were taken for another goal, so their rewards would understate the new goal's
        value.
        """
        if self.hindsight and "n_steps" not in self.model_fields_set:
            vars(self)["n_steps"] = 1  # the settings are frozen
        return self


class DQNSettings(OnlineReplaySettings):
    actions: ClassVar[str] = "discrete"

    name: str = "dqn"
    learning_rate: Scheduled | None = schedule(1e-3, 0.0)
    max_gradient_norm: NonNegative = 10.0
    n_steps: Annotated[Count, Field(le=100)] = 8
    """The rewards that an n-step target sums. The default is 3 for live agents or `choose`, and 1 with `hindsight`."""
    target_every_steps: Count = 256
    """The number of env steps between copies of the weights to the target network. Copies happen between batches."""
    double: bool = True
    """Choose the target's next action with the online network (double Q-learning)."""
    dueling: bool = True
    """Give the default network separate heads for the value and the advantages."""
    epsilon: Scheduled = schedule(1.0, 0.05, 0.15)
    """The chance of a random action, drawn per part if there are over 1,024 actions. Live agents' default is 0.05."""
    epsilon_spread: NonNegative = 0.0
    """Varies exploration by env, as in Ape-X (which has 7): env i of N uses epsilon ** (1 + spread * i / (N - 1))."""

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
    """The steps stored before learning starts. For 100,000 `steps` or more, the default is 5% of them, up to 10,000."""
    minibatch_steps: Count = 256
    samples_per_insert: Positive = 256.0
    initial_temperature: Positive = 1.0
    """The weight of the entropy bonus at the start of a run. It is then learned."""
    target_entropy: Real | None = None
    """The policy entropy to aim for, with actions scaled to (-1, 1). The default is minus the action's dimensions."""
    noise_correlation: Annotated[Fraction, Field(lt=1)] | None = 0.0
    """The correlation of exploration noise from step to step. At 0.9, it keeps its direction for about 10 steps."""


class SACSettings(SoftActorSettings):
    name: str = "sac"
    tau: Annotated[Fraction, Field(gt=0)] = 0.005
    """The fraction of the way that the target critics move towards the critics at each gradient step."""


class CrossQSettings(SoftActorSettings):
    name: str = "crossq"
    learning_rate: Scheduled | None = schedule(1.5e-3, 0.0)
    learning_starts: Whole = 200
    """The steps stored before learning starts. By default 10% of `steps`, from 200 to 1,500, or `sac`'s if more."""
    minibatch_steps: Count = 128
    samples_per_insert: Positive = 512.0
    initial_temperature: Positive = 0.1
    target_entropy: Real | None = None
    """The policy entropy to aim for. The default is minus half the action's dimensions."""
    noise_correlation: Annotated[Fraction, Field(lt=1)] | None = None
    """The correlation of exploration noise. If unset, `crossq` chooses it, and the size of its first actions."""
    policy_delay: Count = 3
    """The number of gradient steps that the critics take for each one that the policy takes."""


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
    """The expectile that values are fitted to: 0.5 values the data's average action, and nearer 1 its best."""
    greed: NonNegative = 3.0
    """How much to favour good actions: each has the weight `exp(greed * standardised advantage)`. 0 imitates all."""
    # Where decisions stand alone, the logged action is kept with a chance of exp(-greed).
    tau: Annotated[Fraction, Field(gt=0)] = 0.02
    """The fraction of the way that the target critics move towards the critics at each gradient step."""


BUILT_IN: dict[str, tuple[type[AlgorithmSettings], str]] = {
    "ppo": (PPOSettings, "tfdist.algorithms.ppo:PPO"),
    "impala": (ImpalaSettings, "tfdist.algorithms.impala:Impala"),
    "a2c": (A2CSettings, "tfdist.algorithms.a2c:A2C"),
    "a3c": (A3CSettings, "tfdist.algorithms.a2c:A3C"),
    "dqn": (DQNSettings, "tfdist.algorithms.dqn:DQN"),
    "sac": (SACSettings, "tfdist.algorithms.sac:SAC"),
    "crossq": (CrossQSettings, "tfdist.algorithms.crossq:CrossQ"),
    "bc": (BCSettings, "tfdist.algorithms.offline:BC"),
    "iql": (IQLSettings, "tfdist.algorithms.iql:IQL"),
}


def with_first_exploration(settings: AlgorithmSettings, steps: int) -> AlgorithmSettings:
    """Returns SAC's or CrossQ's settings with a longer default `learning_starts`, if the run is long enough.

    `steps` is the run's length in env steps. From 100,000 on, the default is 5% of it, up to 10,000. These algorithms
    soon stop trying an action that seems worse, so a rare reward must be found before learning starts. CrossQ also
    waits for 10% of a shorter run, up to 1,500 steps, or its first policy would only follow its critics' errors.
    """
    if not isinstance(settings, SoftActorSettings) or "learning_starts" in settings.model_fields_set:
        return settings
    if steps >= 100_000:
        return settings.model_copy(update={"learning_starts": min(steps // 20, 10_000)})
    if isinstance(settings, CrossQSettings):
        return settings.model_copy(update={"learning_starts": max(min(steps // 10, 1500), settings.learning_starts)})
    return settings


def with_dqn_defaults(settings: AlgorithmSettings, *, is_live: bool, chooses_items: bool) -> AlgorithmSettings:
    """Returns DQN's settings with the defaults for learning from live agents, or for choosing an item of a set.

    Both have shorter returns. A long one would learn the value of a service's fallback rule, which makes many of the
    decisions, and would hide one item's part in the rewards. Live traffic must also not start out at random.
    """
    if not isinstance(settings, DQNSettings) or not (is_live or chooses_items):
        return settings
    defaults: dict[str, Any] = {"n_steps": min(settings.n_steps, 3)}
    if is_live:
        defaults["epsilon"] = schedule(0.05)
    return settings.model_copy(update={key: defaults[key] for key in defaults.keys() - settings.model_fields_set})


def algorithm_reference(name: str) -> str:
    """Returns the `module:Class` of the algorithm with this name."""
    return BUILT_IN[name][1] if name in BUILT_IN else name


def read_algorithm(value: Any) -> AlgorithmSettings:
    """Returns an algorithm's validated settings, given its name or a mapping that holds the name."""
    if isinstance(value, AlgorithmSettings):
        return value
    given = {normal_key(k): v for k, v in value.items()} if isinstance(value, Mapping) else {"name": value}
    name = given.get("name") or "ppo"
    if not isinstance(name, str):
        raise ValueError(f"expected a name such as ppo, or a mapping with one, but got {name!r}")
    name = name.strip() if ":" in name else name.strip().lower()
    return settings_class(name).model_validate({**given, "name": name})


def settings_class(name: str) -> type[AlgorithmSettings]:
    """Returns the class of the named algorithm's settings, or raises ValueError."""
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
