"""Fits a run's batches to its number of envs, so that all the envs step at the same time."""

from tfdist.config.algorithms import AlgorithmSettings, ReplaySettings
from tfdist.config.limits import check_limits
from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.errors import ConfigError

_SHORTEST_UNROLL = 16


def with_batches_for_envs(config: Config) -> Config:
    """Returns the config with its batch sized to hold one unroll from each env, if the `envs` setting is given.

    An unroll is a run of consecutive steps from one env. To make room, `unroll_steps` is lowered and `batch_steps` is
    raised, but only where the user has not set them.
    """
    if not (config.envs and config.source.has_envs):
        return config
    sizes = _fitted_sizes(config.algorithm, config.envs, _may_be_recurrent(config))
    fitted = config.model_copy(update={"algorithm": config.algorithm.model_copy(update=sizes)})
    try:
        check_limits(fitted)
    except ValueError as error:
        raise ConfigError(f"envs: a batch takes an unroll from each env. Lower envs, or set {error}") from None
    return fitted


def _fitted_sizes(settings: AlgorithmSettings, envs: int, is_recurrent: bool) -> dict[str, int]:
    if envs <= settings.unrolls:
        return {}
    unroll_steps = settings.unroll_steps
    sizes = {}
    if "unroll_steps" not in settings.model_fields_set and not is_recurrent:
        unroll_steps = min(max(-(-settings.batch_steps // envs), _SHORTEST_UNROLL), unroll_steps)
        sizes["unroll_steps"] = unroll_steps
    if "batch_steps" not in settings.model_fields_set:
        sizes["batch_steps"] = envs * unroll_steps
    return sizes


def _may_be_recurrent(config: Config) -> bool:
    """Returns True if any policy that learns may be recurrent. A user's model that is not yet loaded may be."""
    if isinstance(config.algorithm, ReplaySettings):
        return False
    models = [config.of_policy(name).model for name, policy in config.policies.items() if not policy.frozen]
    return any(map(_may_have_memory, models or [config.model]))


def _may_have_memory(model: object) -> bool:
    if isinstance(model, ModelSettings):
        return bool(model.memory)
    if isinstance(model, type) or not hasattr(type(model), "trainable_variables"):
        return True
    outputs = getattr(model, "output", None)
    return hasattr(model, "state_size") or (isinstance(outputs, dict) and "state" in outputs)


def envs_at_a_time(config: Config, envs: int) -> int:
    """Returns how many of a run's `envs` envs can step at once: all, or with no policy lag, as many as fit a batch."""
    return envs if config.policy_lag else min(envs, config.algorithm.unrolls)


def how_to_step(config: Config, envs: int) -> str:
    """Returns advice for the user, such as "set envs=32", on how to make a run step `envs` envs at once."""
    settings = config.algorithm
    changes = [] if config.envs and config.envs >= envs else [f"envs={envs}"]
    if envs > settings.unrolls and not (changes and _batch_follows_envs(config)):
        changes.append(f"algorithm.batch_steps={envs * settings.unroll_steps}")
    listing = f"list {envs} envs and " if isinstance(config.env, list) and len(config.env) < envs else ""
    return f"{listing}set {' '.join(changes)}"


def _batch_follows_envs(config: Config) -> bool:
    """Returns True if the user has not chosen `batch_steps`, so that the batch may grow with the number of envs."""
    settings = config.algorithm
    defaults = type(settings).model_construct(name=settings.name)
    filled_in = _fitted_sizes(defaults, config.envs or 1, _may_be_recurrent(config))
    is_filled_in = bool(filled_in) and all(getattr(settings, key) == size for key, size in filled_in.items())
    return is_filled_in or "batch_steps" not in settings.model_fields_set
