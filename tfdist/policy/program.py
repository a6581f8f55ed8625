"""The acting graph that the chief hands out, with all that a process needs to run it without model code."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np

from tfdist.core.encoding import has_encoding
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.formats import ENCODED_PROGRAM_FORMAT, FORMAT, ONLY_POLICY, check_format
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.policy.mapping import PolicyMapping

Noise = tuple[tuple[str, int], ...]
"""The kind and the width of each group of columns in an acting graph's noise input."""

Head = Literal["policy", "squashed", "q_values", "dueling"]
"""The kind of a network's outputs: a distribution's parameters, with or without a tanh after it, or q-values."""


@dataclass(frozen=True)
class Graph:
    """A serialized TensorFlow function of `input_0`, `input_1`, ... and of `weight_i` for variable i of a snapshot."""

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
class OutputsGraph:
    """Maps `*observation[, state]` to `*parameters, value, epsilon`, for exports and the batched calls of `Policy`."""

    graph: Graph
    head: Head
    keys: tuple[tuple[str, ...], ...]
    """The names of each action leaf's parameters, such as `mean` and `log_std`."""
    has_value: bool
    """True if the network has a value output. Otherwise the graph's `value` is zeros."""

    def unpack(self, outputs: Sequence[np.ndarray]) -> tuple[list[dict[str, np.ndarray]], np.ndarray, float]:
        arrays = iter(outputs)
        return [{key: next(arrays) for key in keys} for keys in self.keys], outputs[-2], float(outputs[-1][0])

    def to_files(self) -> dict[str, bytes]:
        about = {"head": self.head, "keys": self.keys, "has_value": self.has_value}
        graph_files = {f"outputs_{name}": data for name, data in self.graph.to_files().items()}
        return {"outputs.json": json.dumps(about).encode(), **graph_files}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> OutputsGraph:
        about = json.loads(files["outputs.json"])
        graph = Graph.from_files(files_under(files, "outputs_"))
        return cls(graph, about["head"], tuple(map(tuple, about["keys"])), about["has_value"])


@dataclass(frozen=True)
class Architecture:
    """The settings that rebuild a snapshot's network, given the spaces and any model of the user's."""

    head: Head
    needs_value: bool
    is_default: bool
    hidden: tuple[int, ...] | None
    activation: str
    memory: str | None
    memory_size: int
    normalizes: bool
    revision: int
    batch_norm: bool = False

    @classmethod
    def from_json(cls, data: bytes) -> Architecture:
        stored = json.loads(data)
        read = cls(**{name: stored[name] for name in cls.__dataclass_fields__})
        return read if read.hidden is None else replace(read, hidden=tuple(read.hidden))


@dataclass(frozen=True)
class Program:
    """A policy's acting graph, with all that a process needs to run it without the model's code.

    The graph maps `*frame, noise[, state]` to `*actions, *env_actions, log_probs[, state]`, in batches. It draws no
    random numbers itself, so a seed fixes its actions on any engine, and zero noise is greedy.
    """

    spaces: Spaces
    noise: Noise
    state_size: int
    graph: Graph
    outputs_graph: OutputsGraph | None = None
    """The graph of the network's outputs. Workers, agents, release 0.1 and recurrent policies of 0.2 have None."""
    architecture: Architecture | None = None
    requires_masks: bool = False
    """True if a `Policy` refuses to act without a mask. A checkpoint of release 0.1 or 0.2 has False."""
    samples: bool = False
    """True if the policy samples its actions by default, and False if it takes the likeliest."""

    @property
    def engine(self) -> str:
        return "litert" if self.graph.litert else "tensorflow"

    def to_files(self) -> dict[str, bytes]:
        """Returns the files that workers and live agents need, by name."""
        about = {"format": FORMAT, "spaces": self.spaces.to_json(), "noise": self.noise, "state_size": self.state_size}
        if has_encoding(self.spaces.observation.space) or has_encoding(self.spaces.action.space):
            about["format"] = ENCODED_PROGRAM_FORMAT
        if self.requires_masks:
            about["requires_masks"] = True
        if self.samples:
            about["samples"] = True
        return {"program.json": json.dumps(about).encode(), **self.graph.to_files()}

    def to_checkpoint_files(self) -> dict[str, bytes]:
        files = self.to_files()
        if self.outputs_graph:
            files |= self.outputs_graph.to_files()
        if self.architecture:
            files["architecture.json"] = json.dumps(asdict(self.architecture)).encode()
        return files

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Program:
        about = json.loads(files["program.json"])
        check_format(about["format"], "the policy", ENCODED_PROGRAM_FORMAT)
        noise = tuple((kind, width) for kind, width in about["noise"])
        outputs_graph = OutputsGraph.from_files(files) if "outputs.json" in files else None
        architecture = Architecture.from_json(files["architecture.json"]) if "architecture.json" in files else None
        spaces = Spaces.from_json(about["spaces"])
        graph = Graph.from_files(files)
        requires_masks = about.get("requires_masks", False)
        samples = about.get("samples", False)
        return cls(spaces, noise, about["state_size"], graph, outputs_graph, architecture, requires_masks, samples)


