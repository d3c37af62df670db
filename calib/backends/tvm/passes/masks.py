"""A rule that adds up attention's masks and biases first, since its kernel takes only one."""

from functools import reduce

from tvm import relax

from calib.backends.tvm.expressions import (
    dtype_of,
    known_shape,
    shape_expr,
    shape_of,
    with_arguments,
)
from calib.backends.tvm.passes.rules import Block, Rule
from calib.backends.tvm.sizes import Sizes
from calib.graph.patterns import find_scores

_Term = tuple[relax.Expr, Sizes]  # With the shape that the scores have where it is added.
_MOST_STEPS = 6


def _join_masks(block: Block, call: relax.Call) -> relax.Expr | None:
    shape = known_shape(call)
    found = shape and dtype_of(call) == "float32" and _terms(block, call.args[0], _MOST_STEPS)
    if not found or shape_of(found[0]) != shape:
        return None
    scores, terms = found
    if len(terms) < 2 and all(added_at == shape for _, added_at in terms):
        return None

    def fitted(term: relax.Expr, added_at: Sizes) -> relax.Expr:
        if added_at == shape:
            return term
        whole = block.emit(relax.op.broadcast_to(term, shape_expr(added_at)))
        return block.emit(relax.op.reshape(whole, shape_expr(shape)))

    mask = reduce(lambda a, b: block.emit(relax.op.add(a, b)), (fitted(*each) for each in terms))
    return with_arguments(call, [block.emit(relax.op.add(scores, mask))])


def _terms(block: Block, x: relax.Expr, steps: int) -> tuple[relax.Expr, list[_Term]] | None:
    """Attention's scaled scores and what is added to them, perhaps between reshapes, as in Swin."""
    if (shape := known_shape(x)) is None or not steps:
        return None
    if find_scores(block, x, most_masks=0):
        return x, []
    if (reshaping := block.call(x, "reshape")) is not None:
        return _terms(block, reshaping.args[0], steps - 1)
    operands = block.operands(x, "Add")
    for scores, term in (operands, operands[::-1]) if operands else ():
        if known_shape(scores) == shape and (found := _terms(block, scores, steps - 1)):
            return found[0], [*found[1], (term, shape)]
    return None


RULES: dict[str, Rule] = {"nn.softmax": _join_masks}
