"""What TensorRT's ONNX parser silently misreads, most of it in 8.6.

calib writes these operators in forms that every version reads alike, since a saved file may meet
any of them.
"""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites import (
    Builder,
    apply_rules,
    attribute,
    differs,
    expand,
    only,
    rank,
    refuse,
    rewrites,
)
from calib.backends.rewrites.attention import spell_out_attention
from calib.backends.rewrites.reductions import (
    reduce_booleans_as_integers,
    reduce_some_axes,
    stable_log_sum_exp,
)
from calib.backends.rewrites.resize import resize_by_tables
from calib.backends.tensorrt.narrow_types import fill_the_last_block, narrow_format
from calib.backends.tensorrt.opset import is_spelt_anew, lower_opset
from calib.errors import BackendError
from calib.graph.editing import input_at, operator

# The attributes for which the parser assumes another default than ONNX's, with ONNX's.
_DEFAULTS = {"Trilu": ("upper", 1), "RoiAlign": ("sampling_ratio", 0)}


def respell(model: ir.Model) -> None:
    apply_rules(model, _RULES, "TensorRT")
    if not narrow_format(model):
        lower_opset(model)


def check_for_version(model: ir.Model, version: str, remedy: str) -> None:
    """Refuse a model that this TensorRT would misread."""
    if int(version.split(".")[0]) >= 10:
        return
    if format := narrow_format(model):
        raise BackendError(f"TensorRT {version} has no {format}; use TensorRT 10 or later")
    for node in filter(_is_misread_before_10, model.graph.all_nodes()):
        raise BackendError(
            f"TensorRT {version} would misread the {node.op_type} node {node.name!r}, as opset "
            f"{model.opset_imports['']} spells it; {remedy}"
        )


def _is_misread_before_10(node: ir.Node) -> bool:
    rules = (rule for rule in _MISREAD if operator(node) in rule.operators)
    return (
        is_spelt_anew(node)
        or any(all(holds(node) for holds in rule.conditions) for rule in rules)
        or (operator(node).startswith("Scatter") and attribute(node, "reduction", "none") != "none")
    )


@rewrites("Shape")
def _slice_the_whole_shape(node: ir.Node, build: Builder) -> ir.Value:
    start, end = attribute(node, "start", 0), attribute(node, "end", np.iinfo(np.int32).max)
    return build.slice(build.Shape(node.inputs[0]), 0, start, end)


@rewrites("Split")
def _state_the_sizes(node: ir.Node, build: Builder) -> list[ir.Value]:
    """Give a Split explicit sizes. The parser rounds them down, and drops the remainder."""
    x, axis, count = node.inputs[0], attribute(node, "axis", 0), len(node.outputs)
    total = build.Gather(build.Shape(x), [axis % rank(x)])
    part = build.Div(build.Add(total, count - 1), count)
    last = build.Sub(total, build.Mul(part, count - 1))
    sizes = build.Concat(*[part] * (count - 1), last, axis=0)
    return build.several(count, "Split", x, sizes, axis=axis)


def _may_be_uneven(node: ir.Node) -> bool:
    x = node.inputs[0]
    size = None if x is None or x.shape is None else x.shape[attribute(node, "axis", 0)]
    is_even = isinstance(size, int) and size % len(node.outputs) == 0
    return "num_outputs" in node.attributes and not is_even


def _crops(node: ir.Node) -> bool:
    return attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"


@rewrites("Resize")
def _name_every_axis(node: ir.Node, build: Builder) -> None:
    x, index = node.inputs[0], 2 if input_at(node, 3) is None else 3
    axes = [axis % rank(x) for axis in attribute(node, "axes")]
    unchanged = build.Shape(x) if index == 3 else np.ones(rank(x), np.float32)
    picks = [rank(x) + axes.index(axis) if axis in axes else axis for axis in range(rank(x))]
    whole = build.Gather(build.Concat(unchanged, node.inputs[index], axis=0), picks)
    node.replace_input_with(index, whole)
    del node.attributes["axes"]


@rewrites(*_DEFAULTS)
def _state_the_default(node: ir.Node, build: Builder) -> None:
    node.attributes.add(ir.AttrInt64(*_DEFAULTS[node.op_type]))


@rewrites("ScatterElements", "ScatterND")
def _drop_the_reduction(node: ir.Node, build: Builder) -> None:
    """Remove `reduction="none"`, which torch writes and TensorRT 10 refuses."""
    del node.attributes["reduction"]


def _collects_without_a_count(node: ir.Node) -> bool:
    carried = len(node.inputs) - 2
    return node.inputs[0] is None and len(node.outputs) > carried


_MISREAD = (
    _slice_the_whole_shape.when(differs(start=0, end=None)),
    _state_the_sizes.when(_may_be_uneven),
    resize_by_tables.when(differs(antialias=0, keep_aspect_ratio_policy="stretch")),
    resize_by_tables.when(_crops),
    _name_every_axis.when(differs(axes=None)),
    _state_the_default.when(lambda node: _DEFAULTS[node.op_type][0] not in node.attributes),
    expand("GroupNormalization"),
)
_RULES = (
    *_MISREAD,
    fill_the_last_block,
    spell_out_attention,  # As one node it fails to build, unless a fused kernel takes its shapes.
    expand("RMSNormalization", "RotaryEmbedding"),  # Most releases are older than these.
    reduce_some_axes,
    reduce_booleans_as_integers,
    stable_log_sum_exp,  # The parser takes Exp of the values as they are.
    expand("Mish"),  # It alone would keep a torch module at opset 18.
    _drop_the_reduction.when(lambda node: attribute(node, "reduction") == "none"),
    only("GlobalLpPool", p=2),  # The parser takes no absolute values.
    refuse("Loop", because="with no trip count it would pad the outputs to 1024 steps").when(
        _collects_without_a_count
    ),
)
