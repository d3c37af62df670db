"""Rules that give one form to what front ends write in several ways."""

import numpy as np
from tvm import relax

from calib.backends.tvm.expressions import (
    constant,
    dtype_of,
    known_shape,
    shape_of,
    static_shape,
    with_arguments,
)
from calib.backends.tvm.kernels.attention import BLOTS_OUT
from calib.backends.tvm.passes.rules import Block, Rule
from calib.graph.patterns import find_scores


def _drop_if_idle(block: Block, call: relax.Call) -> relax.Expr | None:
    x, shape = call.args[0], known_shape(call)
    is_idle = shape is not None and (shape, dtype_of(call)) == (known_shape(x), dtype_of(x))
    return x if is_idle else None


def _unflatten_product(block: Block, call: relax.Call) -> relax.Expr | None:
    """Undo PyTorch's merging of samples and heads into one axis around a matrix product."""
    factors, shape = block.operands(call.args[0], "MatMul"), known_shape(call)
    sources = [each.args[0] for x in factors if (each := block.call(x, "reshape")) is not None]
    if len(sources) < 2 or shape is None or None in map(known_shape, (*factors, *sources)):
        return _drop_if_idle(block, call)
    for flat, source in zip((*factors, call.args[0]), (*sources, call), strict=True):
        if flat.ty.ndim != 3 or shape_of(source) != (*shape[:-2], *shape_of(flat)[1:]):
            return None
    return with_arguments(block.call(call.args[0], "matmul"), sources)


def _split_by_slicing(block: Block, call: relax.Call) -> relax.Expr | None:
    """Turn a split into slices, which TVM fuses into their consumers, unlike parts of a tuple."""
    x, axis = call.args[0], call.attrs.axis
    if known_shape(x) is None or not isinstance(call.ty, relax.TupleType):
        return None
    if not isinstance(shape_of(x)[axis], int):
        return None
    ends = np.cumsum([int(part.shape.values[axis]) for part in call.ty.fields]).tolist()
    if ends[-1] != shape_of(x)[axis]:
        return None
    spans = zip([0, *ends], ends, strict=False)
    axes = [axis % x.ty.ndim]
    return relax.Tuple([block.emit(relax.op.strided_slice(x, axes, [a], [b])) for a, b in spans])


def _choose_number(block: Block, call: relax.Call) -> relax.Expr | None:
    """Replace a filled tensor with its one number, where a `where` only chooses it."""
    test, first, second = call.args
    filling = block.call(first, "full", "full_like")
    number = None if filling is None else block.number(filling.args[-1])
    if number is None or dtype_of(call) != "float32":
        return None
    is_whole = known_shape(second) == known_shape(call) is not None
    return relax.op.where(test, relax.const(number, "float32"), second) if is_whole else None


def _mask_by_adding(block: Block, call: relax.Call) -> relax.Expr | None:
    """Turn a `where` mask before a softmax into an addition, which the attention kernel takes."""
    choice = block.call(call.args[0], "where")
    if choice is None or dtype_of(choice) != "float32":
        return None
    test, *branches = choice.args
    for kept, other in ((0, 1), (1, 0)):
        scores, filler = branches[kept], block.number(branches[other])
        fits = known_shape(scores) == known_shape(choice) is not None
        if fits and filler is not None and filler < BLOTS_OUT and find_scores(block, scores):
            terms = [relax.const(filler if side == other else 0, "float32") for side in (0, 1)]
            masked = relax.op.add(scores, block.emit(relax.op.where(test, *terms)))
            return with_arguments(call, [block.emit(masked)])
    return None


def _spell_out_attention(block: Block, call: relax.Call) -> relax.Expr | None:
    op, attributes = relax.op, call.attrs
    if None in map(static_shape, call.args) or dtype_of(call) != "float32":
        return None
    queries, keys, values, *masks = call.args
    (_, rows, heads, depth), (_, columns, key_heads, _) = shape_of(queries), shape_of(keys)
    if attributes.window_size is not None or heads != key_heads:
        return None
    if attributes.causal_mask is not None:
        offset = 0 if attributes.causal_mask == "TopLeft" else abs(rows - columns)
        masks.append(constant(np.triu(np.full((rows, columns), -np.inf, np.float32), offset + 1)))
    scale = depth**-0.5 if attributes.scale is None else attributes.scale.value
    queries, values = (block.emit(op.permute_dims(x, [0, 2, 1, 3])) for x in (queries, values))
    scores = op.matmul(queries, block.emit(op.permute_dims(keys, [0, 2, 3, 1])))
    scores = op.multiply(scores, relax.const(scale, "float32"))
    if masks:
        scores = op.add(scores, masks[0] if len(masks) == 1 else op.add(*masks))
    return op.permute_dims(op.matmul(op.nn.softmax(scores), values), [0, 2, 1, 3])


RULES: dict[str, Rule] = {
    "astype": _drop_if_idle,
    "broadcast_to": _drop_if_idle,
    "nn.attention": _spell_out_attention,
    "nn.attention_bias": _spell_out_attention,
    "nn.softmax": _mask_by_adding,
    "reshape": _unflatten_product,
    "shape_of": lambda _, call: call.args[0].ty.shape if static_shape(call.args[0]) else None,
    "split": _split_by_slicing,
    "where": _choose_number,
}
