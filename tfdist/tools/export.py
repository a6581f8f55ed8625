"""Exports a stored policy, in a format that needs neither tfdist nor the model's code."""

from __future__ import annotations

import os
from pathlib import Path

from tfdist.core.errors import ConfigError
from tfdist.core.quiet import import_tensorflow
from tfdist.store.checkpoints import StoredPolicy
from tfdist.store.finding import choose, find_policy

FORMATS = ("savedmodel", "litert", "onnx")
_ENDINGS = {".tflite": "litert", ".onnx": "onnx"}


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    /,
    *,
    format: str | None = None,
    best: bool = False,
    latest: bool = False,
    policy: str | None = None,
) -> Path:
    """Writes a run's policy to `out`, and returns that path. The export maps raw observations to env actions.

    If the run's policy samples its actions by default, the export also takes `noise`: uniform numbers between 0 and 1.

    `format` is "savedmodel", "litert" or "onnx". Unless it is set, the endings .tflite and .onnx choose the last two.
    `best`, `latest` and `policy` pick the policy, as they do for `load_policy`.

    tfdist.export("runs/cartpole", "cartpole.onnx", best=True)
    """
    path = Path(out).expanduser()
    export_checkpoint(find_policy(run, choose(best, latest)).of_policy(policy), path, format)
    return path


def export_checkpoint(policy: StoredPolicy, out: Path, format: str | None = None) -> str:
    """Writes a stored policy to `out`, and returns a description of the export's inputs and outputs."""
    if format is None and out.suffix.lower() in (".keras", ".h5"):
        raise ConfigError(f"export writes no {out.suffix} file; use tfdist.load_model(run).save('policy.keras')")
    chosen = _ENDINGS.get(out.suffix.lower(), "savedmodel") if format is None else str(format).lower()
    if chosen not in FORMATS:
        raise ConfigError(f"format: {format!r} is not known; use one of {', '.join(FORMATS)}")
    import_tensorflow()
    from tfdist.tools.export_graph import write_export

    return write_export(policy.program, policy.snapshot, out, chosen)
