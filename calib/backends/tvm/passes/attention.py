"""Two matrix products around a softmax, as one kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import constant, dtype_of, known_shape, shape_of, tensor_type
from calib.backends.tvm.kernels.attention import build_attention, may_have_few
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, INTEGER_DOTS
from calib.backends.tvm.kernels.integer_attention import Grids, build_integer_attention
from calib.backends.tvm.kernels.matrices import Attention
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.heads import repeated_heads
from calib.backends.tvm.passes.strides import broadcasts, innermost, layout_of
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major
from calib.backends.tvm.sizes import Sizes
from calib.graph import patterns

_DEEPEST_DOT = max(dot.depth for dot in INTEGER_DOTS.values())


@dataclass(frozen=True)
class AttentionGroup:
    """A `Group` whose inputs are the queries, the keys, the values, and a mask if there is one."""

    name: str
    inputs: tuple[relax.Expr, ...]
    shape: Sizes
    scale: float
    grids: Grids | None  # Set where both products are in 8 bits.
    sharing: tuple[int, ...]  # For each input, how many query heads share each of its heads.

    @property
    def kind(self) -> str:
        return "int8 attention" if self.grids else "attention"

    @property
    def order(self) -> Order:
        """The output's layout: heads inside queries, since the next operator merges the heads."""
        return (0, 2, 1, 3) if len(self.shape) == 4 else row_major(len(self.shape))

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        queries, keys, values, *masks = inputs
        orders = [next(iter(x.copies), x.order) for x in (queries, keys)]
        if self.grids or may_have_few(queries.shape[-2]):
            orders = [innermost(queries, -1), innermost(keys, -2)]
        return [*orders, innermost(values, -1), *(innermost(mask, -2) for mask in masks)]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        (queries, keys, *_), rank = inputs, len(self.shape)
        stored = list(zip(inputs, self.input_orders(inputs), strict=True))
        shared = zip(stored, self.sharing, strict=True)
        layouts = [layout_of(x.shape, order, rank, heads) for (x, order), heads in shared]
        attention = Attention(
            self.shape[:-2],
            queries=queries.shape[-2],
            keys=keys.shape[-1],
            depth=queries.shape[-1],
            outputs=self.shape[-1],
            scale=self.scale,
            query_layout=layouts[0],
            key_layout=layouts[1],
            value_layout=layouts[2],
            output_layout=layout_of(self.shape, self.order, rank),
            mask_layout=layouts[3] if len(layouts) > 3 else None,
        )
        if self.grids:
            kernel = build_integer_attention(attention, self.grids, INTEGER_DOTS[cpu.name])
        else:
            kernel = build_attention(attention, FLOAT_DOTS[cpu.name])
        arguments = [*map(constant, kernel.constants)]
        arguments += [x.store(order, [math.prod(x.shape)]) for x, order in stored]
        result = tensor_type([math.prod(self.shape)], "float32")
        return call_kernel(queries.builder, kernel, self.kind, arguments, result, name)


def find_attentions(flow: Dataflow) -> dict[relax.Var, AttentionGroup]:
    """Each attention that the kernels can compute, by its result."""
    found = filter(None, (patterns.find_attention(flow, value) for value in flow.values))
    return {each.result: group for each in found if (group := _group(flow, each))}


def _group(flow: Dataflow, attention: patterns.Attention[relax.Expr]) -> AttentionGroup | None:
    scores, result = attention.scores, attention.result
    terms = [list(flow.operands(masked, "Add")) for masked in scores.masked]
    if len(terms) > 1 or [] in terms:
        return None
    masks = [second if first.same_as(scores.scaled) else first for first, second in terms]
    factors = [*flow.operands(scores.product, "MatMul"), *flow.operands(result, "MatMul")]
    if not all(map(_is_matrix_of_floats, (*factors, result))):
        return None
    queries, keys, weights, values = map(shape_of, factors)
    softmax = flow.values[attention.softmax]
    fits = (
        softmax.attrs.axis % len(weights) == len(weights) - 1
        and weights[-2:] == (queries[-2], keys[-1])
        and isinstance(queries[-1], int)
        and isinstance(values[-1], int)
        and all(broadcasts(each[:-2], weights[:-2]) for each in (queries, keys, values))
        and all(broadcasts(known_shape(mask), weights) for mask in masks)
        and scores.scaled not in masks
    )
    grids = None
    if attention.is_rounded:
        rounding = flow.values[flow.operands(factors[2], "DequantizeLinear")[0]]
        unrounded = [flow.unrounded(x, "uint8") for x in factors]
        factors, encodings = [x for x, _ in unrounded], [each for _, each in unrounded if each]
        if len(encodings) < 4 or encodings[2] != flow.encoding(rounding):
            return None
        fits, grids = fits and queries[-1] % _DEEPEST_DOT == 0, Grids(*encodings)
    (q, q_factor, q_heads), (k, k_factor, k_heads) = (_source(flow, x) for x in factors[:2])
    v, v_heads = repeated_heads(flow, factors[3])
    scale, sharing = (
        scores.factor * q_factor * k_factor,
        (q_heads, k_heads, v_heads, *[1] * len(masks)),
    )
    group = AttentionGroup(result.name, (q, k, v, *masks), shape_of(result), scale, grids, sharing)
    return group if fits else None


def _source(flow: Dataflow, x: relax.Expr) -> tuple[relax.Expr, float, int]:
    """The tensor before it was scaled and its heads were repeated, the factor, and the repeats."""
    x, heads = repeated_heads(flow, x)
    factor, tensors = patterns.factors_of(flow, x)
    is_scaled = len(tensors) == 1 and known_shape(tensors[0]) == shape_of(x)
    return (tensors[0], factor, heads) if is_scaled and dtype_of(x) == "float32" else (x, 1, heads)


def _is_matrix_of_floats(x: relax.Expr) -> bool:
    shape = known_shape(x)
    return shape is not None and len(shape) >= 2 and 0 not in shape and dtype_of(x) == "float32"
