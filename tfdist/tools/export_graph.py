"""Builds the function that every export holds, and writes it in each format."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.core.errors import ConfigError
from tfdist.core.quiet import silenced
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Leaf, tensor_names
from tfdist.policy.comparing import random_observations
from tfdist.policy.conversion import import_graph, litert_reason, to_litert
from tfdist.policy.program import Program
from tfdist.store.files import explaining, replacing
from tfdist.tools import export_onnx
from tfdist.tools.export_sampling import noise_from_uniform, probabilities


class _Exported(tf.Module):
    """Acts on a batch, in the run's mode. The one signature takes and returns named tensors."""

    def __init__(self, program: Program, snapshot: Snapshot) -> None:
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
        mask_is_inside = sum(spaces.observation.leaves[i].size for i in inside) == spaces.mask_size
        names = [*observed, *["action_mask"] * (spaces.masked and not mask_is_inside)]
        specs = [
            tf.TensorSpec([None, *s.shape], s.dtype, name) for name, s in zip(names, spaces.frame_specs, strict=False)
        ]
        specs += [tf.TensorSpec([None, program.state_size], name="state")] if program.state_size else []
        specs += [tf.TensorSpec([None, width], name="noise")] if program.samples else []

        def act(**given: tf.Tensor) -> dict[str, tf.Tensor]:
            weights = dict(zip(used, map(tf.convert_to_tensor, self.weights), strict=True))
            frame = [given[name] for name in names]
            rows = tf.shape(frame[0])[0]
            if spaces.masked and mask_is_inside:
                frame.append(
                    tf.concat([tf.reshape(tf.cast(frame[i], tf.float32), [rows, -1]) for i in inside], -1) != 0
                )
            state = [given["state"]] if program.state_size else []
            noise = noise_from_uniform(program.noise, given["noise"]) if program.samples else tf.zeros([rows, width])
            outputs = functions[0](*frame, noise, *state, *(weights[i] for i in program.graph.weights))
            named = dict(zip(acted, map(_as_member, spaces.action.leaves, outputs[len(acted) :]), strict=True))
            if state:
                named["state"] = outputs[-1]
            if outputs_graph:
                own_weights = (weights[i] for i in outputs_graph.graph.weights)
                parameters = functions[1](*frame[: len(observed)], *state, *own_weights)
                named |= probabilities(spaces.action, outputs_graph, parameters, frame[-1] if spaces.masked else None)
            return named

        self.specs = tuple(specs)
        self.act = tf.function(act, autograph=False)
        self.signature = self.act.get_concrete_function(**{spec.name: spec for spec in specs})


def _as_member(leaf: Leaf, action: tf.Tensor) -> tf.Tensor:
    if isinstance(leaf.space, Box) and leaf.space.dtype == np.float64:
        # The graph clips to bounds that float32 may have rounded outwards, and LiteRT has no float64 arithmetic.
        action = tf.minimum(tf.maximum(action, _inside(leaf.space.low, +1)), _inside(leaf.space.high, -1))
    return tf.cast(action, leaf.space.dtype)


def _inside(bound: np.ndarray, inwards: int) -> np.ndarray:
    rounded = np.clip(bound, *np.float64(np.finfo(np.float32).max) * np.array([-1, 1])).astype(np.float32)
    return np.where((bound - rounded) * inwards > 0, np.nextafter(rounded, np.float32(inwards * np.inf)), rounded)


def write_export(program: Program, snapshot: Snapshot, out: Path, format: str) -> str:
    """Returns a description of the signature."""
    _refuse_overwrite(out, format)
    with explaining(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with silenced():
        module = _Exported(program, snapshot)
    inputs, outputs = module.signature.structured_input_signature[1], module.signature.structured_outputs
    if format == "onnx":
        model = export_onnx.to_onnx(module.act, module.specs, _example(program, module.specs))
        with replacing(out, private=False) as file:
            file.write(model)
        outputs = {export_onnx.output_name(name): tensor for name, tensor in outputs.items()}
    elif format == "litert":
        _write_litert(module, out)
    else:
        _write_saved_model(module, out)
    shown = (", ".join(f"{n} {t.dtype.name}{list(t.shape)}" for n, t in side.items()) for side in (inputs, outputs))
    return " -> ".join(shown).replace("None", "N")


def _example(program: Program, specs: Sequence[tf.TensorSpec], rows: int = 32) -> dict[str, np.ndarray]:
    arrays = random_observations(program.spaces, rows, np.random.default_rng(0))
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
    """Only an earlier export of the same kind is replaced."""
    if out.is_dir():
        held = {path.name for path in out.iterdir()}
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
