"""Checking that a model is the one that a calibration was made for."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.calibration import version_1
from calib.calibration.native import NativeModel, as_native
from calib.errors import CalibrationError, ModelError
from calib.graph import Model, ModelSource, load_model, torch_export
from calib.graph.editing import name_of
from calib.graph.model import load_module
from calib.huggingface import sources
from calib.signature import TensorSpec

if TYPE_CHECKING:
    from calib.calibration.result import Calibration


def model_for(calibration: Calibration, source: ModelSource) -> Model | NativeModel:
    """The model as it was calibrated: with the same inputs, and the same names for its nodes."""
    if calibration.graph and (sources.is_named(source) or sources.is_module(source)):
        source = sources.load(source).graph(calibration.graph)
    if torch_export.is_module(source):
        model: Model | NativeModel = _exported_again(calibration, source)
    else:
        model = as_native(source) or load_model(source)
    if not _has_fingerprint(model, calibration.fingerprint):
        exporter = "" if model.module is None else ", or torch exports it differently now"
        raise _misfit(f"the weights or the graph of {model.name} have changed since{exporter}")
    if isinstance(model, NativeModel):
        return model
    if (
        model is source
        and source.module is not None
        and model.fingerprint != calibration.fingerprint
    ):
        model = _exported_again(calibration, source.module)  # Export as version 1 did.
    model = model.with_inputs(spec.name for spec in calibration.inputs)
    _check_inputs(calibration, model)
    model = _with_node_names(calibration, model)
    _check_nodes(calibration, model)
    return model


def node_outputs(model: Model) -> dict[str, str]:
    """The first output of each node, by the node's name."""
    return {
        name_of(node): next(value.name for value in node.outputs if value.name)
        for node in model.onnx.graph
    }


def _exported_again(calibration: Calibration, module: Any) -> Model:
    inputs = calibration.exported_inputs or [
        (spec, calibration.shapes[spec.name].opt) for spec in calibration.inputs
    ]
    examples = {spec.name: np.ones(shape, spec.dtype) for spec, shape in inputs}
    try:
        specs, is_old = [spec for spec, _ in inputs], not calibration.exported_inputs
        return load_module(module, specs, examples, any_values=True, as_version_1=is_old)
    except ModelError as error:
        raise _misfit(f"the module does not take the calibrated inputs ({error})") from error


def _has_fingerprint(model: Model | NativeModel, fingerprint: str) -> bool:
    if model.fingerprint == fingerprint:
        return True
    return isinstance(model, Model) and version_1.fingerprint(model) == fingerprint


def _check_inputs(calibration: Calibration, model: Model) -> None:
    """Refuse other inputs than those calibrated, allowing any batch size and dynamic axes."""
    specs = {spec.name: spec for spec in model.inputs}
    for old in calibration.inputs:
        if (new := specs.get(old.name)) is None:
            raise _misfit(f"{model.name} has no input {old.name!r}")
        if new.dtype != old.dtype or not _sizes_agree(old, new):
            raise _misfit(f"input {old.name!r} was {old}, and is {new} in {model.name}")


def _sizes_agree(old: TensorSpec, new: TensorSpec) -> bool:
    if old.shape is None or new.shape is None:
        return True
    return len(old.shape) == len(new.shape) and all(
        first == second or isinstance(first, str) or isinstance(second, str)
        for first, second in zip(old.shape[1:], new.shape[1:], strict=True)
    )


def _with_node_names(calibration: Calibration, model: Model) -> Model:
    """The model with the node names that the calibration knows.

    Exclusions and adjustments refer to nodes by name, and a file may have renamed them.
    """
    outputs = node_outputs(model)
    names = {output: name for name, output in calibration.node_outputs.items()}
    if outputs == calibration.node_outputs or set(outputs.values()) != set(names):
        return model
    renamed = model.onnx.clone()
    for node in renamed.graph:
        node.name = names[outputs[name_of(node)]]
    return replace(model, onnx=renamed)


def _check_nodes(calibration: Calibration, model: Model) -> None:
    known = {node.name for node in model.onnx.graph}
    for name in calibration.excluded:
        if name not in known:
            raise _misfit(f"it keeps a node {name!r} in float, and {model.name} has none")


def _misfit(reason: str) -> CalibrationError:
    return CalibrationError(
        f"the calibration was made for another model: {reason}. Calibrate it again"
    )
