"""Turning a `torch.export.ExportedProgram` into ONNX."""

import sys
from typing import Any

import onnx_ir as ir

from calib.errors import ModelError
from calib.graph import torch_export
from calib.graph.storage import root_cause


def is_program(source: object) -> bool:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(source, export.ExportedProgram)


def convert(program: Any) -> ir.Model:
    """The program's graph, with the input names and the free axes that it was exported with."""
    import torch

    if step := next(filter(_is_training, program.graph.nodes), None):
        raise ModelError(
            f"the program was exported in training mode ({step.name!r} is {step.target}); "
            "call eval() on the module, and export it again"
        )
    try:
        with torch_export.quiet():
            options = {"opset_version": torch_export.OPSET, "optimize": False, "verbose": False}
            return torch.onnx.export(program, dynamo=True, **options).model
    except Exception as error:  # The exporter raises every kind.
        raise ModelError(f"cannot export the program to ONNX: {root_cause(error)}") from error


def _is_training(node: Any) -> bool:
    """Whether the node drops values at random, or updates a BatchNorm's statistics."""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    updates = given.get("training") and given.get("running_mean") is not None
    return bool(updates or (given.get("train") and given.get("p")))
