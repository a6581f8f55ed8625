"""Builds a policy's exported function, from ops that LiteRT and ONNX have, and writes it in the chosen format."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, MultiBinary

from tfdist.core.encoding import NamedChoices, TableRow
from tfdist.core.errors import ConfigError
from tfdist.core.quiet import silenced
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Layout, Leaf, tensor_names
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.comparing import random_observations
from tfdist.policy.conversion import import_graph, litert_reason, to_litert
from tfdist.policy.epsilon_greedy import QValues
from tfdist.policy.program import Q_HEADS, Noise, OutputsGraph, Program
from tfdist.store.files import explaining, replacing
from tfdist.tools import export_onnx
from tfdist.tools.export_table import TableInputs, has_text_names, named_action

_SMALLEST_UNIFORM = 2.0**-24


class _Exported(tf.Module):
    """The TensorFlow module that is exported: it maps a batch of observations to actions, both as named tensors."""

    def __init__(self, program: Program, snapshot: Snapshot, has_strings: bool) -> None:
        """Traces the policy's function. Without `has_strings`, categories and action names are integer codes."""
        super().__init__()
        spaces = program.spaces
        observed = tensor_names("observation", spaces.observation.leaves)
        acted = tensor_names("action", spaces.action.leaves)
        has_choices = not all(isinstance(leaf.space, Box) for leaf in spaces.action.leaves)
        outputs_graph = program.outputs_graph if has_choices else None
        graphs = [program.graph, *([outputs_graph.graph] if outputs_graph else [])]
        used = sorted({i for graph in graphs for i in graph.weights})
        self.weights = [tf.Variable(snapshot.weights[i], trainable=False) for i in used]
        functions = [import_graph(graph) for graph in graphs]
        width = sum(width for _, width in program.noise)
        inside = [i for i, leaf in enumerate(spaces.observation.leaves) if leaf.path[:1] == ("action_mask",)]
        chosen = spaces.observation.chosen_set
        if any(one.whole.path == ("action_mask",) for one in spaces.observation.sets):
            inside = []
        mask_is_inside = sum(spaces.observation.leaves[i].size for i in inside) == spaces.mask_size
        names = [*observed, *["action_mask"] * (spaces.has_own_masks and not mask_is_inside)]
        specs = [
            tf.TensorSpec([None, *s.shape], s.dtype, name) for name, s in zip(names, spaces.frame_specs, strict=False)
        ]
        space = spaces.observation.space
        table = TableInputs(space, has_strings) if isinstance(space, TableRow) else None
        if table:
            specs[: len(observed)] = table.specs
        specs += [tf.TensorSpec([None, program.state_size], name="state")] if program.state_size else []
        specs += [tf.TensorSpec([None, width], name="noise")] if program.samples else []

        def act(**given: tf.Tensor) -> dict[str, tf.Tensor]:
            weights = dict(zip(used, map(tf.convert_to_tensor, self.weights), strict=True))
            if table:
                given |= dict(zip(observed, spaces.observation.flatten(table.encode(given)), strict=True))
            frame = [given[name] for name in names]
            rows = tf.shape(frame[0])[0]
            if spaces.has_own_masks and mask_is_inside:
                frame.append(
                    tf.concat([tf.reshape(tf.cast(frame[i], tf.float32), [rows, -1]) for i in inside], -1) != 0
                )
            if chosen:
                present = frame[chosen.mask_position]
                frame[len(observed) :] = [present & frame[-1] if spaces.has_own_masks else present]
            state = [given["state"]] if program.state_size else []
            noise = _noise_from_uniform(program.noise, given["noise"]) if program.samples else tf.zeros([rows, width])
            outputs = functions[0](*frame, noise, *state, *(weights[i] for i in program.graph.weights))
            actions = zip(acted, spaces.action.leaves, outputs[len(acted) :], strict=False)
            named = {name: _env_action(leaf, action, has_strings) for name, leaf, action in actions}
            if state:
                named["state"] = outputs[-1]
            if outputs_graph:
                own_weights = (weights[i] for i in outputs_graph.graph.weights)
                parameters = functions[1](*frame[: len(observed)], *state, *own_weights)
                named |= _probabilities(spaces.action, outputs_graph, parameters, frame[-1] if spaces.masked else None)
            return named

        self.specs = tuple(specs)
        self.table = table
        self.act = tf.function(act, autograph=False)
        self.signature = self.act.get_concrete_function(**{spec.name: spec for spec in specs})


