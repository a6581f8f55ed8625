"""Every setting of a run, with its type, default and meaning."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, SerializeAsAny, ValidationInfo, model_validator

from tfdist.config.algorithms import BUILT_IN, AlgorithmSettings, PPOSettings, ReplaySettings, read_algorithm
from tfdist.config.data import DataSettings, DeploymentSettings
from tfdist.config.limits import MAX_INFO_KEYS, MAX_REPRODUCIBLE_LAG, check_limits
from tfdist.config.merging import Layer, merge_layers
from tfdist.config.policies import SelfPlaySettings, merged_algorithm, merged_model, read_policies
from tfdist.config.references import Reference
from tfdist.config.sections import (
    CheckpointSettings,
    ClusterSettings,
    Env,
    EvaluationSettings,
    ModelSettings,
    SecuritySettings,
    SweepSettings,
    TimeoutSettings,
    Wrapper,
    read_model,
)
from tfdist.config.sources import LIVE_AGENTS, STORED_DATA, WORKERS, SourceKind
from tfdist.config.validation import validate
from tfdist.config.values import Count, Listed, Real, Section, Whole, Word, read_switch


def _space(value: Any) -> Any:
    from tfdist.core.space_data import read_space  # it loads Gymnasium, which most commands can do without

    return read_space(value)


def _switchable(section: type[Section], may_be_unset: bool = False) -> BeforeValidator:
    """Returns a validator for a section that may also be `true`, for its defaults, or `false`."""

    def read(value: Any) -> Any:
        is_on = read_switch(value)
        if is_on is False:
            return False
        if value is None and may_be_unset:
            return None
        return section.model_validate({} if is_on else value)

    return BeforeValidator(read)


def _policies(value: Any, info: ValidationInfo) -> Any:
    return read_policies(value, info.data["algorithm"]) if value and "algorithm" in info.data else {}


def _key(value: Any) -> Any:
    """Reads the key of a part of the observation. The position of a part of a Tuple may be given as a number."""
    return str(value) if type(value) is int else value


def _baseline(value: Any) -> Any:
    if read_switch(value) is False:
        return False
    word = value.strip().lower() if isinstance(value, str) else ""
    if word == "random":
        return word
    if ":" in word or callable(value):
        return value.strip() if word else value
    raise ValueError(f"expected random, false, or a rule as module:function, but got {value!r:.100}")


def _expanded(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _cluster(value: Any) -> Any:
    """Converts a `ClusterResolver` or a `tf.train.ClusterSpec` into a mapping of each job's addresses."""
    if hasattr(value, "cluster_spec"):
        if value.task_type not in (None, "", "chief", "master"):
            raise ValueError(f"this process is a {value.task_type}, not the chief; run `tfdist task` in it")
        value = value.cluster_spec()
    if not hasattr(value, "as_dict"):
        return value
    return {
        "chief" if job == "master" else job: list(tasks.values()) if isinstance(tasks, dict) else tasks
        for job, tasks in value.as_dict().items()
    }


class _Explained(type(Section)):  # type: ignore[misc]
    def __call__(cls, **settings: Any) -> Any:
        """Builds a config from keywords, with the same error messages that a config file gets."""
        layers = [Layer(settings, "keyword")]
        return validate(cls, merge_layers(layers), layers)


