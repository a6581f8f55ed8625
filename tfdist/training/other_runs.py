"""Loads the policies that a run borrows from other runs: its frozen policies, and its evaluations' opponents."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from tfdist.config.schema import Config
from tfdist.core.critic_only import without_parts
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError, Warn, one_line
from tfdist.core.snapshot import Snapshot
from tfdist.policy.mapping import PolicyMapping
from tfdist.policy.program import Programs
from tfdist.sampling.players import opponents_to_files
from tfdist.store.checkpoints import Checkpoint, StoredPolicy
from tfdist.store.finding import find_policy


def frozen_policies(
    config: Config, mapping: PolicyMapping, resumed: Checkpoint | None, warn: Warn
) -> dict[str, StoredPolicy]:
    """Loads the policies that act but do not learn, by name, from other runs or from a resumed run's own copies."""
    stored = (resumed.about["settings"].get("policies") or {}) if resumed and config.policies else {}
    found = {}
    for name, settings in config.policies.items():
        if not settings.frozen:
            continue
        is_kept = stored.get(name, {}).get("frozen") == str(settings.frozen)
        with naming_setting(f"policies.{name}.frozen"):
            checkpoint = resumed if resumed and is_kept else find_policy(settings.frozen, "served", warn)
            found[name] = checkpoint.best_match(name)
            theirs = found[name].program.spaces
            spaces = mapping.policies[name].spaces
            if not theirs.fits(without_parts(spaces, found[name].program.critic_only)):
                raise ConfigError(f"its policy is for {theirs}, but these agents have {spaces}")
    return found


def opponent_files(names: Sequence[str], env: EnvSpaces, key: str, warn: Warn) -> dict[str, bytes]:
    """Loads evaluation opponents, and returns them serialised for an evaluator.

    Each of `names` is "random", a run directory or a checkpoint. Error messages start with the setting's name, `key`.
    """
    opponents: dict[str, tuple[Programs, Snapshot] | None] = dict.fromkeys(names)
    for name in opponents.keys() - {"random"}:
        with naming_setting(key):
            if not os.path.exists(os.path.expanduser(name)):
                raise ConfigError(
                    f"{one_line(name)} does not exist; give `random`, the directory of a run, or a checkpoint"
                )
            checkpoint = find_policy(name, "served", warn)
            checkpoint.programs.mapping.require_policies_for(env)
        opponents[name] = (checkpoint.programs, checkpoint.snapshot)
    return opponents_to_files(opponents)


@contextlib.contextmanager
def naming_setting(key: str) -> Iterator[None]:
    """Puts the key of a setting before the message of a `ConfigError`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None
