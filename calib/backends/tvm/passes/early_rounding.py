"""Quantize before a concatenation, a max pooling or a nearest resize, rather than after it.

These only choose values, so the result is the same. But they then move a quarter of the bytes, and
the layer before them can do the rounding in its kernel.
"""

from collections import defaultdict

from tvm import relax

from calib.backends.tvm.expressions import known_shape, operator_of, with_arguments
from calib.backends.tvm.passes.blocks import rebind
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.folding import RESHAPES
from calib.formats import Encoding

_COPYING = ("concat", "image.resize2d", "nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d")
# These cost nothing themselves, so they take part only if it helps what comes before them.
_VIEWS = (*RESHAPES, "permute_dims", "strided_slice")


def round_early(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> None:
    flow = Dataflow(block.bindings)
    roundings = _agreed_roundings(flow)
    moved: set[relax.Expr] = set()
    integers: dict[tuple[relax.Expr, Encoding | None], relax.Expr] = {}

    def rounded(x: relax.Expr, rounding: relax.Call) -> relax.Expr:
        if isinstance(x, relax.Tuple):
            return relax.Tuple([rounded(field, rounding) for field in x.fields])
        key = x, flow.encoding(rounding)
        source, encoding = flow.unrounded(x, "uint8", "int16")
        if encoding == key[1]:
            return source
        if encoding or key not in integers:  # Each reader can rescale integers as it copies them.
            integers[key] = builder.emit(with_arguments(rounding, [x, *rounding.args[1:]]))
        return integers[key]

    for binding in block.bindings:
        variable, call, name = binding.var, binding.value, operator_of(binding.value)
        if name == "quantize" and call.args[0] in roundings:
            rebind(builder, variable, rounded(call.args[0], call))
            continue
        builder.emit_normalized(binding)
        if variable in roundings and _sources(call):
            x, rounding = call.args[0], roundings[variable]
            if name in _COPYING or x in moved or (name == "strided_slice" and x in roundings):
                early = with_arguments(call, [rounded(x, rounding), *call.args[1:]])
                integers[variable, flow.encoding(rounding)] = builder.emit(early)
                moved.add(variable)


def _agreed_roundings(flow: Dataflow) -> dict[relax.Expr, relax.Call]:
    """The values of which all readers want the same integers, each with one such `quantize`."""
    wishes: dict[relax.Expr, list[relax.Call]] = defaultdict(list)
    agreed = {}
    for variable, call in reversed(flow.values.items()):
        encodings = set(map(flow.encoding, wishes[variable]))
        if len(encodings) == 1 and len(wishes[variable]) == flow.readers[variable]:
            agreed[variable] = wishes[variable][0]
            for x in _sources(call):
                wishes[x].append(agreed[variable])
        if operator_of(call) == "quantize" and flow.encoding(call):
            wishes[call.args[0]].append(call)
    return agreed


def _sources(call: relax.Expr) -> list[relax.Expr]:
    """The tensors among whose values the call only chooses. Most calls have none."""
    name = operator_of(call)
    if name not in (*_COPYING, *_VIEWS) or not known_shape(call):
        return []
    if name == "image.resize2d" and not is_nearest(call):
        return []
    x = call.args[0]
    return list(x.fields) if isinstance(x, relax.Tuple) else [x] * bool(known_shape(x))


def is_nearest(resize: relax.Call) -> bool:
    """Whether each output is one of the inputs, and so may have any type."""
    attributes = resize.attrs
    is_inside = attributes.coordinate_transformation_mode != "tf_crop_and_resize"
    return attributes.method == "nearest_neighbor" and is_inside and not attributes.out_dtype
