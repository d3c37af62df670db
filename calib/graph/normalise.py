"""Simplifying any exporter's graph to the one form that the rest of calib reads.

Each rewrite is checked on synthetic inputs, and undone if it changed a result. That needs no data,
so a model is simplified in the same way wherever it is loaded.
"""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common as passes

from calib.errors import ModelError
from calib.graph.batch_first import put_time_first
from calib.graph.changes import Changes
from calib.graph.editing import name_of
from calib.graph.interface import settle_interface
from calib.graph.operators import Role, role
from calib.graph.opsets import OLDEST_OPSET, OPSET, converted, opset_of, stamp_oldest_versions
from calib.graph.precision import has_half_precision, widen_to_float32
from calib.graph.probe import loads
from calib.graph.storage import root_cause


def normalise(source: ir.Model, fed: Collection[str] = ()) -> ir.Model:
    """A copy with one opset, folded constants and BatchNorm, and a name on everything."""
    try:
        plain = plain_form(source, fed)
        model = _simplify(_convert_opset(plain))
        _restore_node_names(model.graph, _node_names(plain.graph))
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"the model is not valid ONNX: {root_cause(error)}") from error
    return model


def plain_form(source: ir.Model, fed: Collection[str]) -> ir.Model:
    """A copy with the source's own operators, in one graph and in float32."""
    model = settle_interface(source, fed)
    passes.InlinePass()(model)
    passes.NameFixPass()(model)
    put_time_first(model.graph)
    model.opset_imports.setdefault("", OPSET)
    if not has_half_precision(model):
        model.graph.sort()
        return model
    widened = model.clone()
    widen_to_float32(widened)
    return widened if loads(widened) or not loads(model) else model


def _convert_opset(plain: ir.Model) -> ir.Model:
    try:
        if (model := converted(plain)) is not plain:
            changes = Changes(plain, model)
            if wrong := changes.wrong_on_made_up_inputs():
                raise ModelError(f"{changes.culprits(wrong[0])} would compute something else")
    except ModelError as error:
        if opset_of(plain) >= OLDEST_OPSET:
            return plain
        raise ModelError(
            f"cannot convert the model from opset {opset_of(plain)}: {error}; export it at {OPSET}"
        ) from None
    return model


def _simplify(source: ir.Model) -> ir.Model:
    """Simplify the model, retrying without the nodes whose rewrites changed a result."""
    from calib.graph.simplify import simplified  # Slow to import, and a build does not need it.

    kept: set[ir.Node] = set()
    while True:
        model = _finished(simplified(source, kept))
        changes = Changes(source, model)
        if not (wrong := changes.wrong_on_made_up_inputs()):
            return model
        if kept.issuperset(causes := changes.causes(wrong)):
            return _finished(source.clone())
        kept.update(causes)


def _finished(model: ir.Model) -> ir.Model:
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(strict_mode=False)(model)
    stamp_oldest_versions(model)
    return model


def _identities(node: ir.Node) -> list[tuple[str, str | None]]:
    """Keys to find a node after rewrites: its weights, which survive folding, and its output."""
    keys = [("output", node.outputs[0].name)] if node.outputs else []
    if role(node) is Role.LAYER and node.inputs[1] is not None:
        keys.insert(0, ("weights", node.inputs[1].name))
    return keys


def _node_names(graph: ir.Graph) -> dict[tuple[str, str | None], str]:
    return {key: name_of(node) for node in graph for key in _identities(node)}


def _restore_node_names(graph: ir.Graph, source: dict[tuple[str, str | None], str]) -> None:
    """Rewrites make up new node names, but users exclude nodes by the names they know."""
    known = set(source.values())
    unused = known - {node.name for node in graph}
    for node in graph:
        if node.name not in known:
            for key in _identities(node):
                if source.get(key) in unused:
                    node.name = source[key]
                    unused.remove(source[key])
                    break
