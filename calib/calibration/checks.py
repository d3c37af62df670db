"""What only real data can show about a model."""

import warnings
from collections.abc import Mapping

import numpy as np

from calib.calibration.scales import unmeasured_tensors
from calib.calibrators import Range
from calib.data import Recording
from calib.data.rebatch import first_samples, fit_batch
from calib.errors import CalibWarning, ModelError
from calib.graph import Model, torch_export
from calib.graph.changes import Changes
from calib.graph.editing import name_of
from calib.graph.identity import fingerprint
from calib.graph.normalise import plain_form
from calib.graph.rules import as_layer

# A single sample would hide a batch size that was wrongly folded into a constant.
_CHECKED_SAMPLES = 2


def check_normalising(model: Model, recording: Recording) -> None:
    """Refuse a model whose results simplification changed, where synthetic inputs missed it."""
    names = [spec.name for spec in model.inputs]
    whole = next(iter(recording))  # For a model that does not run on a part of a batch.
    batches = [*first_samples([whole], _CHECKED_SAMPLES, model.inputs), whole]
    pieces = (next(fit_batch(batch, model.inputs)) for batch in batches)
    changes = Changes(plain_form(model.source, names), model.onnx)
    if wrong := changes.wrong_on(dict(zip(names, each.inputs, strict=True)) for each in pieces):
        raise ModelError(
            f"tensor {wrong[0]!r} changed when {model.name} was simplified, at "
            f"{changes.culprits(wrong[0])}. Export the model again, with constants folded and "
            "for the sizes of this data"
        )


def check_trace(model: Model, examples: torch_export.Examples) -> None:
    """Refuse a traced module whose graph depends on the values of the example inputs."""
    if not torch_export.was_traced(model.source):
        return
    specs = [spec for spec, _ in model.exported_inputs]
    for others in (
        {name: np.ones_like(x) for name, x in examples.items()},
        {name: -x if x.dtype.kind == "f" else x for name, x in examples.items()},
    ):
        try:
            again = torch_export.export(model.module, specs, others, only_trace=True)
        except ModelError:  # The module refuses such values, and so takes no other path for them.
            continue
        if fingerprint(again) != model.fingerprint:
            raise ModelError(
                f"{model.name} decides in Python on the values of its inputs, and an export holds "
                "only one outcome. Use torch.where or torch.cond there, or torch.jit.script"
            )


def warn_of_dead_tensors(model: Model, ranges: Mapping[str, Range]) -> None:
    """Warn if a layer's input was always zero. Other tensors, such as masks, may well be."""
    read = {name_of(layer.input) for layer in map(as_layer, model.onnx.graph) if layer}
    if dead := [name for name in unmeasured_tensors(model.onnx.graph, ranges) if name in read]:
        more = f" and {len(dead) - 3} more" if dead[3:] else ""
        warnings.warn(
            f"tensor {', '.join(map(repr, dead[:3]))}{more} was zero on all calibration data, "
            "so the layers that read it stay float; give other data, or an override",
            CalibWarning,
            stacklevel=3,
        )
