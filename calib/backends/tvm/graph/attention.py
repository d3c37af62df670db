"""Two MatMuls around a Softmax, as one kernel.

Every node before the second MatMul has been emitted by then; what nothing else reads is dead code.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.graph.layers import call_kernel
from calib.backends.tvm.graph.operators import Operand
from calib.backends.tvm.graph.tensors import Order, Tensor, constant, reshape, row_major
from calib.backends.tvm.kernels.attention import Attention, Layout, build_attention
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, INTEGER_DOTS
from calib.backends.tvm.kernels.integer_attention import Grids, build_integer_attention
from calib.graph.editing import made_by
from calib.signature import Shape

Lookup = Callable[[ir.Value | None], Operand]

_BLOTS_OUT = -1e30  # Adding less than this to a score is the same as replacing the score.


def emit_attention(mixing: ir.Node, operand: Lookup, cpu: Cpu) -> Tensor | None:
    """The result of a MatMul of attention weights and values; `None` for any other MatMul."""
    restoring = made_by(mixing.inputs[0], "DequantizeLinear")
    rounding = restoring and made_by(restoring.inputs[0], "QuantizeLinear")
    softmax = made_by(_unguarded((rounding or mixing).inputs[0], operand), "Softmax")
    found = softmax and _find_scores(softmax.inputs[0], operand)
    if not softmax or not found:
        return None
    scores, scale, mask = found
    factors = [x for x in map(operand, (*scores.inputs, *mixing.inputs)) if isinstance(x, Tensor)]
    if len(factors) < 4 or not all(map(_is_matrix_of_floats, factors)):
        return None
    grids = [x.grid for x in factors if x.grid]
    if not rounding:
        factors = [x.dequantized() for x in factors]
    elif len(grids) < 4 or factors[0].shape[-1] % INTEGER_DOTS[cpu.name].depth:
        return None
    queries, keys, weights, values = factors
    rank, stack = weights.rank, weights.shape[:-2]
    fits = (
        softmax.attributes.get_int("axis", -1) % rank == rank - 1
        and weights.shape[-2:] == (queries.shape[-2], keys.shape[-1])
        and values.rank <= rank
        and np.broadcast_shapes(stack, values.shape[:-2]) == stack
    )
    if isinstance(mask, np.ndarray):
        mask = Tensor.stored(weights.builder, constant(np.atleast_2d(mask)))
    if not fits or not (mask is None or (isinstance(mask, Tensor) and mask.rank >= 2)):
        return None

    stored = [(x, next(iter(x.copies), x.order)) for x in (queries, keys)]
    if rounding:
        stored = [(queries, _innermost(queries, -1)), (keys, _innermost(keys, -2))]
    stored.append((values, _innermost(values, -1)))
    if mask is not None:
        stored.append((mask.dequantized(), _innermost(mask, -2)))
    layouts = [_layout(x.shape, order, rank) for x, order in stored]
    # Heads are joined next, so they go inside the queries.
    shape = (*weights.shape[:-1], values.shape[-1])
    order = (0, 2, 1, 3) if rank == 4 else row_major(rank)
    attention = Attention(
        stack,
        queries=queries.shape[-2],
        keys=keys.shape[-1],
        depth=queries.shape[-1],
        outputs=shape[-1],
        scale=scale,
        query_layout=layouts[0],
        key_layout=layouts[1],
        value_layout=layouts[2],
        output_layout=_layout(shape, order, rank),
        mask_layout=None if mask is None else layouts[3],
    )
    if rounding:
        kernel = build_integer_attention(attention, Grids(*grids), INTEGER_DOTS[cpu.name])
    else:
        kernel = build_attention(attention, FLOAT_DOTS[cpu.name])
    kind = "int8 attention" if rounding else "attention"
    arguments = [*map(constant, kernel.constants)]
    arguments += [x.store(order, [math.prod(x.shape)]) for x, order in stored]
    result = relax.TensorType([math.prod(shape)], "float32")
    data = call_kernel(weights.builder, kernel, kind, arguments, result, mixing.name or "")
    data = reshape(weights.builder, data, [shape[axis] for axis in order])
    return Tensor.stored(weights.builder, data, order)


def _is_matrix_of_floats(x: Tensor) -> bool:
    return (x.grid is not None or x.dtype == "float32") and x.rank >= 2 and 0 not in x.shape


def _unguarded(weights: ir.Value | None, operand: Lookup) -> ir.Value | None:
    """Exporters turn the NaN of a wholly masked row into zero, as the kernel does by itself."""
    if where := made_by(weights, "Where"):
        test, filler, source = where.inputs
        is_nan = made_by(test, "IsNaN")
        if is_nan and is_nan.inputs[0] is source and _scalar(operand(filler)) == 0:
            return source
    return weights


def _find_scores(
    logits: ir.Value | None, operand: Lookup
) -> tuple[ir.Node, float, Operand | None] | None:
    """The MatMul behind a Softmax's input, the factor on its result, and what is added to that."""
    for value, mask in _unmasked(logits, operand):
        scale = 1.0
        if scaling := made_by(value, "Mul", "Div"):
            value, factor = scaling.inputs[0], _scalar(operand(scaling.inputs[1]))
            if not factor:
                continue
            scale = factor if scaling.op_type == "Mul" else 1 / factor
        if scores := made_by(value, "MatMul"):
            return scores, scale, mask()
    return None


def _unmasked(
    logits: ir.Value | None, operand: Lookup
) -> Iterator[tuple[ir.Value | None, Callable[[], Operand | None]]]:
    """Each way to read the logits as scores plus a mask. Only the right one's mask is emitted."""
    yield logits, lambda: None
    if add := made_by(logits, "Add"):
        for scores, mask in (add.inputs, add.inputs[::-1]):
            yield scores, partial(operand, mask)
    if where := made_by(logits, "Where"):
        test, *branches = map(operand, where.inputs)
        for kept in (0, 1):
            filler = _scalar(branches[1 - kept])
            if filler is not None and filler < _BLOTS_OUT:
                terms = np.array([filler, 0] if kept else [0, filler], np.float32)
                yield where.inputs[1 + kept], partial(_choose, test, terms)


def _choose(test: Operand, terms: np.ndarray) -> Operand:
    if not isinstance(test, Tensor):
        return np.where(test, *terms) if isinstance(test, np.ndarray) else test
    chosen = relax.op.where(test.values(), *map(constant, terms))
    return Tensor.computed(test.builder, chosen, test.order)


def _scalar(operand: Operand) -> float | None:
    return operand.item() if isinstance(operand, np.ndarray) and operand.size == 1 else None


def _innermost(x: Tensor, axis: int) -> Order:
    """The tensor's own layout, but with this axis last."""
    return (*(each for each in x.order if each != axis % x.rank), axis % x.rank)


def _layout(shape: Shape, order: Order, rank: int) -> Layout:
    strides = [0] * len(shape)
    for position, axis in enumerate(order):
        if shape[axis] > 1:
            strides[axis] = math.prod(shape[inner] for inner in order[position + 1 :])
    return Layout(math.prod(shape), (*[0] * (rank - len(shape)), *strides))
