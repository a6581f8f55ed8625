"""The acting graph that the chief hands out, with all that a process needs to run it without model code."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tfdist.envs.spaces import ArraySpec, Spaces
from tfdist.policy.formats import FORMAT, check_format

Noise = tuple[tuple[str, int], ...]
"""The columns of the graph's noise input: each run's kind, and its width."""


@dataclass(frozen=True)
class Graph:
    """A function of `input_0`, `input_1`, ... and of `weight_i` for some variables i of a snapshot."""

    graph_def: bytes
    inputs: int
    outputs: int
    weights: tuple[int, ...]
    litert: bytes = b""
    """The same function as a LiteRT model, if that is the engine to use."""

    @property
    def input_names(self) -> list[str]:
        return [f"input_{i}" for i in range(self.inputs)]

    @property
    def weight_names(self) -> list[str]:
        return [f"weight_{i}" for i in self.weights]

    @property
    def output_names(self) -> list[str]:
        return [f"output_{i}" for i in range(self.outputs)]

    def to_files(self) -> dict[str, bytes]:
        shape = {"inputs": self.inputs, "outputs": self.outputs, "weights": self.weights}
        return {"graph.json": json.dumps(shape).encode(), "graph.pb": self.graph_def, "graph.tflite": self.litert}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Graph:
        shape = json.loads(files["graph.json"])
        return cls(files["graph.pb"], shape["inputs"], shape["outputs"], tuple(shape["weights"]), files["graph.tflite"])


@dataclass(frozen=True, eq=False)
class Function:
    """A graph that workers run on their experience and a vector of arguments, such as a loss and its gradient."""

    id: str
    graph: Graph
    outputs: Sequence[ArraySpec]


@dataclass(frozen=True)
class Program:
    """The graph maps `*frame, noise[, state]` to `*actions, *env_actions, log_probs[, state]`, in batches.

    It draws no random numbers itself, so a seed fixes its actions on any engine, and zero noise is greedy.
    """

    spaces: Spaces
    noise: Noise
    state_size: int
    graph: Graph

    @property
    def engine(self) -> str:
        return "litert" if self.graph.litert else "tensorflow"

    def to_files(self) -> dict[str, bytes]:
        about = {"format": FORMAT, "spaces": self.spaces.to_json(), "noise": self.noise, "state_size": self.state_size}
        return {"program.json": json.dumps(about).encode(), **self.graph.to_files()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Program:
        about = json.loads(files["program.json"])
        check_format(about["format"], "the policy")
        noise = tuple((kind, width) for kind, width in about["noise"])
        return cls(Spaces.from_json(about["spaces"]), noise, about["state_size"], Graph.from_files(files))


def draw_noise(noise: Noise, generator: np.random.Generator | None, steps: int, ranks: np.ndarray) -> np.ndarray:
    """Returns `[steps, envs, columns]`. `ranks` places each env between 0 and 1 among all of a run's envs."""
    drawn = np.zeros((steps, len(ranks), sum(width for _, width in noise)), np.float32)
    column = 0
    for kind, width in noise if generator else ():
        part = drawn[..., column : column + width]
        part[...] = ranks[:, None] if kind == "rank" else getattr(generator, _METHODS[kind])(size=part.shape)
        column += width
    return drawn


_METHODS = {"gumbel": "gumbel", "logistic": "logistic", "normal": "standard_normal", "uniform": "random"}
