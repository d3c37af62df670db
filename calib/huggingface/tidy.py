"""Making an exported graph easier to read, and cheaper to run."""

import re
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from calib.graph.editing import made_by, name_of, operator, prune

Axes = Mapping[str, Mapping[int, str]]  # For each input, the names of its free axes.

_SCOPES = "pkg.torch.onnx.name_scopes"


def drop_unread_inputs(graph: ir.Graph) -> None:
    prune(graph)
    for value in list(graph.inputs):
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)


def share_grouped_heads(graph: ir.Graph) -> None:
    """torch copies the whole cache for each query head of a group. Attention needs no copies."""
    for node in graph:
        if operator(node) == "Attention":
            shared = [_before_repeating(value) for value in node.inputs[1:3]]
            if all(shared):
                node.replace_input_with(1, shared[0])
                node.replace_input_with(2, shared[1])


def _before_repeating(heads: ir.Value | None) -> ir.Value | None:
    """The tensor of which `heads` repeats each head, if it does."""
    reshape = made_by(heads, "Reshape")
    expand = reshape and made_by(reshape.inputs[0], "Expand")
    unsqueeze = expand and made_by(expand.inputs[0], "Unsqueeze")
    if not heads or not unsqueeze or not (source := unsqueeze.inputs[0]):
        return None
    before, spread, after = (list(v.shape or ()) for v in (source, unsqueeze.outputs[0], heads))
    is_repeat = len(before) == 4 and spread == [*before[:2], 1, *before[2:]]
    return source if is_repeat and after[2:] == before[2:] else None


def name_axes(graph: ir.Graph, axes: Axes) -> None:
    """The exporter calls them `s26` and the like, also within sums such as `s17 + s70`."""
    names: dict[str, str] = {}
    for value in graph.inputs:
        for axis, name in axes[name_of(value)].items():
            size = (value.shape or ())[axis]
            if not isinstance(size, int):
                names.setdefault(str(size), name)

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        return names.get(size.value) or re.sub(r"\w+", within_sum, size.value)

    def within_sum(symbol: re.Match[str]) -> str:
        name = names.get(symbol[0], symbol[0])
        return name if name.isidentifier() or name.isdigit() else f"({name})"

    for value in (*graph.inputs, *(each for node in graph.all_nodes() for each in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))


def name_nodes(graph: ir.Graph) -> None:
    """After their modules, as in `lm_head/MatMul`, so that users can select them."""
    counts: Counter[str] = Counter()
    for node in graph.all_nodes():
        scopes = re.findall(r"'model\.([^']+)'", node.metadata_props.get(_SCOPES, ""))
        name = "/".join([*scopes[-1:], node.op_type])
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
