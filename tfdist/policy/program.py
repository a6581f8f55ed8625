"""Holds a policy as serialized TensorFlow graphs, which any process can run to choose actions without model code."""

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
from tfdist.policy.mapping import PolicyMapping, PolicySpec

Noise = tuple[tuple[str, int], ...]
"""The layout of a policy graph's random input: the distribution's name and the width of each group of columns."""

Head = Literal["policy", "squashed", "q_values", "dueling"]
"""The kind of a network's outputs: a distribution's parameters, with or without a tanh after it, or q-values."""
Q_HEADS = ("q_values", "dueling")


@dataclass(frozen=True)
class Graph:
    """A serialized TensorFlow function. It takes the network's weights as inputs (`weight_i`), beside its `input_i`."""

    graph_def: bytes
    inputs: int
    outputs: int
    weights: tuple[int, ...]
    litert: bytes = b""
    """The graph converted to a LiteRT (TensorFlow Lite) model, or empty if TensorFlow is to run it."""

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
    """A graph from observations to the action distribution's parameters, the value and the exploration epsilon."""

    graph: Graph
    head: Head
    keys: tuple[tuple[str, ...], ...]
    """For each part of the action space, the names of its distribution's parameters, such as `mean` and `log_std`.
    Q-values are one part, for the whole action."""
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
    """The settings that are needed to rebuild a saved policy's network, beside its spaces and any user's model."""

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
    """A serialized graph that chooses a policy's actions, with all that a process needs to run it without model code.

    It maps batches of `*observation[, mask], noise[, state]` to `*actions, *env_actions, log_probs[, state]`. It draws
    no random numbers itself, so a seed fixes its actions on any engine, and zero noise is greedy.
    """

    spaces: Spaces
    noise: Noise
    state_size: int
    graph: Graph
    outputs_graph: OutputsGraph | None = None
    """The graph that computes action probabilities and values, which acting does not need.

    It is None in workers and live agents, and in policies that release 0.1 saved, or 0.2 if they are recurrent.
    """
    architecture: Architecture | None = None
    requires_masks: bool = False
    """True if the policy refuses to act without an action mask. It is False in checkpoints of tfdist 0.1 and 0.2."""
    samples: bool = False
    """True if the policy samples its actions by default, and False if it takes the likeliest."""
    critic_only: tuple[str, ...] = ()
    """The keys of the parts of its env's observation that the policy does not take, and that `spaces` lacks."""
    full_spaces: Spaces | None = None
    """The env's spaces, including the observation's parts that only critics see. None if there are no such parts."""

    @property
    def engine(self) -> str:
        return "litert" if self.graph.litert else "tensorflow"

    def to_files(self) -> dict[str, bytes]:
        """Serializes the policy's graph and spaces for workers and live agents, as bytes by file name."""
        about = {"format": FORMAT, "spaces": self.spaces.to_json(), "noise": self.noise, "state_size": self.state_size}
        observation = self.spaces.observation
        if observation.sets or has_encoding(observation.space) or has_encoding(self.spaces.action.space):
            about["format"] = ENCODED_PROGRAM_FORMAT
        if self.requires_masks:
            about["requires_masks"] = True
        if self.samples:
            about["samples"] = True
        if self.full_spaces:
            about |= {"critic_only": self.critic_only, "full_spaces": self.full_spaces.to_json()}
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
        return cls(
            spaces=Spaces.from_json(about["spaces"]),
            noise=tuple((kind, width) for kind, width in about["noise"]),
            state_size=about["state_size"],
            graph=Graph.from_files(files),
            outputs_graph=OutputsGraph.from_files(files) if "outputs.json" in files else None,
            architecture=Architecture.from_json(files["architecture.json"]) if "architecture.json" in files else None,
            requires_masks=about.get("requires_masks", False),
            samples=about.get("samples", False),
            critic_only=tuple(about.get("critic_only", ())),
            full_spaces=Spaces.from_json(about["full_spaces"]) if "full_spaces" in about else None,
        )


@dataclass(frozen=True)
class Programs:
    """The serialized graphs that choose actions, one for each policy of a run. Their weights are versioned together."""

    mapping: PolicyMapping
    by_policy: Mapping[str, Program]

    @classmethod
    def of_one(cls, program: Program) -> Programs:
        policy = PolicySpec(program.full_spaces or program.spaces, critic_only=program.critic_only)
        return cls(PolicyMapping(EnvSpaces.of_one(policy.spaces), {ONLY_POLICY: policy}), {ONLY_POLICY: program})

    @property
    def engine(self) -> str:
        return " and ".join(sorted({program.engine for program in self.by_policy.values()}))

    @property
    def samples(self) -> bool:
        """True if the policies sample their actions by default, and false if they take the likeliest."""
        return any(program.samples for program in self.by_policy.values())

    def in_mode(self, deterministic: bool) -> Programs:
        """Returns a copy whose policies by default act greedily if `deterministic` is true, and otherwise sample."""
        by_policy = {name: replace(program, samples=not deterministic) for name, program in self.by_policy.items()}
        return Programs(self.mapping, by_policy)

    def one(self, policy: str, snapshot: Snapshot) -> tuple[Program, Snapshot]:
        """Returns the named policy's serialized graph, and that policy's own weights out of the run's `snapshot`."""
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
    """Draws the random numbers with which a policy's graph samples actions, as `[steps, envs, width]`.

    `noise` lists the kinds and widths to draw. `ranks` places each env among the run's envs, from 0 to 1. If
    `generator` is None, the result is all zeros, which makes the policy act greedily.
    """
    drawn = np.zeros((steps, len(ranks), sum(width for _, width in noise)), np.float32)
    column = 0
    for kind, width in noise if generator else ():
        part = drawn[..., column : column + width]
        part[...] = ranks[:, None] if kind == "rank" else getattr(generator, _METHODS[kind])(size=part.shape)
        column += width
    return drawn


_METHODS = {"gumbel": "gumbel", "logistic": "logistic", "normal": "standard_normal", "uniform": "random"}
