"""Warnings about settings that were given, and that a run of this kind does not use."""

from collections.abc import Iterator

from tfdist.config.algorithms import BUILT_IN
from tfdist.config.resuming import OWN_LOOP_ALGORITHM_KEYS
from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.config.values import Section


def unused_settings(config: Config, own_loop: bool) -> list[str]:
    """Returns a warning for each group of settings that the user gave and that this run will not use.

    `own_loop` is true if the user writes the training loop. `config` must not have its default `workers` filled in yet.
    """
    groups = [*(_unused_by_own_loop(config) if own_loop else _unused_by_train(config)), *_unused_by_any_run(config)]
    return [f"{', '.join(keys)} {'is' if len(keys) == 1 else 'are'} not used: {why}." for keys, why in groups if keys]


def _changed(section: Section, prefix: str, *keys: str) -> list[str]:
    """Returns `prefix + key`, such as "evaluation.seed", for each of `keys` with a non-default value in `section`."""
    fields = type(section).model_fields
    given = [key for key in keys if key in fields and key in section.model_fields_set]
    defaults = {key: fields[key].get_default(call_default_factory=True) for key in given}
    return [prefix + key for key in given if getattr(section, key) != defaults[key]]


def _unused_by_own_loop(config: Config) -> Iterator[tuple[list[str], str]]:
    algorithm = config.algorithm
    keys = [f"algorithm.{key}" for key in sorted(algorithm.model_fields_set) if key not in OWN_LOOP_ALGORITHM_KEYS]
    for name, policy in config.policies.items():
        unused = [key for key in policy.algorithm or () if key not in ("central_critic", "normalize_observations")]
        keys += [f"policies.{name}.algorithm.{key}" for key in unused]
    keys += _changed(config, "", "xla", "learners") + ["cluster.learner"] * bool(config.cluster.learner)
    yield keys, "a Chief only samples, so do that in your own loop or model, or use tfdist.train"
    if algorithm.name != "ppo":
        yield [f"algorithm={algorithm.name}"], "a Chief takes only its batch sizes and policy lag; use tfdist.train"
    if config.data and not algorithm.is_offline:
        yield ["data"], "a Chief has no replay to fill. For batches of the data alone, set algorithm=bc"
    if config.directory is None:
        keys = _changed(config.checkpoints, "checkpoints.", *type(config.checkpoints).model_fields)
        yield keys, "a Chief with no `directory` stores nothing"


def _unused_by_train(config: Config) -> Iterator[tuple[list[str], str]]:
    algorithms = [config.of_policy(name).algorithm for name in config.policies] or [config.algorithm]
    if all(algorithm.name in BUILT_IN and not getattr(algorithm, "extra_loss", None) for algorithm in algorithms):
        yield _changed(config, "", "info_keys"), "only a Chief, an extra loss or your own algorithm reads `batch.info`"


def _unused_by_any_run(config: Config) -> Iterator[tuple[list[str], str]]:
    cluster = config.cluster
    if not config.source.has_envs:
        keys = ["workers"] * bool(config.workers) + _changed(config, "", "worker_processes", "envs")
        if config.env is None:
            keys += _changed(config, "", "env_kwargs", "vector_env", "env_threads")
        if cluster.worker:
            keys.append("cluster.worker")
        if not config.evaluation:
            keys += _changed(config, "", "env", "env_wrappers", "envs_per_worker", "restart_on")
            keys += _changed(config.timeouts, "timeouts.", "env", "close")
        yield keys, f"this run learns from {config.source.description}, and has no training env"
    elif cluster.worker is None:
        yield _changed(config, "", "worker_processes"), "it is for the tasks in cluster.worker; set `workers` instead"
    elif cluster.worker and config.workers not in (None, len(cluster.worker)):
        yield ["workers"], f"the cluster lists {len(cluster.worker)}; set worker_processes for more in each"
    if config.workers == 0:
        keys = _changed(config, "", "start_method") + _changed(config.timeouts, "timeouts.", "env", "lease")
        keys += _changed(config.security, "security.", *type(config.security).model_fields)
        yield keys, "workers=0 starts no process, and opens no port"
    yield ["sweep"] * bool(config.sweep), "this is one run; for many, use `tfdist sweep`"
    if config.algorithm.name == "bc":
        keys = _changed(config.algorithm, "algorithm.", "discount", "n_steps") + _changed(config, "", "elapsed")
        yield keys, "bc pays no heed to rewards"
    if config.deployment and config.deployment.mode != "gated":
        keys = _changed(config.deployment, "deployment.", "share", "confidence", "block_seconds")
        yield keys, "only deployment=gated makes comparisons"
    if config.rule and not (config.evaluation or config.imitates_baseline):
        yield ["baseline"], "only evaluations play it, and evaluation is off"
    if cluster.evaluator and not config.evaluation:
        yield ["cluster.evaluator"], "evaluation is off"
    if isinstance(config.model, ModelSettings) and not config.model.memory:
        yield _changed(config.model, "model.", "memory_size"), "set model.memory too"
    if getattr(config.algorithm, "priority_exponent", None) == 0:
        yield _changed(config.algorithm, "algorithm.", "priority_correction"), "set algorithm.priority_exponent too"
