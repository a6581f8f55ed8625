"""Every setting of a run, with its type, default and meaning."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tfdist.config.algorithms import AlgorithmSettings, PPOSettings, read_algorithm
from tfdist.config.data import DataSettings, DeploymentSettings
from tfdist.config.layers import merge_layers, validate
from tfdist.config.limits import MAX_REPRODUCIBLE_LAG, check_limits
from tfdist.config.policies import SelfPlaySettings, merged_algorithm, merged_model, read_policies
from tfdist.config.reading import Layer
from tfdist.config.references import Reference
from tfdist.config.sections import (
    CheckpointSettings,
    ClusterSettings,
    Env,
    EvaluationSettings,
    ModelSettings,
    SecuritySettings,
    TimeoutSettings,
    Wrapper,
    read_model,
)
from tfdist.config.sources import check_source
from tfdist.config.sweep import SweepSettings
from tfdist.config.values import Count, Listed, Real, Section, Whole, Word

LIVE_POLICY_LAG = 1000
"""So loose that a reward is not left out for being late, which would teach that slow answers never happen."""


def _space(value: Any) -> Any:
    from tfdist.core.space_data import read_space  # it loads Gymnasium, which most commands can do without

    return read_space(value)


def _switch(value: Any) -> Any:
    """Reads `true` as the default settings, and leaves `false` for the caller."""
    word = str(value).strip().lower() if isinstance(value, bool | str) else None
    return {} if word in ("true", "yes", "on") else False if word in ("false", "no", "off") else value


class _Explained(type(Section)):  # type: ignore[misc]
    def __call__(cls, **settings: Any) -> Any:
        """So that `Config(...)` raises the same errors as a file does."""
        layers = [Layer(settings, "keyword")]
        return validate(cls, merge_layers(layers), layers)


class Config(Section, metaclass=_Explained):
    """The settings of a run. Only `env` is required, or else `data`, or for live agents the two spaces.

    config = tfdist.Config(env="CartPole-v1", algorithm={"name": "ppo", "epochs": 4})
    tfdist.train(config, workers=4)
    """

    env: Env | None = None
    """An id, `module:Id` or `module:callable`; in Python also a class, factory, instance or list."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the env."""
    env_wrappers: Annotated[tuple[Wrapper, ...], Listed] = ()
    """Wrappers for each env, innermost first: a name, or `{name: ..., kwargs: {...}}`."""
    vector_env: bool = False
    """Make each worker's envs as one native vector env, from the id's `vector_entry_point`."""
    env_threads: bool = False
    """Give each env a thread of its own, so that envs which wait do not hold each other up."""
    restart_on: Annotated[tuple[Any, ...], Listed] = ()
    """Exceptions that replace the env which raised them, rather than end the run: built-in names, or `module:Class`."""
    observation_space: Annotated[Any, BeforeValidator(_space)] | None = None
    """In place of `env`, to train from live agents: a space, such as `{type: Box, low: 0, high: 1, shape: [4]}`."""
    action_space: Annotated[Any, BeforeValidator(_space)] | None = None
    """The same for their actions, such as `{type: Discrete, n: 3}`."""
    data: DataSettings | None = None
    """Stored decisions: all that `bc` and `iql` learn from, or the first contents of another algorithm's replay."""
    deployment: DeploymentSettings | None = None
    """For live agents: `direct`, `shadow`, `gated`, or the gate's settings. Gated with a fallback, unless set."""
    algorithm: SerializeAsAny[Annotated[AlgorithmSettings, BeforeValidator(read_algorithm)]] = PPOSettings()
    """A name, or a mapping with `name` and that algorithm's settings."""
    model: Any = ModelSettings()
    """The default network's settings, `module:callable` or a `.keras` file; in Python also a model or a factory."""
    policies: Any = Field(default_factory=dict)
    """For an env with several agents: each policy by its name. Unless set, agents with the same spaces share one."""
    self_play: Any = False
    """Also play against past versions, from each seat in turn: true, or the settings for that."""
    warm_start: Path | None = None
    """An earlier run or checkpoint that a new run starts from. It needs the same model, unless it is `bc` or `iql`."""
    steps: Count | None = None
    """Env steps to train on. 200,000 for `train`, or enough for all `data`; no limit for a `Chief` or live agents."""
    stop_at_return: Real | None = None
    """Stop once fresh episodes show that the mean return has reached this; with no evaluation, the last 100 do."""
    workers: Count | None = None
    """Worker processes, or for `tfdist manifests` worker pods. One for each usable core unless set."""
    envs: Count | None = None
    """The run's total number of envs, spread over the workers. With it, `workers` changes only the speed."""
    envs_per_worker: Count | None = None
    """In place of `envs`: the envs in each worker process. Enough to fill a batch in one pass, up to 8, unless set."""
    worker_processes: Count = 1
    """Worker processes in each worker task of a cluster."""
    max_policy_lag: Whole | None = None
    """0 is lock-step. Above 0, sampling overlaps learning and data that is more versions old is dropped."""
    reproducible: bool = False
    """With `max_policy_lag` k, batch n is sampled by version n - k exactly, so the run repeats though it overlaps."""
    seed: Whole = 0
    """Seeds the networks, the envs, the sampling and the workers' global generators."""
    directory: Path | None = None
    """Where the run is stored. The same directory again resumes."""
    evaluation: Any = None
    """Evaluation settings, or false. On for `train`, and off for a `Chief`, unless set."""
    sweep: SweepSettings | None = None
    """For `tfdist sweep`: the settings to search, and how many seeds to run."""
    checkpoints: CheckpointSettings = CheckpointSettings()
    """When the training state is saved."""
    progress: bool | None = None
    """Show progress on standard error. On for `train`, and off for a `Chief`, unless set."""
    inference: Annotated[Literal["auto", "tensorflow", "litert"], Word] = "auto"
    """The engine that workers act through. `auto` takes LiteRT for small networks that convert."""
    xla: bool | None = None
    """Compile the update with XLA. Unless set, yes, except for convolutions on a CPU, and a run of a few updates."""
    start_method: Annotated[Literal["fork", "exec"], Word] | None = None
    """How the supervisor starts tasks. `fork` on Linux, and `exec` elsewhere, unless set."""
    metrics_port: Annotated[Count, Field(lt=65536)] | None = None
    """Where the chief serves Prometheus metrics."""
    security: SecuritySettings = SecuritySettings()
    """A token and TLS."""
    timeouts: TimeoutSettings = TimeoutSettings()
    """How long things may take."""
    cluster: ClusterSettings = ClusterSettings()
    """The tasks of a cluster; in Python also a `tf.train.ClusterSpec` or a `ClusterResolver`."""

    _references: list[Reference] = PrivateAttr(default_factory=list)

    @field_validator("model", mode="before")
    @classmethod
    def _read_model(cls, value: Any) -> Any:
        return read_model(value)

    @field_validator("policies", mode="before")
    @classmethod
    def _read_policies(cls, value: Any, info: ValidationInfo) -> Any:
        return read_policies(value, info.data["algorithm"]) if value and "algorithm" in info.data else {}

    @field_validator("self_play", mode="before")
    @classmethod
    def _read_self_play(cls, value: Any) -> Any:
        value = _switch(value)
        return value if value is False else SelfPlaySettings.model_validate(value)

    @field_validator("evaluation", mode="before")
    @classmethod
    def _read_evaluation(cls, value: Any) -> Any:
        value = _switch(value)
        return value if value is None or value is False else EvaluationSettings.model_validate(value)

    @field_validator("directory", mode="before")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    @field_validator("cluster", mode="before")
    @classmethod
    def _read_cluster(cls, value: Any) -> Any:
        if hasattr(value, "cluster_spec"):
            if value.task_type not in (None, "", "chief", "master"):
                raise ValueError(f"this process is a {value.task_type}, not the chief; run `tfdist task` in it")
            value = value.cluster_spec()
        if hasattr(value, "as_dict"):
            value = {
                "chief" if job == "master" else job: list(tasks.values()) if isinstance(tasks, dict) else tasks
                for job, tasks in value.as_dict().items()
            }
        return value

    @model_validator(mode="after")
    def _check_source(self, info: ValidationInfo) -> Config:
        is_bare = self.env is None and self.observation_space is None and self.action_space is None
        if not (is_bare and info.context and info.context.get("env_is_optional")):
            check_source(self)
        return self

    @model_validator(mode="after")
    def _check_pairs(self) -> Config:
        if self.envs and self.envs_per_worker:
            raise ValueError("set envs or envs_per_worker, not both; unset one with null")
        if self.reproducible and self.algorithm.name == "a3c":
            raise ValueError("reproducible: a3c applies each gradient as it arrives, so it cannot repeat; use a2c")
        if self.reproducible and (self.max_policy_lag or 0) > MAX_REPRODUCIBLE_LAG:
            raise ValueError(
                f"max_policy_lag: a reproducible run keeps that many versions and batches, so its limit is "
                f"{MAX_REPRODUCIBLE_LAG}; lower it"
            )
        if isinstance(self.env, list):
            count, workers, each = len(self.env), self.workers, self.envs_per_worker
            if (
                (workers or 1) > count
                or (workers and each and workers * each != count)
                or self.envs not in (None, count)
            ):
                raise ValueError(f"env lists {count} envs, which sets their number; lower or unset the others")
        wraps_vector = self.evaluation and self.evaluation.env is None and self.evaluation.env_wrappers
        if self.vector_env and (self.env_wrappers or wraps_vector):
            raise ValueError("env_wrappers wrap single envs, so they cannot go with vector_env; unset one")
        if self.vector_env and getattr(self.algorithm, "hindsight", False):
            raise ValueError("algorithm.hindsight calls each env's compute_reward, so it cannot go with vector_env")
        if self.vector_env and self.env_threads:
            raise ValueError("a native vector env steps as one, so env_threads cannot go with vector_env; unset one")
        check_limits(self)
        return self

    def of_policy(self, name: str) -> Config:
        """With that policy's own `algorithm` and `model` at the top level."""
        if name not in self.policies:
            return self
        own = self.policies[name]
        algorithm, model = merged_algorithm(self.algorithm, own.algorithm or {}), merged_model(self.model, own.model)
        return self.model_copy(update={"algorithm": algorithm, "model": model})

    @property
    def source(self) -> Literal["workers", "agents", "data"]:
        """Where the experience comes from."""
        return "data" if self.algorithm.is_offline else "agents" if self.env is None else "workers"

    @property
    def opponents(self) -> tuple[str, ...]:
        """Those of its evaluations."""
        given = self.evaluation.opponents if self.evaluation else ()
        return ("random",) * bool(self.self_play) if given is None else tuple(dict.fromkeys(given))

    @property
    def keys_for_several_agents(self) -> list[str]:
        """Those that are set."""
        keys = {"policies": self.policies, "self_play": self.self_play, "evaluation.opponents": self.opponents}
        keys["algorithm.central_critic"] = getattr(self.algorithm, "central_critic", False)
        return [key for key, value in keys.items() if value]

    @property
    def policy_lag(self) -> int:
        default = LIVE_POLICY_LAG if self.source == "agents" else self.algorithm.default_policy_lag
        return default if self.max_policy_lag is None else self.max_policy_lag