def _env_action(leaf: Leaf, action: tf.Tensor, has_strings: bool) -> tf.Tensor:
    if isinstance(leaf.space, NamedChoices):
        return named_action(leaf.space, action, has_strings)
    if isinstance(leaf.space, Box) and leaf.space.dtype == np.float64:
        # The graph clips to bounds that float32 may have rounded outwards, and LiteRT has no float64 arithmetic.
        action = tf.minimum(tf.maximum(action, _inside(leaf.space.low, +1)), _inside(leaf.space.high, -1))
    return tf.cast(action, leaf.space.dtype)


def _inside(bound: np.ndarray, inwards: int) -> np.ndarray:
    """Returns a bound as float32, rounded towards the inside of the Box. `inwards` is +1 for a low bound."""
    rounded = np.clip(bound, *np.float64(np.finfo(np.float32).max) * np.array([-1, 1])).astype(np.float32)
    return np.where((bound - rounded) * inwards > 0, np.nextafter(rounded, np.float32(inwards * np.inf)), rounded)


def _noise_from_uniform(noise: Noise, uniform: tf.Tensor) -> tf.Tensor:
    """Turns uniform `[N, columns]` numbers into the Gumbel, normal or other noise with which a policy samples."""
    uniform = tf.minimum(tf.maximum(uniform, _SMALLEST_UNIFORM), 1 - _SMALLEST_UNIFORM)
    parts = tf.split(uniform, [width for _, width in noise], -1)
    return tf.concat([_QUANTILES[kind](part) for (kind, _), part in zip(noise, parts, strict=True)], -1)


def _normal_quantile(uniform: tf.Tensor) -> tf.Tensor:
    """Returns normal quantiles to within 0.00045, by Abramowitz and Stegun's formula 26.2.23."""
    t = tf.sqrt(-2 * tf.math.log(tf.minimum(uniform, 1 - uniform)))
    size = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return (tf.cast(uniform > 0.5, tf.float32) - tf.cast(uniform < 0.5, tf.float32)) * size


_QUANTILES = {
    "gumbel": lambda uniform: -tf.math.log(-tf.math.log(uniform)),
    "logistic": lambda uniform: tf.math.log(uniform / (1 - uniform)),
    "normal": _normal_quantile,
    "uniform": lambda uniform: uniform,
    "rank": tf.floor,  # zeros, in a form that LiteRT does not fold into a constant with one row
}


def _probabilities(
    actions: Layout, graph: OutputsGraph, outputs: Sequence[tf.Tensor], masks: tf.Tensor | None
) -> dict[str, tf.Tensor]:
    """Returns the probabilities of the discrete actions, by output name, from the network's `outputs` and masks."""
    if graph.head in Q_HEADS:
        return _epsilon_greedy(actions, outputs[0], masks, tf.expand_dims(outputs[-1], -1))
    found = {}
    tensors = iter(outputs)
    start = 0
    for name, leaf, keys in zip(tensor_names("probabilities", actions.leaves), actions.leaves, graph.keys, strict=True):
        given = {key: next(tensors) for key in keys}
        if isinstance(leaf.space, MultiBinary):
            found[name] = tf.reshape(tf.sigmoid(given["logits"]), [-1, *leaf.shape])
        elif leaf.choices:
            width = sum(leaf.choices)
            scores = given["logits"]
            legal = None if masks is None else masks[:, start : start + width]
            start += width
            if legal is not None:
                scores = tf.where(legal, scores, tf.float32.min / 2)
            found[name] = tf.concat([tf.nn.softmax(part) for part in tf.split(scores, list(leaf.choices), -1)], -1)
    return found


