"""Import a graph for inputs of fixed shapes."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import tvm

from calib.backends.tvm.importer.counting import is_counting
from calib.backends.tvm.importer.facts import Facts
from calib.backends.tvm.importer.free_walk import FreeWalk
from calib.backends.tvm.importer.walk import Walk
from calib.signature import TensorSpec


def import_graph(
    model: ir.Model,
    inputs: Sequence[TensorSpec],
    name: str = "main",
    beside: tvm.IRModule | None = None,
) -> tvm.IRModule:
    """A module with a function that takes `inputs`, of static shapes, and returns a tuple."""
    shapes: dict[str, Any] = {spec.name: spec.shape for spec in inputs}
    walk = (
        FreeWalk(model, Facts({}, {}), beside) if is_counting(model.graph) else Walk(model, beside)
    )
    return walk.write(name, inputs, shapes, model.graph)