class Config(Section, metaclass=_Explained):
    """The settings of a run. Only `env` is required, or else `data`, or for live agents the two spaces.

    config = tfdist.Config(env="CartPole-v1", algorithm={"name": "ppo", "epochs": 4})
    tfdist.train(config, workers=4)
    """

    env: Env | None = None
    """The env: an id, `module:Id` or `module:callable`; in Python also a class, factory, instance or list."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the env."""
    env_wrappers: Annotated[tuple[Wrapper, ...], Listed] = ()
    """Wrappers for each env, innermost first: a name, or `{name: ..., kwargs: {...}}`."""
    vector_env: bool = False
    """Make each worker's envs as one native vector env, from the id's `vector_entry_point`."""
    env_threads: bool = False
    """Give each env a thread of its own, so that envs which wait do not hold each other up."""
    restart_on: Annotated[tuple[Any, ...], Listed] = ()
    """The exceptions after which an env is replaced and the run goes on: built-in names, or `module:Class`."""
    elapsed: Annotated[str, Field(min_length=1)] | None = None
    """The `info` key or data column with each step's duration. A step is then discounted by `discount ** duration`."""
    info_keys: Annotated[tuple[str, ...], Listed, Field(max_length=MAX_INFO_KEYS)] = ()
    """The keys of the env's `info` whose values are copied into `batch.info`, for your own loop, loss or algorithm."""
    critic_only: Annotated[tuple[str, ...], Listed] = ()
    """The keys of a Dict observation that only critics see. The policy and its exports do not take those parts."""
    choose: Annotated[str, BeforeValidator(_key)] | None = None
    """The key of the observed `Sequence` whose items the action picks from, or `observation` for the whole of it."""
    max_items: Annotated[Count, Field(le=10_000)] | None = None
    """The most items in an observed `Sequence`, by default 64. One that the action picks from has one per action."""
    observation_space: Annotated[Any, BeforeValidator(_space)] | None = None
    """The observation space of live agents, in place of `env`, such as `{type: Box, low: 0, high: 1, shape: [4]}`."""
    action_space: Annotated[Any, BeforeValidator(_space)] | None = None
    """The action space of live agents, such as `{type: Discrete, n: 3}`."""
    data: DataSettings | None = None
    """Logged experience. `bc` and `iql` learn only from it, and other replay algorithms start with it in the buffer."""
    deployment: DeploymentSettings | None = None
    """How live agents get new policies: `direct`, `shadow`, `gated` (the default with a fallback), or gate settings."""
    algorithm: SerializeAsAny[Annotated[AlgorithmSettings, BeforeValidator(read_algorithm)]] = PPOSettings()
    """The algorithm: a name, or a mapping with `name` and that algorithm's settings."""
    model: Annotated[Any, BeforeValidator(read_model)] = ModelSettings()
    """The default network's settings, `module:callable` or a `.keras` file; in Python also a model or a factory."""
    policies: Annotated[Any, BeforeValidator(_policies)] = Field(default_factory=dict)
    """For an env with several agents: each policy by its name. Unless set, agents with the same spaces share one."""
    self_play: Annotated[Any, _switchable(SelfPlaySettings)] = False
    """Also train against past versions of the policy, on each side in turn: true, or the self-play settings."""
    baseline: Annotated[Any, BeforeValidator(_baseline)] = "random"
    """What scores are compared with: `random`, a rule `(observation[, mask]) -> action` as `module:name`, or false."""
    warm_start: Path | None = None
    """A run or checkpoint to start from, or `baseline` for your rule. Models must match, except for `bc` or `iql`."""
    steps: Count | None = None
    """The env steps to train on. By default 200,000, or enough for all `data`; no limit for `Chief` or live agents."""
    stop_at_return: Real | None = None
    """Stop once the mean return is confidently this high: in evaluation, or with none, in the last 100 episodes."""
    workers: Whole | None = None
    """The number of worker processes or pods, by default as many as speed the run up. 0 runs envs in-process."""
    envs: Count | None = None
    """The total number of envs. If set, `workers` changes only the speed. With no policy lag, by default up to 16."""
    envs_per_worker: Count | None = None
    """The envs in each worker process, in place of `envs`. With policy lag, by default enough for a batch, up to 8."""
    worker_processes: Count = 1
    """The number of worker processes in each worker task of a cluster."""
    max_policy_lag: Whole | None = None
    """The most policy versions by which data may be out of date. With 0, sampling and learning take turns."""
    reproducible: bool = False
    """Make a run repeatable even if `max_policy_lag` is some k above 0: policy version n - k always samples batch n."""
    seed: Whole = 0
    """Seeds the networks, the envs, the sampling and the workers' global generators."""
    directory: Annotated[Path | None, BeforeValidator(_expanded)] = None
    """The directory in which the run is stored. Training again with the same directory resumes the run."""
    evaluation: Annotated[Any, _switchable(EvaluationSettings, may_be_unset=True)] = None
    """The evaluation settings, or false for none. By default `train` evaluates, and a `Chief` does not."""
    sweep: SweepSettings | None = None
    """For `tfdist sweep`: the settings to search, and how many seeds to run."""
    checkpoints: CheckpointSettings = CheckpointSettings()
    """The settings for how often checkpoints are saved, and how many are kept."""
    progress: bool | None = None
    """Show progress on standard error. By default `train` shows it, and a `Chief` does not."""
    inference: Annotated[Literal["auto", "tensorflow", "litert"], Word] = "auto"
    """The runtime that runs the policy on workers. `auto` picks LiteRT for small networks that convert to it."""
    device: Annotated[Literal["cpu", "gpu"], Word] | None = None
    """What learns. By default it is a GPU if TensorFlow finds one."""
    learners: Count = 1
    """The number of the chief's own devices that share each update: GPUs, or else logical CPUs."""
    xla: bool | None = None
    """Compile the update with XLA. The default is true, except for convolutions on a CPU and for very short runs."""
    start_method: Annotated[Literal["fork", "exec"], Word] | None = None
    """How the processes of tasks are started. The default is `fork` on Linux, and `exec` elsewhere."""
    metrics_port: Annotated[Count, Field(lt=65536)] | None = None
    """The port on which the chief serves Prometheus metrics."""
    security: SecuritySettings = SecuritySettings()
    """The token and the TLS files that protect the cluster's connections."""
    timeouts: TimeoutSettings = TimeoutSettings()
    """How long the run waits for its tasks and envs."""
    cluster: Annotated[ClusterSettings, BeforeValidator(_cluster)] = ClusterSettings()
    """The tasks of a cluster; in Python also a `tf.train.ClusterSpec` or a `ClusterResolver`."""

    _references: list[Reference] = PrivateAttr(default_factory=list)

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Config:
        is_bare = self.env is None and self.observation_space is None and self.action_space is None
        context = info.context or {}
        with_source = not (is_bare and context.get("env_is_optional"))
        if conflict := first_conflict(self, with_source, own_loop=bool(context.get("own_loop"))):
            raise ValueError(conflict)
        check_limits(self)
        for name in self.policies:
            check_limits(self.of_policy(name), f"policies.{name}.")
        return self

    def of_policy(self, name: str) -> Config:
        """Returns a copy of this config whose `algorithm` and `model` are those that the policy `name` uses."""
        if name not in self.policies:
            return self
        own = self.policies[name]
        algorithm = merged_algorithm(self.algorithm, own.algorithm or {})
        model = merged_model(self.model, own.model)
        return self.model_copy(update={"algorithm": algorithm, "model": model})

    @property
    def source(self) -> SourceKind:
        """The origin of the run's experience: workers' envs, live agents or stored data."""
        return STORED_DATA if self.algorithm.is_offline else LIVE_AGENTS if self.env is None else WORKERS

    @property
    def opponents(self) -> tuple[str, ...]:
        """The opponents that the run's evaluations play against."""
        given = self.evaluation.opponents if self.evaluation else ()
        return ("random",) * bool(self.self_play) if given is None else tuple(dict.fromkeys(given))

    @property
    def rule(self) -> Any:
        """The user's own `baseline` function or its name, or None if the baseline is random or off."""
        return None if self.baseline in ("random", False) else self.baseline

    @property
    def imitates_baseline(self) -> bool:
        """True if a new run first learns to act as its `baseline` rule does. With no rule, `warm_start` is a path."""
        return self.rule is not None and self.warm_start == Path("baseline")

    @property
    def keys_for_several_agents(self) -> list[str]:
        """The names of the settings in use, such as `self_play`, that work only in an env with several agents."""
        keys = {"policies": self.policies, "self_play": self.self_play, "evaluation.opponents": self.opponents}
        keys["algorithm.central_critic"] = getattr(self.algorithm, "central_critic", False)
        return [key for key, value in keys.items() if value]

    @property
    def policy_lag(self) -> int:
        """The most policy versions by which data may be out of date: `max_policy_lag`, or else its default."""
        default = self.source.default_lag or self.algorithm.default_policy_lag
        return default if self.max_policy_lag is None else self.max_policy_lag

    @property
    def is_repeatable(self) -> bool:
        """True if the same seed gives the same weights, because the run has no policy lag or is `reproducible`."""
        return self.reproducible or not self.policy_lag


