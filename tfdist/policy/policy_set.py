"""The policies of a run on an env with several agents. They share one version, and one snapshot."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

from tfdist.config.policies import ONLY_POLICY
from tfdist.config.values import suggestion
from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.envs.multiagent.cast import Cast
from tfdist.envs.multiagent.roster import Roster
from tfdist.policy.policy import Policy
from tfdist.policy.program import Program


@dataclass(frozen=True)
class PolicySet:
    """It is to such a run what a `Program` is to any other."""

    cast: Cast
    programs: Mapping[str, Program]

    @property
    def spaces(self) -> Roster:
        return self.cast.roster

    @property
    def engine(self) -> str:
        return " and ".join(sorted({program.engine for program in self.programs.values()}))

    @property
    def samples(self) -> bool:
        return any(program.samples for program in self.programs.values())

    @property
    def learning_programs(self) -> dict[str, Program]:
        return {name: self.programs[name] for name in self.cast.learners}

    def to_files(self) -> dict[str, bytes]:
        return self._files(Program.to_files)

    def to_checkpoint_files(self) -> dict[str, bytes]:
        return self._files(Program.to_checkpoint_files)

    def _files(self, files_of: Callable[[Program], Mapping[str, bytes]]) -> dict[str, bytes]:
        files = {"cast.json": json.dumps(self.cast.to_json()).encode()}
        for name, program in self.programs.items():
            files |= {f"policies/{name}/{file}": data for file, data in files_of(program).items()}
        return files


AnyProgram: TypeAlias = Program | PolicySet


def read_program(files: Mapping[str, bytes]) -> AnyProgram:
    if "cast.json" not in files:
        return Program.from_files(files)
    cast = Cast.from_json(json.loads(files["cast.json"]))
    return PolicySet(cast, {name: Program.from_files(files_under(files, f"policies/{name}/")) for name in cast.roles})


def in_mode(program: AnyProgram, deterministic: bool) -> AnyProgram:
    """Returns the same program, for policies whose mode is to be greedy, or else to sample."""
    if isinstance(program, Program):
        return replace(program, samples=not deterministic)
    return PolicySet(
        program.cast, {name: replace(own, samples=not deterministic) for name, own in program.programs.items()}
    )


def files_under(files: Mapping[str, bytes], folder: str) -> dict[str, bytes]:
    return {name.removeprefix(folder): data for name, data in files.items() if name.startswith(folder)}


def split(program: AnyProgram, snapshot: Snapshot) -> dict[str, tuple[Program, Snapshot]]:
    """Each policy by itself."""
    if isinstance(program, Program):
        return {ONLY_POLICY: (program, snapshot)}
    return {name: (own, snapshot.part(name)) for name, own in program.programs.items()}


def policy_name(program: AnyProgram, wanted: str | None, how: str) -> str:
    """With none `wanted`, the only one that learns. `how` tells the user how to name one, with {} for the name."""
    names = [ONLY_POLICY] if isinstance(program, Program) else list(program.programs)
    learners = names if isinstance(program, Program) else program.cast.learners
    if wanted is None and len(learners) > 1:
        raise ConfigError(f"the run has the policies {', '.join(names)}; name one, as in {how.format(learners[0])}")
    if wanted is not None and wanted not in names:
        raise ConfigError(f"the run has no policy {wanted!r:.80}; {suggestion(str(wanted), names)}")
    return learners[0] if wanted is None else wanted


def policy_fields(program: AnyProgram, snapshot: Snapshot) -> dict[str, Any]:
    """`policy` and `policies`, as a `Result` and an `Evaluation` hold them."""
    policies = {name: Policy(*pair) for name, pair in split(program, snapshot).items()}
    try:
        return {"policy": policies[policy_name(program, None, ".policies[{!r}]")], "policies": policies}
    except ConfigError as error:
        return {"policy": _RefusedPolicy(str(error)), "policies": policies}


def refused_policy_fields(reason: str) -> dict[str, Any]:
    """Returns the same fields for a run that has no policy to give. Any use of them raises `reason`."""
    return {"policy": _RefusedPolicy(reason), "policies": {ONLY_POLICY: _RefusedPolicy(reason)}}


class _RefusedPolicy(Policy):
    """Stands in for a policy that cannot be given. Any use of it raises an error that says what to do."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else ConfigError(self._message)
