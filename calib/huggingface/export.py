"""Running transformers' ONNX exporter on a function of named tensors, and checking the result."""

import contextlib
import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from calib.errors import CalibError, ModelError
from calib.graph import torch_export
from calib.graph.editing import name_of
from calib.graph.probe import run_part
from calib.graph.storage import root_cause
from calib.huggingface import tidy
from calib.huggingface.names import LENGTH
from calib.logs import silenced

OPSET = 23  # The first with Attention, RMSNormalization and RotaryEmbedding.


class Sizes(NamedTuple):
    batch: int
    length: int
    past: int


Tensors = dict[str, Any]
Examples = Callable[[Sizes], Tensors]
Call = Callable[[Any, Tensors], Tensors]
AxisNames = Callable[[str], Mapping[int, str]]  # For an input, the names of its axes.

_TRACED = Sizes(2, 3, 5)  # No two are equal, and none is 1, which the exporter takes for a rule.
_CHECKED = (Sizes(1, 6, 0), Sizes(3, 1, 9))  # A prompt, and a step.
_TOLERANCE = 0.01  # Of an output's largest value.


def export(module: Any, call: Call, examples: Examples, axes_of: AxisNames) -> ir.Model:
    """The graph of `call(module, inputs)`, with the names of its inputs and its results."""
    try:
        with torch_export.quiet(), silenced("transformers"), silenced("onnxscript"):
            inputs = examples(_TRACED)
            trials = [(each, call(module, each)) for each in map(examples, _CHECKED)]
            axes = {name: _varying(name, inputs, trials[0][0], axes_of) for name in inputs}
            model = _exported(module, call, inputs, axes)
    except CalibError:
        raise
    except Exception as error:  # The model's code runs in there, and may raise anything.
        raise _unexportable(module, root_cause(error)) from error
    for value in model.graph.inputs:
        value.name = name_of(value).removeprefix("inputs.")
    tidy.share_grouped_heads(model.graph)
    tidy.drop_unread_inputs(model.graph)
    tidy.name_axes(model.graph, axes)
    tidy.name_nodes(model.graph)
    passes.ClearMetadataAndDocStringPass()(model)  # Stack traces, with the paths of this machine.
    for given, wanted in trials:
        _check(module, model, given, wanted)
    return model


def _varying(name: str, first: Tensors, second: Tensors, axes_of: AxisNames) -> dict[int, str]:
    """The axes of an input that differ between two examples. Whisper's length does not."""
    sizes = enumerate(zip(first[name].shape, second[name].shape, strict=True))
    return {axis: axes_of(name).get(axis, LENGTH) for axis, (one, other) in sizes if one != other}


def _exported(module: Any, call: Call, examples: Tensors, axes: tidy.Axes) -> ir.Model:
    import torch
    from transformers.exporters import OnnxConfig, OnnxExporter

    class Named(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model
            self.training = False

        def forward(self, inputs: Tensors) -> Tensors:
            return call(self.model, inputs)

    free = {name: dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in examples}
    config = OnnxConfig(dynamic_shapes={"inputs": free}, opset_version=OPSET)
    with contextlib.redirect_stdout(io.StringIO()):  # It prints each of its stages.
        return OnnxExporter().export(Named(module), {"inputs": examples}, config).program


def _check(module: Any, model: ir.Model, given: Tensors, wanted: Tensors) -> None:
    """A trace may hold only what the model does at the sizes of its examples."""
    shape = list(next(iter(given.values())).shape)
    try:
        got = run_part(model, list(wanted), {name: x.numpy() for name, x in given.items()})
    except ModelError as error:
        raise _unexportable(module, f"its graph fails for the shape {shape}: {error}") from error
    for name, tensor in wanted.items():
        right = tensor.numpy()
        allowed = _TOLERANCE * np.abs(right[np.isfinite(right)]).max(initial=0)
        if got[name].shape != right.shape or not np.allclose(got[name], right, 0, allowed):
            raise _unexportable(module, f"its graph gives another {name!r} for the shape {shape}")


def _unexportable(module: Any, cause: str) -> ModelError:
    return ModelError(f"cannot export {type(module).__name__} to ONNX: {cause}")
