"""A trained policy that acts on one observation or on a batch, with no model code."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium.spaces import Box, Space

from tfdist.core.encoding import TableRow, with_names, with_positions
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.sets import without_padding
from tfdist.core.snapshot import Snapshot
from tfdist.envs.info import find_mask
from tfdist.policy.batches import as_config_error, missing_mask, read_actions, read_frames, read_observations
from tfdist.policy.engines import Runner, TensorFlowEngine
from tfdist.policy.likelihoods import ActionLikelihoods, EpsilonGreedyLikelihoods
from tfdist.policy.program import Q_HEADS, Graph, OutputsGraph, Program, Programs, draw_noise

_MOST_ROWS = 4096
_MOST_BYTES = 2**23
"""A batch with more bytes than this runs in pieces, which bounds the memory for the network's activations."""


class Policy:
    """A trained policy with fixed weights. It takes raw observations, returns env actions, and is thread-safe.

    policy = tfdist.load_policy("runs/cartpole")
    action = policy.act(observation)

    The policy acts as its run's evaluation did: greedily, or by sampling if that scored better or the run was
    self-play. To choose, pass `deterministic`.

    A batch is an array with a leading axis, such arrays nested as the space is, or a list of single values. In a
    batch, a `Sequence` is a list of sets.

    A policy from a table with text, times or missing values takes a mapping by column name, or a table as a batch.
    """

    def __init__(self, program: Program, snapshot: Snapshot) -> None:
        self._program = program
        self._snapshot = snapshot
        self._runner: Runner | None = None  # made at first use: most evaluations' policies never act
        self._batch_engines: dict[Graph, TensorFlowEngine] = {}
        self._generator = np.random.default_rng()
        self._lock = threading.Lock()

    @property
    def version(self) -> int:
        """The number of updates that the run had published when these weights were taken."""
        return self._snapshot.version

    @property
    def observation_space(self) -> Space:
        return without_padding(self._program.spaces.observation.space)

    @property
    def action_space(self) -> Space:
        return self._program.spaces.action.space

    def act(self, observation: Nest, *, mask: Nest = None, deterministic: bool | None = None) -> Nest:
        """Returns the action for one observation. If the env has masks, `mask` must be true for each legal action."""
        if self._program.state_size:
            raise ConfigError("this policy is recurrent, so act through policy.actor(), which holds its state")
        return self._act(observation, mask, deterministic, None)[0]

    def actor(self) -> Actor:
        """Returns an `Actor`, which plays one episode after another and holds a recurrent policy's state."""
        return Actor(self)

    def act_batch(self, observations: Nest, *, masks: Nest = None, deterministic: bool | None = None) -> Nest:
        """Returns the env actions for N observations: `[N, ...]` for each part of the action space.

        actions = policy.act_batch(np.stack(observations))
        """
        self._refuse_recurrent("act_batch")
        spaces = self._program.spaces
        frames = self._frames(observations, masks)
        with self._lock:
            generator = self._generator_for(deterministic)
            noise = draw_noise(self._program.noise, generator, 1, np.zeros(len(frames[0])))[0]
        leaves = len(spaces.action.leaves)
        outputs = self._run_batch(self._program.graph, [*frames, noise])
        return with_names(self.action_space, spaces.action.nest(spaces.env_actions(outputs[leaves : 2 * leaves])))

    def probabilities(self, observations: Nest, *, masks: Nest = None) -> Nest:
        """Returns the chance of each choice when the policy samples: `[N, n]` for `Discrete(n)`, and 0 where masked.

        A MultiDiscrete's choices follow one another in a row. For a MultiBinary, it is each flag's chance of 1. A
        nested action space gives a nest, with None for each Box.

        chance_of_left = policy.probabilities(observations)[:, 0]
        """
        layout = self._program.spaces.action
        if all(isinstance(leaf.space, Box) for leaf in layout.leaves):
            raise ConfigError(
                "this policy's actions are continuous, so it has no probabilities of choices. For the density of "
                "given actions, use log_prob(observations, actions)."
            )
        graph = self._outputs_graph("probabilities")
        frames = self._frames(observations, masks)
        return layout.nest(self._likelihoods(graph, frames).probabilities())

    def log_prob(self, observations: Nest, actions: Nest, *, masks: Nest = None) -> np.ndarray:
        """Returns the log-probability of each env action, as `[N]`: a log-density for a Box, and -inf if masked.

        ratios = np.exp(new.log_prob(observations, actions) - old.log_prob(observations, actions))
        """
        graph = self._outputs_graph("log_prob")
        frames = self._frames(observations, masks)
        with as_config_error():
            actions = with_positions(self.action_space, actions)
        flat_actions = read_actions(self._program.spaces, actions, len(frames[0]))
        return self._likelihoods(graph, frames).log_prob(flat_actions)

    def values(self, observations: Nest) -> np.ndarray:
        """Returns the value of each observation, as `[N]`, or for DQN the q-value of each action, as `[N, n]`.

        worst = observations[policy.values(observations).argmin()]
        """
        graph = self._outputs_graph("values")
        if not graph.has_value and ("q_values",) not in graph.keys:
            raise ConfigError(
                "this policy has no values: its model has no `value` or `q_values` output, and critics such as "
                "those of SAC, CrossQ and critic_only are not part of a policy. act_batch and log_prob work."
            )
        frames = read_observations(self._program.spaces, self._encoded(observations))
        parameters, value, _ = graph.unpack(self._run_batch(graph.graph, frames))
        return parameters[0].get("q_values", value)

    def _generator_for(self, deterministic: bool | None) -> np.random.Generator | None:
        samples = self._program.samples if deterministic is None else not deterministic
        return self._generator if samples else None

    def _frames(self, observations: Nest, masks: Nest) -> list[np.ndarray]:
        return read_frames(self._program.spaces, self._encoded(observations), masks, self._program.requires_masks)

    def _encoded(self, observations: Nest) -> Nest:
        space = self.observation_space
        with as_config_error():
            return space.encode_batch(observations) if isinstance(space, TableRow) else observations

    def _likelihoods(
        self, graph: OutputsGraph, frames: Sequence[np.ndarray]
    ) -> ActionLikelihoods | EpsilonGreedyLikelihoods:
        spaces = self._program.spaces
        parameters, _, epsilon = graph.unpack(self._run_batch(graph.graph, frames[: len(spaces.observation.leaves)]))
        masks = spaces.split(frames)[1]
        if graph.head in Q_HEADS:
            return EpsilonGreedyLikelihoods(spaces.action, parameters[0]["q_values"], masks, epsilon)
        return ActionLikelihoods(spaces.action, graph.head, parameters, masks)

    def _refuse_recurrent(self, method: str) -> None:
        if self._program.state_size:
            raise ConfigError(
                f"this policy is recurrent, and {method} takes no state. Act through policy.actor(), or use "
                "tfdist.load_model(run), which takes a batch of observations and their state."
            )

    def _outputs_graph(self, method: str) -> OutputsGraph:
        self._refuse_recurrent(method)
        if self._program.outputs_graph is None:
            raise ConfigError(
                f"{method} needs a graph that this checkpoint lacks, because tfdist 0.1 or a live agent wrote it. act "
                "and act_batch work, and tfdist.load_model(run) gives the network's logits and values. A run that is "
                "resumed stores the graph from then on."
            )
        return self._program.outputs_graph

    def _run_batch(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs a graph on a batch of any size. It uses TensorFlow, because LiteRT is set up for one size."""
        rows = max(min(_MOST_BYTES // max(self._program.spaces.frame_bytes, 1), _MOST_ROWS), 1)
        with self._lock:
            if graph not in self._batch_engines:
                self._batch_engines[graph] = TensorFlowEngine(graph)
                self._batch_engines[graph].load(self._snapshot.weights)
            engine = self._batch_engines[graph]
            pieces = [engine.run([array[at : at + rows] for array in inputs]) for at in range(0, len(inputs[0]), rows)]
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def _act(
        self, observation: Nest, mask: Nest, deterministic: bool | None, state: np.ndarray | None
    ) -> tuple[Nest, np.ndarray | None]:
        spaces = self._program.spaces
        if mask is not None and not spaces.masked:
            raise ConfigError("this policy was trained without action masks, so it cannot take one")
        if isinstance(space := spaces.observation.space, TableRow):
            with as_config_error():
                observation = space.encode_one(observation)
        if mask is None:
            mask = find_mask(observation, None, None)
        if mask is None and self._program.requires_masks:
            raise missing_mask("mask")
        with as_config_error():
            frame = spaces.frame(observation, mask)
        with self._lock:
            if self._runner is None:
                self._runner = Runner(self._program, 1)
                self._runner.load(self._snapshot)
            noise = self._runner.noise(self._generator_for(deterministic), 1)[0]
            decisions = self._runner.act([array[None] for array in frame], state, noise)
        action = spaces.action.nest([array[0] for array in decisions.env_actions])
        return with_names(spaces.action.space, action), decisions.state


class Actor:
    """Plays episodes with a policy that may be recurrent. Call `reset` before each episode, and `act` at each step."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.reset()

    def reset(self) -> None:
        size = self._policy._program.state_size
        self._state = np.zeros((1, size), np.float32) if size else None

    def act(self, observation: Nest, *, mask: Nest = None, deterministic: bool | None = None) -> Nest:
        action, self._state = self._policy._act(observation, mask, deterministic, self._state)
        return action


class _RefusedPolicy(Policy):
    """A placeholder for a result's policy when it has none, or several. Any use raises an error that explains why."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else ConfigError(self._message)


def policy_fields(programs: Programs, snapshot: Snapshot) -> dict[str, Any]:
    """Returns the `policy` and `policies` fields of a `Result` or an `Evaluation`, as a dict.

    Each `Policy` is built from its serialized graph in `programs` and its weights in `snapshot`.
    """
    policies = {name: Policy(*programs.one(name, snapshot)) for name in programs.by_policy}
    try:
        return {"policy": policies[programs.mapping.select(None, ".policies[{!r}]")], "policies": policies}
    except ConfigError as error:
        return {"policy": _RefusedPolicy(str(error)), "policies": policies}


def refused_policy_fields(reason: str) -> dict[str, Any]:
    """Returns placeholders for a result's `policy` and `policies`, which raise ConfigError(reason) when used."""
    return {"policy": _RefusedPolicy(reason), "policies": {ONLY_POLICY: _RefusedPolicy(reason)}}
