"""What the chief works out for an env with several agents, before it builds the networks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from tfdist.config.policies import ONLY_POLICY
from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.envs.multiagent.cast import Cast
from tfdist.envs.multiagent.roster import AnySpaces, Roster
from tfdist.offline.source import ONE_AGENTS_DATA
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.network_set import NetworkSet
from tfdist.policy.players import RANDOM, opponent_files
from tfdist.policy.policy_set import PolicySet
from tfdist.policy.program import Program
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.finding import find_policy
from tfdist.training.starting_point import StartingPoint

if TYPE_CHECKING:
    from tfdist.policy.network import Network

Warn = Callable[[str], None]


def refuse_unsuited_settings(config: Config, spaces: AnySpaces) -> None:
    """Only a worker can tell how many agents an env has, so this comes later than the config's own checks."""
    if not isinstance(spaces, Roster):
        if keys := config.keys_for_several_agents:
            raise ConfigError(f"{keys[0]} is for a PettingZoo env with several agents, but this env has one; unset it")
        return
    if config.data:
        raise ConfigError(ONE_AGENTS_DATA)
    for settings in (config.of_policy(name).algorithm for name in config.policies or [""]):
        if settings.name == "a3c":
            raise ConfigError("algorithm: a3c cannot train several agents, since workers compute no gradients; use a2c")
        for key in ("hindsight", "noise_correlation"):
            if getattr(settings, key, None):
                raise ConfigError(f"algorithm.{key} cannot go with an env that has several agents; unset it")


def blueprints(config: Config, cast: Cast, revision: int) -> dict[str, Blueprint]:
    """For each policy that learns."""
    found, owners = {}, dict[int, str]()
    for name in cast.learners:
        role, own = cast.roles[name], config.of_policy(name)
        for key, value in (("model", own.model), ("algorithm.optimizer", getattr(own.algorithm, "optimizer", None))):
            is_instance = hasattr(value, "variables") and not isinstance(value, type)
            if is_instance and (other := owners.setdefault(id(value), name)) != name:
                raise ConfigError(f"{key}: the policies {other} and {name} cannot share one instance; give a factory")
        seed = config.seed if len(cast.roles) == 1 else (config.seed + zlib.crc32(name.encode())) % 2**31
        state_space = cast.state_space if role.sees_state else None
        blueprint = Blueprint.of(own, role.spaces)
        found[name] = dataclasses.replace(blueprint, seed=seed, revision=revision, state_space=state_space)
    return found


@contextlib.contextmanager
def naming_policy(cast: Cast, name: str) -> Iterator[None]:
    """With several, an error must say which it is about."""
    try:
        yield
    except ConfigError as error:
        if len(cast.roles) == 1:
            raise
        raise ConfigError(f"the policy {name}: {error}") from error.__cause__


def frozen_policies(
    config: Config, cast: Cast, resumed: Checkpoint | None, warn: Warn
) -> dict[str, tuple[Program, Snapshot]]:
    """A run that resumes has its own copies, so the runs that they came from may have changed or gone."""
    found, stored = {}, (resumed.about["settings"].get("policies") or {}) if resumed else {}
    for name, settings in config.policies.items():
        if not settings.frozen:
            continue
        is_kept = resumed and stored.get(name, {}).get("frozen") == str(settings.frozen)
        with _naming(f"policies.{name}.frozen"):
            source = resumed if resumed and is_kept else find_policy(settings.frozen, "served", warn)
            own = source.serving(name)
            if not own.program.spaces.fits(spaces := cast.roles[name].spaces):
                raise ConfigError(f"its policy is for {own.program.spaces}, but these agents have {spaces}")
        found[name] = (own.program, own.snapshot)
    return found


def opponents_files(names: tuple[str, ...], roster: Roster, key: str, warn: Warn) -> Mapping[str, bytes]:
    """What an evaluator needs to play against them. `key` is the setting that names them."""
    files = {"opponents.json": json.dumps(names).encode()}
    for number, name in enumerate(names):
        if name == RANDOM:
            continue
        with _naming(key):
            if not os.path.exists(os.path.expanduser(name)):
                raise ConfigError(f"{name} does not exist; give `random`, the directory of a run, or a checkpoint")
            checkpoint = find_policy(name, "served", warn)
            if isinstance(checkpoint.program, PolicySet):
                checkpoint.program.cast.refuse_unfit(roster, for_training=False)
            elif not all(map(checkpoint.program.spaces.fits, roster.kinds)):
                raise ConfigError(f"{name} is for {checkpoint.program.spaces}, but the env has {roster}")
        files |= opponent_files(number, checkpoint.program, checkpoint.snapshot)
    return files


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def own_loop_networks(config: Config, spaces: AnySpaces, start: StartingPoint, warn: Warn) -> Network | NetworkSet:
    """For a `Chief`, whose default network has a value."""
    from tfdist.policy.network import Network

    def build(name: str, blueprint: Blueprint) -> Network:
        asked = config.of_policy(name).algorithm.normalize_observations
        normalizes = start.has_normalizer(name, default=bool(asked))
        if normalizes and asked is False:
            raise ConfigError("algorithm.normalize_observations: the stored weights need their normaliser; unset it")
        if asked and not normalizes:
            warn("algorithm.normalize_observations is not used: the stored weights have learned without it.")
        blueprint = dataclasses.replace(blueprint, normalize_observations=normalizes)
        return Network(blueprint, value=isinstance(blueprint.model, ModelSettings))

    if not isinstance(spaces, Roster):
        return build(ONLY_POLICY, dataclasses.replace(Blueprint.of(config, spaces), revision=start.network_revision))
    cast, networks = Cast.of(config, spaces), {}
    for name, blueprint in blueprints(config, cast, start.network_revision).items():
        with naming_policy(cast, name):
            networks[name] = build(name, blueprint)
    return NetworkSet(cast, networks, frozen_policies(config, cast, start.resumed, warn))
