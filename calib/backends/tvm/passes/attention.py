"""Two matrix products around a softmax, as one kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import (
    constant,
    dtype_of,
    known_shape,
    permutation,
    shape_of,
    tensor_type,
)
from calib.backends.tvm.kernels.attention import build_attention, may_have_few
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, INTEGER_DOTS, WIDE_DOTS
from calib.backends.tvm.kernels.integer_attention import Grids, build_integer_attention
from calib.backends.tvm.kernels.matrices import Attention
from calib.backends.tvm.kernels.one_query import FEW_QUERIES
from calib.backends.tvm.kernels.rounding import Rounding
from calib.backends.tvm.kernels.wide_attention import build_wide_attention
from calib.backends.tvm.kernels.work import Product, counting
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.heads import repeated_heads
from calib.backends.tvm.passes.rounding import find_rounding
from calib.backends.tvm.passes.strides import broadcasts, innermost, layout_of
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major
from calib.backends.tvm.passes.views import View, view_of
from calib.backends.tvm.sizes import Sizes
from calib.graph import patterns

_DEEPEST_DOT = max(dot.depth for dot in INTEGER_DOTS.values())


@dataclass(frozen=True)
class AttentionGroup:
    """A `Group` whose inputs are the queries, the keys, the values, and a mask if there is one."""

    name: str
    views: tuple[View, ...]
    shape: Sizes  # Of the second product.
    scale: float
    grids: Grids | None  # Set where both products are in 8 bits.
    sharing: tuple[int, ...]  # For each input, how many query heads share each of its heads.
    written: Order  # The layout of the second product.
    order: Order  # The same memory as the group's result, which may have other axes.
    rounding: Rounding | None = None

    @property
    def inputs(self) -> list[relax.Expr]:
        return [view.source for view in self.views]

    @property
    def kind(self) -> str:
        return "int8 attention" if self.grids else "attention"

    @property
    def _may_be_wide(self) -> bool:
        """Whether 16-bit products will do, since the result keeps only 8 bits."""
        is_coarse = self.rounding is not None and self.rounding.grid.format.dtype == "uint8"
        queries, depth = self.views[0].shape[-2:]
        is_many = not isinstance(queries, int) or queries > FEW_QUERIES
        return is_coarse and is_many and depth % 2 == 0 and not self.grids

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        def with_dense(index: int, axis: int) -> Order:
            x, axes = inputs[index], self.views[index].axes
            return innermost(x, axes[axis][0] - x.rank) if len(axes) >= -axis else x.order

        orders = [next(iter(x.copies), x.order) for x in inputs[:2]]
        if self.grids or self._may_be_wide or may_have_few(self.views[0].shape[-2]):
            orders = [with_dense(0, -1), with_dense(1, -2)]
        return [*orders, with_dense(2, -1), *(with_dense(3, -2) for _ in inputs[3:])]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        orders = self.input_orders(inputs)
        form = self._form(orders)
        unit: Product
        if self.grids:
            kernel, unit = build_integer_attention(form, self.grids, INTEGER_DOTS[cpu.name]), "int8"
        elif self._may_be_wide and cpu.name in WIDE_DOTS:
            kernel, unit = build_wide_attention(form, cpu.name), "int16"
        else:
            kernel, unit = build_attention(form, FLOAT_DOTS[cpu.name]), "float32"
        keys = form.keys if isinstance(form.keys, int) else 1
        kernel = counting(kernel, {unit: keys * (form.depth + form.outputs) / form.outputs})
        stored = (x.store(y, [math.prod(x.shape)]) for x, y in zip(inputs, orders, strict=True))
        arguments = [*map(constant, kernel.constants), *stored]
        dtype = element_type(self.rounding.grid if self.rounding else None)
        result = tensor_type([math.prod(self.shape)], dtype)
        return call_kernel(inputs[0].builder, kernel, self.kind, arguments, result, name)

    def _form(self, orders: Sequence[Order]) -> Attention:
        (queries, keys, *_), rank = self.views, len(self.shape)
        stored = zip(self.views, orders, self.sharing, strict=True)
        layouts = [view.layout(order, rank, heads) for view, order, heads in stored]
        gains = self.rounding and _covered(self.shape, self.written, self.rounding.gains.size)
        return Attention(
            self.shape[:-2],
            queries=queries.shape[-2],
            keys=keys.shape[-1],
            depth=queries.shape[-1],
            outputs=self.shape[-1],
            scale=self.scale,
            query_layout=layouts[0],
            key_layout=layouts[1],
            value_layout=layouts[2],
            output_layout=layout_of(self.shape, self.written, rank),
            mask_layout=layouts[3] if len(layouts) > 3 else None,
            rounding=self.rounding,
            gain_layout=layout_of(gains, self.written, rank) if gains else None,
        )


def find_attentions(flow: Dataflow) -> dict[relax.Var, AttentionGroup]:
    """Each attention that the kernels can compute, by its result, quantized if it is."""
    found = filter(None, (patterns.find_attention(flow, value) for value in flow.values))
    groups = {each.result: group for each in found if (group := _group(flow, each))}
    for value in flow.values if groups else ():
        if rounded := find_rounding(flow, value):
            x, order = _before_merging(flow, rounded[0])
            if x in groups and _covered(shape_of(x), order, rounded[1].gains.size):
                group = replace(groups.pop(x), rounding=rounded[1], written=order)
                groups[value] = replace(group, order=row_major(value.ty.ndim))
    return groups


def _before_merging(flow: Dataflow, x: relax.Expr) -> tuple[relax.Expr, Order]:
    """The tensor before its heads were transposed and merged, and the transposition."""
    while (call := flow.call(x, "reshape")) is not None and flow.has_one_reader(call.args[0]):
        x = call.args[0]
    if (call := flow.call(x, "permute_dims")) is not None and flow.has_one_reader(call.args[0]):
        return call.args[0], permutation(call)
    return x, row_major(x.ty.ndim)


def _covered(shape: Sizes, order: Order, channels: int) -> Sizes | None:
    """The shape with only the innermost axes, if they hold whole outputs of so many channels."""
    for count in range(1, len(order) + 1) if order[-1] == len(order) - 1 else ():
        if math.prod(shape[axis] for axis in order[-count:]) == channels:
            return tuple(n if axis in order[-count:] else 1 for axis, n in enumerate(shape))
    return None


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
    if not fits:
        return None
    views: tuple[View, ...] = (view_of(flow, q, -1), view_of(flow, k, -2), view_of(flow, v, -1))
    views += tuple(map(View.whole, masks))
    # Heads go inside queries, since the next operator merges the heads.
    order = (0, 2, 1, 3) if result.ty.ndim == 4 else row_major(result.ty.ndim)
    return AttentionGroup(result.name, views, shape_of(result), scale, grids, sharing, order, order)


def _source(flow: Dataflow, x: relax.Expr) -> tuple[relax.Expr, float, int]:
    """The tensor before it was scaled and its heads were repeated, the factor, and the repeats."""
    x, heads = repeated_heads(flow, x)
    factor, tensors = patterns.factors_of(flow, x)
    is_scaled = len(tensors) == 1 and known_shape(tensors[0]) == shape_of(x)
    return (tensors[0], factor, heads) if is_scaled and dtype_of(x) == "float32" else (x, 1, heads)


def _is_matrix_of_floats(x: relax.Expr) -> bool:
    shape = known_shape(x)
    return shape is not None and len(shape) >= 2 and 0 not in shape and dtype_of(x) == "float32"
