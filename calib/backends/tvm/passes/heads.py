"""Rules that write grouped heads as one `repeat`, right before the product that reads them.

The attention kernel absorbs it, and reads each head of keys and values in place.
"""

import numpy as np
from tvm import relax

from calib.backends.tvm.expressions import known_shape, permutation, with_arguments
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.rules import Block, Rule

_HEADS, _RANK = 1, 4


def repeated_heads(flow: Dataflow, x: relax.Expr) -> tuple[relax.Expr, int]:
    """The tensor before its heads were repeated, and how often they were."""
    call = flow.call(x, "repeat")
    if call is None or call.ty.ndim != _RANK or call.attrs.axis not in (_HEADS, _HEADS - _RANK):
        return x, 1
    return flow.resolve(call.args[0]), int(call.attrs.repeats)


def _from_taking(block: Block, call: relax.Call) -> relax.Expr | None:
    x, picks = call.args
    shape = known_shape(x)
    if (
        not shape
        or (len(shape), call.attrs.axis) != (_RANK, _HEADS)
        or not block.is_constant(picks)
    ):
        return None
    heads, picked = shape[_HEADS], block.array(picks)
    if not isinstance(heads, int) or not 0 < heads < picked.size:
        return None
    is_even = np.array_equal(picked, np.arange(heads).repeat(times := picked.size // heads))
    return relax.op.repeat(x, times, _HEADS) if is_even else None


def _from_broadcasting(block: Block, call: relax.Call) -> relax.Expr | None:
    """Rewrite `x[:, :, None].expand(...).reshape(...)` as a `repeat`."""
    spreading = block.call(call.args[0], "broadcast_to")
    widening = (
        None if spreading is None else block.call(spreading.args[0], "expand_dims", "reshape")
    )
    if widening is None:
        return None
    shapes = [known_shape(x) or () for x in (widening.args[0], widening, spreading, call)]
    if list(map(len, shapes)) != [_RANK, _RANK + 1, _RANK + 1, _RANK]:
        return None
    (batch, heads, *rest), times = shapes[0], shapes[2][2]
    wanted = [(batch, heads, 1, *rest), (batch, heads, times, *rest), (batch, heads * times, *rest)]
    is_repeat = isinstance(times, int) and shapes[1:] == wanted
    return relax.op.repeat(widening.args[0], times, _HEADS) if is_repeat else None


def _transpose_in_place(block: Block, call: relax.Call) -> relax.Expr | None:
    """Simplify PyTorch's transpose of the keys, which merges samples and heads around it."""
    swapping = block.call(call.args[0], "permute_dims")
    joining = None if swapping is None else block.call(swapping.args[0], "reshape")
    shape = None if joining is None else known_shape(joining.args[0])
    if joining is None or not shape or len(shape) != _RANK or permutation(swapping) != (0, 2, 1):
        return None
    batch, heads, rows, columns = shape
    wanted = ((batch * heads, rows, columns), (batch, heads, columns, rows))
    if (known_shape(joining), known_shape(call)) != wanted:
        return None
    return block.emit(relax.op.permute_dims(joining.args[0], [0, 1, 3, 2]))


def _repeat_afterwards(block: Block, call: relax.Call, keeps_heads: bool) -> relax.Expr | None:
    x, times = repeated_heads(block, call.args[0])
    if times == 1 or not keeps_heads or call.ty.ndim != _RANK:
        return None
    return relax.op.repeat(block.emit(with_arguments(call, [x, *call.args[1:]])), times, _HEADS)


def _past_scaling(block: Block, call: relax.Call) -> relax.Expr | None:
    return _repeat_afterwards(block, call, block.number(call.args[1]) is not None)


def _past_permuting(block: Block, call: relax.Call) -> relax.Expr | None:
    return _repeat_afterwards(block, call, call.ty.ndim == _RANK and permutation(call)[1] == _HEADS)


def _reshape(block: Block, call: relax.Call) -> relax.Expr | None:
    repeated = _from_broadcasting(block, call)
    return _transpose_in_place(block, call) if repeated is None else repeated


RULES: dict[str, Rule] = {
    "multiply": _past_scaling,
    "permute_dims": _past_permuting,
    "reshape": _reshape,
    "take": _from_taking,
}
