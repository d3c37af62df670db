"""The pass that brings any front end's module to the one spelling that later passes look for."""

from collections.abc import Callable

import numpy as np
import tvm
from tvm import relax

from calib.backends.tvm.expressions import (
    constant,
    dtype_of,
    operator_of,
    shape_of,
    static_shape,
    with_arguments,
)
from calib.backends.tvm.passes.blocks import rebind, rewrite_blocks
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.deconvolution import deconvolve_by_phase
from calib.backends.tvm.passes.folding import RESHAPES
from calib.graph.patterns import find_scores

# These pick elements without changing them, so they can run on the integers.
_SELECTIONS = (
    *RESHAPES,
    *("max", "permute_dims", "split", "strided_slice", "take"),
    *("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d"),
)
_BLOTS_OUT = -1e30  # Adding less than this to a score is the same as replacing the score.


@tvm.transform.module_pass(opt_level=0)
class Canonicalize:
    """Inline functions, form dataflow blocks, and give each operation one spelling.

    8-bit activations become uint8, and are dequantized only where something computes with them.
    """

    def transform_module(self, module: tvm.IRModule, context: object) -> tvm.IRModule:
        module = relax.transform.LambdaLift()(module)
        if not branches_in(module):  # TVM's memory planner needs each branch to stay a function.
            module = relax.transform.InlinePrivateFunctions()(module)
        module = relax.transform.DecomposeOpsForInference()(module)
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        return rewrite_blocks(relax.transform.CanonicalizeBindings()(module), _respell)


def branches_in(module: tvm.IRModule) -> list[relax.SeqExpr]:
    """Both sides of each `If` that stands directly in a function."""
    functions = [each for each in module.functions.values() if isinstance(each, relax.Function)]
    blocks = [block for function in functions for block in function.body.blocks]
    plain = [block for block in blocks if not isinstance(block, relax.DataflowBlock)]
    values = [binding.value for block in plain for binding in block.bindings]
    return [x for v in values if isinstance(v, relax.If) for x in (v.true_branch, v.false_branch)]


class Block(Dataflow):
    """A block as it is being written."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        super().__init__()
        self.builder = builder

    def emit(self, value: relax.Expr) -> relax.Var:
        """Bind a value, respelt, where later rules can see it."""
        value = self.builder.normalize(value)
        variable = relax.DataflowVar("lv", value.ty)
        self.bind(variable, value)
        return variable

    def bind(self, variable: relax.Var, value: relax.Expr) -> None:
        rule = _RULES.get(operator_of(value))
        respelt = None if rule is None else rule(self, value)
        self.define(variable, rebind(self.builder, variable, value if respelt is None else respelt))


def _respell(builder: relax.BlockBuilder, source: relax.DataflowBlock) -> None:
    block = Block(builder)
    for binding in source.bindings:
        if isinstance(binding, relax.VarBinding):
            block.bind(binding.var, binding.value)
        else:
            builder.emit_normalized(binding)


def _select_before_dequantizing(block: Block, call: relax.Call) -> relax.Expr | None:
    restoring = block.call(call.args[0], "dequantize")
    if restoring is None or block.encoding(restoring) is None:
        return None
    if operator_of(call) == "take" and call.attrs.mode == "nan":
        return None

    def restored(integers: relax.Var) -> relax.Var:
        parameters = (constant(np.reshape(block.array(x), ())) for x in restoring.args[1:])
        return block.emit(relax.op.dequantize(integers, *parameters))

    selection = block.builder.normalize(with_arguments(call, [restoring.args[0], *call.args[1:]]))
    if isinstance(selection.ty, relax.TupleType):
        parts, count = block.emit(selection), len(selection.ty.fields)
        return relax.Tuple([restored(block.emit(parts[index])) for index in range(count)])
    # `dequantize` wants an axis, which a scalar lacks.
    return restored(block.emit(selection)) if selection.ty.ndim > 0 else None


def _quantize_unsigned(block: Block, call: relax.Call) -> relax.Expr | None:
    """The kernels take uint8. Rounding again to the same levels is dropped."""
    encoding, x = block.encoding(call), call.args[0]
    if encoding is None or block.is_constant(x):
        return None
    integers, earlier = block.unrounded(x, encoding.format.dtype)
    if earlier == encoding:
        return integers
    if encoding.format.dtype != "int8":
        return None
    zero_point = relax.const(encoding.unsigned().zero_point, "uint8")
    unsigned = relax.op.quantize(x, call.args[1], zero_point, call.attrs.axis, "uint8")
    return relax.op.astype(_flip_sign_bit(block, block.emit(unsigned)), "int8")


def _dequantize_unsigned(block: Block, call: relax.Call) -> relax.Expr | None:
    encoding, x = block.encoding(call), call.args[0]
    if encoding is None or encoding.format.dtype != "int8" or block.is_constant(x):
        return None
    cast = block.call(x, "astype")
    is_from_bytes = cast is not None and dtype_of(cast.args[0]) == "uint8"
    bits = cast.args[0] if cast is not None and is_from_bytes else relax.op.astype(x, "uint8")
    zero_point = relax.const(encoding.unsigned().zero_point, "uint8")
    unsigned = _flip_sign_bit(block, bits)
    return relax.op.dequantize(unsigned, call.args[1], zero_point, call.attrs.axis)


def _flip_sign_bit(block: Block, bits: relax.Expr) -> relax.Expr:
    flip = block.call(bits, "bitwise_xor")
    if flip is not None and flip.args[1].ty.ndim == 0 and block.number(flip.args[1]) == 128:
        return flip.args[0]
    return block.emit(relax.op.bitwise_xor(bits, relax.const(128, "uint8")))


def _mask_by_adding(block: Block, call: relax.Call) -> relax.Expr | None:
    """The attention kernel adds its mask, so a `where` before the softmax becomes a sum."""
    choice = block.call(call.args[0], "where")
    if choice is None or dtype_of(choice) != "float32":
        return None
    test, *branches = choice.args
    for kept, other in ((0, 1), (1, 0)):
        scores, filler = branches[kept], block.number(branches[other])
        fits = static_shape(scores) == static_shape(choice) is not None
        if fits and filler is not None and filler < _BLOTS_OUT and find_scores(block, scores):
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


# Each gives the call's new spelling, or `None` to keep it.
_RULES: dict[str | None, Callable[[Block, relax.Call], relax.Expr | None]] = {
    **dict.fromkeys(_SELECTIONS, _select_before_dequantizing),
    "dequantize": _dequantize_unsigned,
    "nn.attention": _spell_out_attention,
    "nn.attention_bias": _spell_out_attention,
    "nn.conv2d_transpose": lambda block, call: deconvolve_by_phase(block.builder, block, call),
    "nn.softmax": _mask_by_adding,
    "quantize": _quantize_unsigned,
    "shape_of": lambda block, call: (
        None if static_shape(call.args[0]) is None else call.args[0].ty.shape
    ),
}