def _epsilon_greedy(
    actions: Layout, q_values: tf.Tensor, masks: tf.Tensor | None, epsilon: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns the probabilities with which a policy that acts on Q-values explores, by output name."""
    table = ChoiceTable(actions, q_values.shape[-1])
    chances = QValues(table, q_values, masks).probabilities(epsilon)
    found = {}
    for name, (leaf, options) in zip(tensor_names("probabilities", actions.leaves), table.option_slices(), strict=True):
        own = chances[:, options]
        found[name] = own if leaf.choices else tf.reshape(own[:, 1::2], [-1, *leaf.shape])
    return found


def write_export(program: Program, snapshot: Snapshot, out: Path, format: str) -> str:
    """Writes a policy to `out`, and returns a description of the export's inputs and outputs."""
    _refuse_overwrite(out, format)
    with explaining(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with silenced():
        module = _Exported(program, snapshot, has_strings=format != "onnx")
    inputs, outputs = module.signature.structured_input_signature[1], module.signature.structured_outputs
    texts: set[str] = set()
    if format == "onnx":
        leaves = program.spaces.action.leaves
        acted = zip(tensor_names("action", leaves), leaves, strict=True)
        names = {name: list(map(str, leaf.space.names)) for name, leaf in acted if has_text_names(leaf.space)}
        codes = module.table.category_codes if module.table else {}
        model = export_onnx.to_onnx(
            module.act, module.specs, _example(program, module.table, module.specs), codes, names
        )
        with replacing(out, private=False) as file:
            file.write(model)
        outputs = {export_onnx.output_name(name): tensor for name, tensor in outputs.items()}
        texts = {*codes, *names}
    elif format == "litert":
        _write_litert(module, out)
    else:
        _write_saved_model(module, out)
    shown = (
        ", ".join(f"{name} {'string' if name in texts else t.dtype.name}{list(t.shape)}" for name, t in side.items())
        for side in (inputs, outputs)
    )
    return " -> ".join(shown).replace("None", "N")


def _example(
    program: Program, table: TableInputs | None, specs: Sequence[tf.TensorSpec], rows: int = 32
) -> dict[str, np.ndarray]:
    """Returns random inputs, on which a converted model can be compared with the original."""
    generator = np.random.default_rng(0)
    arrays = table.example(rows, generator) if table else random_observations(program.spaces, rows, generator)
    arrays += [np.ones((rows, *spec.shape[1:]), spec.dtype.as_numpy_dtype) for spec in specs[len(arrays) :]]
    if program.samples:
        arrays[-1] = np.random.default_rng(1).random(arrays[-1].shape, np.float32)
    return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}


def _save(module: _Exported, path: Path) -> None:
    with silenced():
        # An export only acts, and the custom gradients of some layers cannot be saved from an imported graph.
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, str(path), {"serving_default": module.signature}, options)


def _write_saved_model(module: _Exported, out: Path) -> None:
    with explaining(out), tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
        _save(module, Path(scratch, "model"))
        if out.exists():
            out.rename(Path(scratch, "old"))
        shutil.move(Path(scratch, "model"), out)


def _write_litert(module: _Exported, out: Path) -> None:
    # Not beside `out`: TensorFlow's loader takes a path for a pattern, so it finds nothing in a folder such as "a [1]".
    with explaining(out), tempfile.TemporaryDirectory(prefix="tfdist-export-") as saved:
        _save(module, Path(saved))
        try:
            model = to_litert(lambda: tf.lite.TFLiteConverter.from_saved_model(saved))
        except Exception as error:
            reason = litert_reason(error)
            raise ConfigError(f"LiteRT cannot run this model ({reason}); use --format savedmodel") from error
    with replacing(out, private=False) as file:
        file.write(model)


def _refuse_overwrite(out: Path, format: str) -> None:
    """Raises ConfigError if `out` exists and is not an earlier export of the same format."""
    if out.is_dir():
        held = {path.name for path in out.iterdir()}
        if format == "savedmodel":
            _refuse_served_version(out.absolute(), held)
        replaceable = format == "savedmodel" and held <= {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    elif out.exists():
        with explaining(out), out.open("rb") as file:
            start = file.read(16)
        is_onnx = start[4:].startswith(export_onnx.PRODUCER.encode())  # the second field of the message
        replaceable = (format == "litert" and start[4:8] == b"TFL3") or (format == "onnx" and is_onnx)
    else:
        replaceable = True
    if not replaceable:
        raise ConfigError(f"{out} exists, and is not an earlier export of this format; name another path")


def _refuse_served_version(folder: Path, held: set[str]) -> None:
    """Raises ConfigError if a folder with the entries `held` is a version that TF Serving reads, or holds such ones."""
    base = folder.parent if folder.name.isdecimal() and "saved_model.pb" in held else folder
    versions = [int(path.name) for path in base.iterdir() if path.name.isdecimal()]
    if base != folder or any(Path(base, name, "saved_model.pb").exists() for name in held if name.isdecimal()):
        raise ConfigError(
            f"{folder} holds a numbered version of a model, and TF Serving never loads the same number again. "
            f"Export to {base / str(max(versions) + 1)}, or delete that version first."
        )
