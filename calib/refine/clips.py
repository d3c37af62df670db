"""Per-channel factors through a Clip: `g * clip(x, 0, 6) = min(relu(g * x), 6 * g)`.

No factor is below 1. So if the result is quantized to a range that ends by 6, the higher bounds are
never reached, and the plain Clip, which runtimes fuse, gives the same result.
"""

import math

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, constant, input_at, name_of
from calib.graph.rules import clamp_bounds
from calib.refine.constants import drop_unused


def upper_bound(node: ir.Node) -> float | None:
    """The upper bound of a Clip from zero to a constant, or `None` for any other node."""
    low, high = clamp_bounds(node) or (math.nan, math.nan)
    return high if low == 0 < high < math.inf else None


def unbounded_name(result: str) -> str:
    """The name of the tensor between the Relu and the Min that a Clip becomes."""
    return f"{result}_unbounded"


def is_rounded_within(value: ir.Value, bound: float) -> bool:
    """Whether every consumer quantizes the value, and saturates at or below `bound`."""
    for reader in value.consumers():
        scale, zero_point = (constant(input_at(reader, index)) for index in (1, 2))
        if reader.op_type != "QuantizeLinear" or scale is None or zero_point is None:
            return False
        if (np.rint(bound / scale) + zero_point < np.iinfo(zero_point.dtype).max).any():
            return False
    return not value.is_graph_output()


def bound_by_channel(editor: Editor, clip: ir.Node, bounds: np.ndarray) -> None:
    """Turn the Clip into a Relu and a Min, whose result has the name that the Clip's had."""
    rectified, name = clip.outputs[0], name_of(clip.outputs[0])
    limits = editor.constant(f"{name}_bounds", bounds.astype(np.float32))
    result = editor.node("Min", f"{name}_bounded", [rectified, limits])
    result.type, result.shape = rectified.type, rectified.shape
    rectified.replace_all_uses_with(result, replace_graph_outputs=True)
    editor.graph[-1].replace_input_with(0, rectified)
    rectified.name, result.name = editor.name(unbounded_name(name)), name
    settings = clip.inputs[1:]
    clip.resize_inputs(1)
    clip.op_type = "Relu"
    drop_unused(editor.graph, settings)