def first_conflict(config: Config, with_source: bool = True, own_loop: bool = False) -> str | None:
    """Returns the message for the first pair of settings in `config` that cannot go together, if there is one."""
    of_source = _source_conflicts(config, own_loop) if with_source else ()
    return next(chain(of_source, _sampling_conflicts(config), _learner_conflicts(config)), None)


def _source_conflicts(config: Config, own_loop: bool) -> Iterator[str]:
    source = config.source
    name = config.algorithm.name
    spaces = sum(space is not None for space in (config.observation_space, config.action_space))
    has_replay = isinstance(config.algorithm, ReplaySettings)
    # A live trainer with no `algorithm` picks one when it starts, and is then checked again. A `Chief` learns in its
    # user's own way, whatever algorithm its settings name.
    has_algorithm = config.action_space is None or ("algorithm" in config.model_fields_set and not own_loop)
    fills_replay = config.data and has_algorithm and not config.algorithm.is_offline
    if config.algorithm.is_offline and not config.data:
        yield f"algorithm: {name} learns from stored decisions; give those as data=PATH"
    if fills_replay and not (has_replay and name in BUILT_IN):
        yield (
            f"data: {name} cannot learn from stored decisions. Set algorithm=bc to imitate them, or algorithm=iql to "
            "improve on them; warm_start then takes that run. dqn, sac and crossq can fill their replay with them."
        )
    if fills_replay and config.env is None and not spaces:
        yield (
            f"data: it only fills the replay of {name}, which also needs an env, or for live agents the two spaces. "
            "To learn from data alone, set algorithm=iql."
        )
    if (config.env is not None and spaces) or (source.is_served and spaces != 2):
        yield "give an env, such as env=CartPole-v1, or else, for live agents, observation_space and action_space"
    if config.deployment and not source.is_served:
        yield f"deployment: it is for live agents, but this run learns from {source.description}; unset it"
    if not source.has_envs:
        if config.evaluation and config.evaluation.env is None and config.env is None:
            yield f"a run on {source.description} has no env, so it allows no evaluation without evaluation.env"
        if config.imitates_baseline:
            yield (
                f"warm_start: imitating the baseline needs an env, but this run learns from {source.description}. "
                "Train bc on a log of the rule's decisions, and name that run."
            )
        if config.info_keys:
            yield f"info_keys: only an env gives `info`, but this run learns from {source.description}; unset it"
        for key in ("hindsight", "noise_correlation"):
            if getattr(config.algorithm, key, None):
                yield f"algorithm.{key} is done by workers, so it cannot go with {source.description}; unset it"
        for key in config.keys_for_several_agents:
            yield f"{key} is for a PettingZoo env, so it cannot go with {source.description}; unset it"
    if source.is_served:
        if config.critic_only:
            yield (
                "critic_only: live agents give only what they know when they decide. Unset it, and leave those parts "
                "out of observation_space; warm_start can still take a run that had it."
            )
        if config.elapsed:
            yield "elapsed: live agents give no `info` to read a time from, so each decision counts as 1; unset it"
        if config.max_policy_lag == 0:
            yield "live agents allow no max_policy_lag=0, since they do not wait for the learner; unset it"
        if config.reproducible:
            yield "reproducible: live agents decide in their own time, so their run cannot repeat; unset it"
        if config.workers == 0:
            yield "workers=0 opens no port, so live agents could not reach the trainer; unset it"
        is_shadow = config.deployment and config.deployment.mode == "shadow"
        if is_shadow and has_algorithm and name in BUILT_IN and not has_replay:
            yield (
                f"deployment: in shadow the fallback always decides, but {name} learns only from its own actions. Use "
                "dqn, sac or crossq, or deployment=gated."
            )