@dataclass(frozen=True)
class Programs:
    """One acting graph for each policy of a run. All of the policies share one version and one snapshot."""

    mapping: PolicyMapping
    by_policy: Mapping[str, Program]

    @classmethod
    def of_one(cls, program: Program) -> Programs:
        return cls(PolicyMapping.default(EnvSpaces.of_one(program.spaces)), {ONLY_POLICY: program})

    @property
    def engine(self) -> str:
        return " and ".join(sorted({program.engine for program in self.by_policy.values()}))

    @property
    def samples(self) -> bool:
        """True if the policies sample their actions by default, and false if they take the likeliest."""
        return any(program.samples for program in self.by_policy.values())

    def in_mode(self, deterministic: bool) -> Programs:
        """Returns the same programs, set to take the likeliest actions by default, or else to sample."""
        by_policy = {name: replace(program, samples=not deterministic) for name, program in self.by_policy.items()}
        return Programs(self.mapping, by_policy)

    def one(self, policy: str, snapshot: Snapshot) -> tuple[Program, Snapshot]:
        """Returns the program of one policy, and that policy's part of the run's snapshot."""
        return self.by_policy[policy], snapshot.part(self.mapping.prefix(policy))

    def to_files(self, files_of: Callable[[Program], dict[str, bytes]] = Program.to_files) -> dict[str, bytes]:
        if not self.mapping.env.is_game:
            return files_of(self.by_policy[ONLY_POLICY])
        files = {"cast.json": json.dumps(self.mapping.to_json()).encode()}
        for name, program in self.by_policy.items():
            files |= {f"policies/{name}/{file}": data for file, data in files_of(program).items()}
        return files

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Programs:
        if "cast.json" not in files:
            return cls.of_one(Program.from_files(files))
        mapping = PolicyMapping.from_json(json.loads(files["cast.json"]))
        programs = {name: Program.from_files(files_under(files, f"policies/{name}/")) for name in mapping.policies}
        return cls(mapping, programs)


def files_under(files: Mapping[str, bytes], prefix: str) -> dict[str, bytes]:
    """Returns the files whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): data for name, data in files.items() if name.startswith(prefix)}


def draw_noise(noise: Noise, generator: np.random.Generator | None, steps: int, ranks: np.ndarray) -> np.ndarray:
    """Returns an acting graph's noise as `[steps, envs, columns]`. `ranks` places each env of a run from 0 to 1."""
    drawn = np.zeros((steps, len(ranks), sum(width for _, width in noise)), np.float32)
    column = 0
    for kind, width in noise if generator else ():
        part = drawn[..., column : column + width]
        part[...] = ranks[:, None] if kind == "rank" else getattr(generator, _METHODS[kind])(size=part.shape)
        column += width
    return drawn


_METHODS = {"gumbel": "gumbel", "logistic": "logistic", "normal": "standard_normal", "uniform": "random"}
