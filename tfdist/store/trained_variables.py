"""Records which variables each of a user's optimizers trains, so that a resume can build it for the same ones."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.store.trackables import is_object_graph, parts_with_state
from tfdist.store.tracked import build_optimizer, variables_of

if TYPE_CHECKING:
    from tfdist.policy.user_models import Variable


@dataclass
class TrainedVariables:
    """A tracked object whose state is, for each Keras 3 optimizer in `tracked`, the names of its variables.

    Keras builds an optimizer at its first step, so a script that starts again has unbuilt ones. Restore this object
    before them. An optimizer is left out if one of its variables is neither the policies' nor tracked.
    """

    tracked: Mapping[str, Any]
    of_policies: Sequence[Variable]

    def state(self) -> dict[str, np.ndarray]:
        optimizers, variables = self._find()
        names = {id(variable): name for name, variable in variables.items()}
        state = {}
        for name, optimizer in optimizers.items():
            trained = [names.get(id(variable)) for variable in getattr(optimizer, "_trainable_variables", ())]
            if trained and all(trained):
                state[name] = np.frombuffer(json.dumps(trained).encode(), np.uint8)
        return state

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        optimizers, variables = self._find()
        for name in state.keys() & optimizers.keys():
            trained = json.loads(state[name].tobytes())
            if not getattr(optimizers[name], "built", True) and variables.keys() >= set(trained):
                build_optimizer(optimizers[name], [variables[one] for one in trained])

    def _find(self) -> tuple[dict[str, Any], dict[str, Variable]]:
        """Returns the optimizers, and the variables that they may train, by names that are the same at each start."""
        parts: dict[str, Any] = {}
        for name, value in self.tracked.items():
            inside = parts_with_state(value) if is_object_graph(value) else {"": value}
            parts |= {f"{name}/{path}": part for path, part in inside.items()}
        optimizers = {name: part for name, part in parts.items() if hasattr(part, "apply_gradients")}
        groups = {name: variables_of(part) or [] for name, part in parts.items() if name not in optimizers}
        variables = {
            f"{name}/{position}": variable
            for name, group in {**groups, "policies": self.of_policies}.items()
            for position, variable in enumerate(group)
        }
        return optimizers, variables