def _sampling_conflicts(config: Config) -> Iterator[str]:
    if config.envs and config.envs_per_worker:
        yield "set envs or envs_per_worker, not both; unset one with null"
    if isinstance(config.env, list):
        count = len(config.env)
        is_other_product = config.workers and config.envs_per_worker not in (None, count / config.workers)
        if (config.workers or 1) > count or is_other_product or config.envs not in (None, count):
            yield f"env lists {count} envs, which sets their number; lower or unset the others"
    if config.vector_env:
        wraps_evaluation = config.evaluation and config.evaluation.env is None and config.evaluation.env_wrappers
        if config.env_wrappers or wraps_evaluation:
            yield "env_wrappers wrap single envs, so they cannot go with vector_env; unset one"
        if getattr(config.algorithm, "hindsight", False):
            yield "algorithm.hindsight calls each env's compute_reward, so it cannot go with vector_env"
        if config.env_threads:
            yield "a native vector env steps as one, so env_threads cannot go with vector_env; unset one"
    if config.choose and isinstance(config.model, ModelSettings) and not getattr(config.algorithm, "dueling", True):
        yield "choose: without algorithm.dueling, the default network gives an empty set no value; leave that on"
    if config.reproducible and config.algorithm.name == "a3c":
        yield "reproducible: a3c applies each gradient as it arrives, so it cannot repeat; use a2c"
    if config.reproducible and (config.max_policy_lag or 0) > MAX_REPRODUCIBLE_LAG:
        yield (
            f"max_policy_lag: a reproducible run keeps that many versions and batches, so its limit is "
            f"{MAX_REPRODUCIBLE_LAG}; lower it"
        )
    if config.workers == 0 and config.cluster != ClusterSettings():
        yield "workers=0 runs the envs in this process, with no cluster; unset `workers` or `cluster`"


_SHARED_ALGORITHMS = ("ppo", "impala", "dqn", "sac", "crossq")


def _learner_conflicts(config: Config) -> Iterator[str]:
    tasks = config.cluster.learner
    if not tasks and config.learners == 1:
        return
    key = "cluster.learner" if tasks else "learners"
    if tasks and config.learners not in (1, len(tasks)):
        yield f"learners={config.learners}, but cluster.learner lists {len(tasks)}; unset `learners`"
    if tasks and len(set(tasks)) < len(tasks):
        yield "cluster.learner: each learner needs an address of its own"
    if tasks and not config.security.open:
        yield (
            "cluster.learner: learners reach each other through TensorFlow's ports, which take no token and run any "
            "graph. Set security.open=true on a network that you trust, or use learners=N, which opens no port."
        )
    for name in {config.algorithm.name, *(config.of_policy(name).algorithm.name for name in config.policies)}:
        if name not in _SHARED_ALGORITHMS:
            yield f"{key}: {name} learns on one device; unset it, or use one of {', '.join(_SHARED_ALGORITHMS)}"
    if config.xla:
        yield f"{key}: XLA cannot compile what the learners send each other; unset xla"
