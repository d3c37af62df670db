"""Finding the first node that a build gets wrong, by building ever shorter parts of the graph.

Making every tensor an output would be quicker, but would undo the fusions in which faults hide.
"""

import tempfile
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calib.backends.check.trial import Trial, find_fault
from calib.errors import CalibError
from calib.graph.editing import QDQ, bodies, name_of, prune
from calib.graph.operators import Role, role
from calib.graph.storage import read_onnx, write_onnx
from calib.interface.base import Backend, Program


def first_wrong_node(backend: Backend, program: Program) -> str | None:
    """Describe the first wrong node, or `None` if no part fails, as when saving is at fault."""
    model = read_onnx(program.graph)
    steps = _steps(model.graph)

    def is_wrong(last: int) -> bool:
        nodes = {name_of(node) for step in steps[: last + 1] for node in step}
        with tempfile.TemporaryDirectory(prefix="calib-") as folder:
            part = replace(program, graph=Path(folder, program.graph.name))
            write_onnx(_part(model, nodes), part.graph)
            try:
                with backend.open(part, None) as runner:
                    return find_fault(part, Trial(part), runner) is not None
            except CalibError:
                return False

    index = bisect_left(range(len(steps)), True, key=is_wrong)
    if index == len(steps):
        return None
    named = [node for node in steps[index] if node.op_type not in QDQ] or steps[index][:1]
    return " or ".join(f"the {node.op_type} node {node.name!r}" for node in named)


def _steps(graph: ir.Graph) -> list[list[ir.Node]]:
    """Each node that depends on the inputs, grouped with the clamp and Q/DQ that fuse into it."""
    steps: list[list[ir.Node]] = []
    step_of: dict[ir.Value | None, list[ir.Node] | None] = dict.fromkeys(graph.inputs)
    for node in graph:
        if not bodies(node) and not any(value in step_of for value in node.inputs):
            continue
        follows = node.op_type in QDQ or role(node) is Role.CLAMP
        step = step_of.get(node.inputs[0]) if follows else None
        if step is None:
            steps.append(step := [])
        step.append(node)
        step_of.update(dict.fromkeys(node.outputs, step))
    return steps


def _part(whole: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy of these nodes, whose outputs are all that the rest of the graph would read."""
    model = whole.clone()
    outputs = [
        value
        for node in model.graph
        if node.name in names
        for value in node.outputs
        if not isinstance(value.type, ir.SequenceType | ir.OptionalType)
        and (value.is_graph_output() or any(each.name not in names for each in value.consumers()))
    ]
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    prune(model.graph)
    return model
