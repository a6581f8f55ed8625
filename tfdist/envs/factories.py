"""Turns whatever names an env (an id, a callable, an instance, a list) into fresh Gymnasium envs."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from tfdist.config import secrets, tagged
from tfdist.config.references import resolve_arguments
from tfdist.config.schema import Config
from tfdist.config.sections import WrapperSettings
from tfdist.config.values import describe, import_module, import_object, suggestion
from tfdist.config.writing import is_local_name
from tfdist.core.errors import ConfigError, how_to_install
from tfdist.envs import pickling
from tfdist.envs.adapters import adapt, is_vector_env, takes_keyword
from tfdist.envs.multiagent.games import RegisteredGame, find_game, has_several_agents
from tfdist.envs.wrappers import (
    ALE_OPTIONS,
    ENVPOOL_OPTIONS,
    WrapperRules,
    apply_rules,
    has_envpools_default_seed,
    is_from_envpool,
    is_supersuit_reward_clip,
    options_that_change_returns,
    vector_options,
    with_later_lives,
)


@dataclass(frozen=True)
class _PickledEnv:
    """An env instance, pickled once, so that each worker env is an independent copy of it."""

    name: str
    pickled: bytes


@dataclass(frozen=True)
class EnvFactory:
    """Makes a run's envs from its settings, and can be sent to the processes that need them."""

    source: Any
    """The `env` setting: an id, `module:name`, a callable, an env instance, or a list of these."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[Any, dict[str, Any]], ...] = ()
    vector: bool = False
    restart_on: tuple[Any, ...] = ()
    elapsed: str | None = None
    """The key of `info` that holds the time that a step took, or None if steps are not timed."""
    info_keys: tuple[str, ...] = ()
    choose: str | None = None
    max_items: int | None = None
    baseline: Any = None
    """The user's `baseline` function or its name, or None. It travels with the evaluation envs, since it plays them."""
    rules: WrapperRules = field(default_factory=WrapperRules)
    """Says which wrappers to bypass. The process that makes the envs sets this, and `to_text` leaves it out."""
    noun: str = "env"
    """What messages call one of these envs. `to_text` leaves it out, since a cluster's messages name their task."""

    @classmethod
    def for_training(cls, config: Config) -> EnvFactory:
        wrappers = _names_and_kwargs(config.env_wrappers)
        return cls(
            config.env,
            config.env_kwargs,
            wrappers,
            config.vector_env,
            config.restart_on,
            config.elapsed,
            config.info_keys,
            config.choose,
            config.max_items,
        )

    @classmethod
    def for_evaluation(cls, config: Config) -> EnvFactory:
        """Returns the factory for evaluation envs: the training one, with the `evaluation` settings applied."""
        # Only learning needs the times and the info.
        factory = replace(cls.for_training(config), elapsed=None, info_keys=(), noun="evaluation env")
        settings = config.evaluation
        if not settings:
            return factory
        factory = replace(factory, baseline=config.rule)
        if settings.env_wrappers is not None:
            factory = replace(factory, wrappers=_names_and_kwargs(settings.env_wrappers))
        if settings.env is not None:
            return replace(factory, source=settings.env, kwargs=settings.env_kwargs or {}, vector=False)
        return replace(factory, kwargs={**factory.kwargs, **(settings.env_kwargs or {})})

    @classmethod
    def by_job(cls, config: Config) -> dict[str, EnvFactory]:
        """Returns the factories for the `worker` and `evaluator` jobs, and leaves out a job that has no env."""
        factories = {"worker": cls.for_training(config), "evaluator": cls.for_evaluation(config)}
        if not config.source.has_envs:
            del factories["worker"]
        return {job: factory for job, factory in factories.items() if factory.source is not None}

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(map(_display_name, self._sources)))

    def name_at(self, position: int) -> str:
        """Returns the name of the env that `make` gives for this position in a list of envs."""
        return _display_name(self._sources[position % len(self._sources)])

    @property
    def count(self) -> int | None:
        """Returns the number of envs in the `env` setting if that is a list, and otherwise None."""
        return len(self.source) if isinstance(self.source, list) else None

    def to_text(self) -> str | None:
        """Returns the factory as text for another host, or None if it is not made of importable names and data."""
        try:
            sources = [_importable_name(source) for source in self._sources]
            wrappers = tuple((_importable_name(name), kwargs) for name, kwargs in self.wrappers)
            source = sources if self.count else sources[0]
            restart_on = tuple(map(_importable_name, self.restart_on))
            rule = None if self.baseline is None else _importable_name(self.baseline)
            named = replace(self, source=source, wrappers=wrappers, restart_on=restart_on, baseline=rule)
            return tagged.dumps({name: value for name, value in vars(named).items() if name not in ("rules", "noun")})
        except TypeError:
            return None

    @classmethod
    def from_text(cls, text: str) -> EnvFactory:
        return cls(**tagged.loads(text))

    @property
    def _sources(self) -> list[Any]:
        return self.source if isinstance(self.source, list) else [self.source]

    def with_kwargs(self, given: Mapping[str, Any]) -> EnvFactory:
        """Returns a copy of the factory in which `given` overrides the env's keyword arguments."""
        return replace(self, kwargs=_merge_kwargs(self.kwargs, given))

    @cached_property
    def _with_arguments_read(self) -> EnvFactory:
        """A copy of the factory with each `${env:NAME}` argument filled in. Messages then hide those secrets."""
        wrappers = [{"name": name, "kwargs": kwargs} for name, kwargs in self.wrappers]
        settings: dict[str, Any] = {"env_kwargs": self.kwargs, "env_wrappers": wrappers}
        secrets.refuse_withheld(settings)
        settings = resolve_arguments(settings, ())
        secrets.remember_secrets(settings)
        pairs = tuple((wrapper["name"], wrapper["kwargs"]) for wrapper in settings["env_wrappers"])
        return replace(self, kwargs=settings["env_kwargs"], wrappers=pairs)

    def resolved(self) -> EnvFactory:
        """Returns a copy of the factory with each env, wrapper and exception name imported, and env instances pickled.

        The lookup happens in this process, because the user may have registered an env id only here.
        """
        _ = self._with_arguments_read  # names a missing secret or variable before any process starts
        sources = [_resolve(source) for source in self._sources]
        if self.kwargs and any(isinstance(source, _PickledEnv) for source in sources):
            raise ConfigError("env_kwargs cannot change an env that is already made; pass its class instead")
        wrappers = tuple((find_wrapper(name), kwargs) for name, kwargs in self.wrappers)
        restart_on = tuple(map(find_exception, self.restart_on))
        source = sources if self.count else sources[0]
        rule = None if self.baseline is None else find_rule(self.baseline)
        return replace(self, source=source, wrappers=wrappers, restart_on=restart_on, baseline=rule)

    def pickled(self) -> bytes:
        """Returns the factory as a pickle, with its names looked up. Send it only to this process's own children."""
        try:
            return pickling.dumps(self.resolved(), imports=self._named_modules())
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"the env factory {self.name} cannot be sent to a worker ({error}). It, its env_kwargs or the baseline "
                "refer to something that lives in this process only; make that inside the factory."
            ) from error

    def _named_modules(self) -> list[str]:
        """Returns the modules that the settings name, which a worker must import since they may register envs."""
        names = (*self._sources, *(name for name, _ in self.wrappers), *self.restart_on)
        modules = [name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name]
        return [name for name in modules if name != "__main__" and getattr(sys.modules.get(name), "__spec__", None)]

    @staticmethod
    def from_pickle(pickled: bytes) -> EnvFactory:
        try:
            return pickling.loads(pickled)
        except ImportError as error:
            raise ConfigError(
                f"the env needs a module that a worker cannot import ({error}); put its folder on sys.path"
            ) from error

    def make(self, env_index: int, position: int) -> Any:
        """Makes one env. Call this on the result of `resolved`. If several envs are listed, `position` picks one."""
        return self._with_arguments_read._make(env_index, position)

    def _make(self, env_index: int, position: int) -> Any:
        source = self._sources[position % len(self._sources)]
        if isinstance(source, _PickledEnv):
            env = pickling.loads(source.pickled)
        elif isinstance(source, EnvSpec):
            entry = source.entry_point
            entry = import_object(entry) if isinstance(entry, str) else entry
            env = gymnasium.make(source, **{"disable_env_checker": True, **self._kwargs_for(entry, env_index)})
        else:
            env = source(**self._kwargs_for(source, env_index))
        if has_several_agents(env):
            return adapt(self._wrap_multi_agent(env))
        env = adapt(env)
        rules = self.rules
        if rules.keeps_listed_wrappers:
            apply_rules(env, rules)
            rules = replace(rules, true_scores=False, replaces_normalize_reward=False)
        for wrapper, kwargs in self.wrappers:
            env = wrapper(env, **kwargs)
        apply_rules(env, rules)
        return with_later_lives(env)

    def _wrap_multi_agent(self, env: Any) -> Any:
        for wrapper, kwargs in self.wrappers:
            if isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper) and has_several_agents(env):
                raise ConfigError(
                    f"env_wrappers: {wrapper.__name__} is for one agent, but {self.name} has several. Use one of "
                    "PettingZoo's or SuperSuit's, as module:callable."
                )
            if not (self.rules.true_scores and is_supersuit_reward_clip(wrapper)) or self.rules.keeps_listed_wrappers:
                env = wrapper(env, **kwargs)
        return env

    def make_vector(self, env_index: int, count: int, seed: int) -> Any:
        """Makes one native vector env of `count` envs. Call this on the result of `resolved`.

        Only EnvPool uses `seed`, because EnvPool takes its seed when it is made, and ignores the seed of a reset.
        """
        factory = self._with_arguments_read
        if self.rules.true_scores:
            factory = replace(factory, kwargs=factory._kwargs_for_true_scores())
        env = factory._make_vector(env_index, count, seed)
        try:
            apply_rules(env, self.rules)
            if self.rules.true_scores and (option := next(options_that_change_returns(env, factory.kwargs), None)):
                raise ConfigError(
                    f"env: {self.name} may leave {option} on, so its returns would not be the game's scores. Give the "
                    f"factory a parameter `{option}` to pass on, which evaluation then turns off."
                )
        except BaseException:
            env.close()
            raise
        return env

    def _kwargs_for_true_scores(self) -> dict[str, Any]:
        """Returns the env's keyword arguments, with ALE and EnvPool options such as reward clipping turned off."""
        maker = self.source.vector_entry_point if isinstance(self.source, EnvSpec) else self.source
        taken = set(self.kwargs)
        if "AtariVectorEnv" in str(maker):
            taken.update(ALE_OPTIONS)
        elif callable(maker):
            with contextlib.suppress(ValueError):  # the maker is written in C, and has no signature
                taken.update(inspect.signature(maker).parameters)
        # The user's EnvPool seed is dropped: it would give every evaluation the same episodes, and some need new ones.
        kept = {key: value for key, value in self.kwargs.items() if key != "seed" or not is_from_envpool(maker)}
        return {**kept, **{option: False for option in (*ALE_OPTIONS, *ENVPOOL_OPTIONS) if option in taken}}

    def _make_vector(self, env_index: int, count: int, seed: int) -> Any:
        if isinstance(self.source, EnvSpec):
            if self.source.vector_entry_point is None:
                raise ConfigError(f"{self.name} has no native vector env; set vector_env=false")
            spec = self.source.id if self.source.id in gymnasium.registry else self.source
            return gymnasium.make_vec(spec, count, "vector_entry_point", **vector_options(self.source, self.kwargs))
        if isinstance(self.source, RegisteredGame) or not (
            callable(self.source) and takes_keyword(self.source, "num_envs")
        ):
            raise ConfigError(
                f"vector_env needs an env id, or a factory that takes num_envs, and {self.name} is neither. Set "
                "vector_env=false, as a PettingZoo env needs in any case."
            )
        kwargs = vector_options(self.source, self._kwargs_for(self.source, env_index))
        if is_from_envpool(self.source):
            given = kwargs.get("seed")
            kwargs = {**kwargs, "seed": given + env_index if isinstance(given, int) else given or seed // 2}
        env = self.source(num_envs=count, **kwargs)
        # A seed that is made from env_index, or is given, may equal EnvPool's default for the first worker.
        may_be_seeded = is_from_envpool(self.source) or (not env_index and {"seed", "env_index"} & set(kwargs))
        if may_be_seeded or not has_envpools_default_seed(env):
            return env
        env.close()
        if "seed" not in kwargs and takes_keyword(self.source, "seed"):
            env = self.source(num_envs=count, seed=seed // 2, **kwargs)
            if not has_envpools_default_seed(env):
                return env
            env.close()
        raise ConfigError(
            f"env: {self.name} leaves EnvPool with its default seed, so every worker and every run would play the "
            "same episodes. Give the factory a `seed` parameter, and pass that on to EnvPool."
        )

    def _kwargs_for(self, factory: Any, env_index: int) -> dict[str, Any]:
        """Returns the arguments for `factory`, with `env_index` if it takes that. Refuses an unknown argument."""
        try:
            parameters = inspect.signature(factory).parameters
        except (TypeError, ValueError):
            return self.kwargs
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in self.kwargs:
                if key not in parameters and key not in inspect.signature(gymnasium.make).parameters:
                    hint = suggestion(key, parameters) if parameters else "it takes no arguments"
                    raise ConfigError(f"env_kwargs: {describe(factory)} takes no {key!r}; {hint}")
        return {**self.kwargs, "env_index": env_index} if "env_index" in parameters else self.kwargs


def _merge_kwargs(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments `stored`, overridden by `given`. A nested dict whose secret was not saved is merged."""
    merged = {**stored, **given}
    for key, value in given.items():
        if isinstance(value, Mapping) and isinstance(stored.get(key), Mapping) and secrets.has_withheld(stored[key]):
            merged[key] = _merge_kwargs(stored[key], value)
    return merged


def _names_and_kwargs(wrappers: Sequence[WrapperSettings]) -> tuple[tuple[Any, dict[str, Any]], ...]:
    return tuple((wrapper.name, wrapper.kwargs) for wrapper in wrappers)


def _is_instance(source: Any) -> bool:
    return hasattr(source, "step") and not isinstance(source, type)


def _display_name(source: Any) -> str:
    if isinstance(source, _PickledEnv):
        return source.name
    spec = getattr(source, "spec", None) if _is_instance(source) else source
    if isinstance(spec, EnvSpec | RegisteredGame | OldGymId):
        return spec.id
    return describe(getattr(source, "unwrapped", source) if _is_instance(source) else source)


def _importable_name(source: Any) -> str:
    if isinstance(source, str):
        return source
    name = describe(source)
    is_named = inspect.isclass(source) or inspect.isfunction(source)
    if not is_named or is_local_name(name):
        raise TypeError(f"{name} cannot be imported by name")
    return name


def _resolve(source: Any) -> Any:
    """Returns what one entry of the `env` setting stands for: an env spec, a callable or a pickled instance."""
    if isinstance(source, str):
        return find_env(source)
    if not _is_instance(source):
        return source
    if is_vector_env(source):
        raise ConfigError("pass a vector env as a factory that takes num_envs, with vector_env=True")
    return _PickledEnv(_display_name(source), pickling.pickle_instance(source))


@dataclass(frozen=True)
class OldGymId:
    """Makes an env that a module registers with the old `gym` package."""

    module: str
    id: str

    def __call__(self, **kwargs: Any) -> Any:
        import_module(self.module)
        return import_module("gym").make(self.id, **kwargs)


def _is_in_old_gym(env_id: str) -> bool:
    """Returns True if the old `gym` package is already imported, and has this env id registered."""
    gym = sys.modules.get("gym")
    try:
        return gym is not None and gym.spec(env_id) is not None
    except Exception:  # gym raises its own error classes
        return False


def find_env(name: str) -> Any:
    """Returns the spec or factory that an id, `module:Id` or `module:callable` names. Raises ConfigError if none."""
    module, _, env_id = name.rpartition(":")
    try:
        home = module and import_module(module)  # which may register the id
        if env_id not in gymnasium.registry and not (home and hasattr(home, env_id)):
            env_id = _with_version(env_id)
        if home and env_id not in gymnasium.registry:
            if not hasattr(home, env_id.partition(".")[0]) and _is_in_old_gym(env_id):
                return OldGymId(module, env_id)
            if module == "__main__" and not hasattr(home, env_id.partition(".")[0]):
                raise ConfigError(f"env: {name} lives in a script or notebook; move it into a module, and name that")
            if all(part.isidentifier() for part in env_id.split(".")):
                return import_object(name)
    except ImportError as error:
        raise ConfigError(
            f"env: cannot import {name}: {error}. Install the module, or run from the directory that holds it."
        ) from error
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        if game := find_game(env_id):
            return game
        same = [known for known in gymnasium.registry if known.lower() == env_id.lower()]
        hint = f"Did you mean {same[0]}?" if same else "If a module registers it, write module:Id."
        if module and not same:
            hint = f"Importing {module} does not register it; check the id, and the module."
        if not module and "." in name and name.replace(".", "").isidentifier():
            hint = f"For a class or function, write {':'.join(name.rsplit('.', 1))}."
        if env_id.partition("/")[0] in ("classic", "butterfly", "sisl", "atari"):
            hint = f"For one of PettingZoo's, check the id. {how_to_install('pettingzoo')}"
        raise ConfigError(f"env: {error} {hint}") from None


def _with_version(env_id: str) -> str:
    """Adds the latest registered version to an env id that has no version, as `gymnasium.make` does."""
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return env_id
    return get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version)


def find_exception(name: Any) -> type[BaseException]:
    """Returns the exception class that an entry of `restart_on` names. Raises ConfigError if there is none."""
    found = name
    if isinstance(name, str):
        try:
            found = import_object(name) if ":" in name else getattr(builtins, name, None)
        except ImportError as error:
            raise ConfigError(f"restart_on: cannot import {name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Exception | SystemExit)):
        raise ConfigError(
            f"restart_on: {name!r} is not an exception. Name a built-in one, such as ConnectionError, or module:Class."
        )
    return found


def find_rule(name: Any, setting: str = "baseline") -> Any:
    """Returns the user's function from observation to action that `setting` names, or raises ConfigError."""
    try:
        rule = import_object(name) if isinstance(name, str) and ":" in name else name
    except ImportError as error:
        raise ConfigError(f"{setting}: cannot import {name}: {error}") from error
    if not callable(rule):
        raise ConfigError(
            f"{setting}: {name} is not a function; name one as module:function, which takes an observation and "
            "returns an action"
        )
    return rule


def find_wrapper(name: Any) -> Any:
    """Returns the wrapper that an entry of `env_wrappers` names. Raises ConfigError if there is none."""
    if callable(name):
        return name
    if not isinstance(name, str):
        raise ConfigError(f"env_wrappers: expected a wrapper's name, but got {name!r}")
    if ":" not in name and name not in gymnasium.wrappers.__all__:
        hint = suggestion(name, gymnasium.wrappers.__all__)
        raise ConfigError(f"env_wrappers: gymnasium.wrappers has no {name!r}; {hint}")
    try:
        return import_object(name if ":" in name else f"gymnasium.wrappers:{name}")
    except ImportError as error:
        raise ConfigError(f"env_wrappers: cannot import {name}: {error}") from error
