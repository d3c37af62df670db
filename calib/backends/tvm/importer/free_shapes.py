"""Operators whose output shape the graph computes, for symbolic sizes.

Each takes its first input as a tensor and the others as lists of sizes.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, te, tirx

from calib.backends.tvm.expressions import shape_expr, shape_of
from calib.backends.tvm.importer.agreement import broadcastable
from calib.backends.tvm.importer.counting import with_length_check
from calib.backends.tvm.importer.facts import Facts, NotSymbolicError
from calib.backends.tvm.sizes import Size, expression

_ENDLESS = 2**31 - 1  # Exporters write at least this for "to the end".


class FreeShapes:
    def __init__(self, builder: relax.BlockBuilder, facts: Facts) -> None:
        self._builder, self._facts = builder, facts
        self.operators: dict[str, Callable[..., relax.Expr]] = {
            "Expand": self._expand,
            "Pad": self._pad,
            "Reshape": self._reshape,
            "Slice": self._slice,
            "Squeeze": self._squeeze,
            "Tile": self._tile,
        }

    def resized(self, x: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        """The tensor with this shape: its sizes restated, or its axes of length 1 broadcast."""
        had = shape_of(x)
        if had == tuple(shape):
            return x
        if all(old in (1, new) for old, new in zip(had[::-1], shape[::-1], strict=False)):
            return self._builder.emit(relax.op.broadcast_to(x, shape_expr(shape)))
        restated = [
            old if old == 1 else new for old, new in zip(had, shape[-len(had) :], strict=True)
        ]
        if self._facts.depends_on_data(*(a - b for a, b in zip(had, restated, strict=True))):
            x = with_length_check(self._builder, x, restated)

        def resize(x: te.Tensor, shape: list[tirx.Expr]) -> te.Tensor:
            def element(*index: tirx.Var) -> tirx.Expr:
                inner = index[len(index) - len(had) :]
                return x(*(0 if old == 1 else i for old, i in zip(had, inner, strict=True)))

            return te.compute(shape, element, name="resize")

        return self._builder.emit_te(resize, x, shape_expr(shape))

    def tensor(self, array: np.ndarray, dtype: str) -> relax.Expr:
        """A tensor that holds these sizes as its values."""

        def sizes(values: list[tirx.Expr]) -> te.Tensor:
            def element(*index: tirx.Var) -> tirx.Expr:
                place = sum(i * math.prod(array.shape[k + 1 :]) for k, i in enumerate(index))
                chosen = values[0]
                for number, value in enumerate(values[1:], start=1):
                    chosen = tirx.Select(place == number, value, chosen)
                return chosen.astype(dtype)

            return te.compute(array.shape, element, name="sizes")

        return self._builder.emit_te(sizes, list(map(expression, array.flat)))

    def range(self, start: Size, stop: Size, step: Size, dtype: str) -> relax.Expr:
        def arange(start: tirx.Expr, step: tirx.Expr, count: tirx.Expr) -> te.Tensor:
            return te.compute([count], lambda i: (start + i * step).astype(dtype), name="arange")

        count = self._count(start, stop, step)
        return self._builder.emit_te(arange, *map(expression, (start, step, count)))

    def _count(self, start: Size, stop: Size, step: Size) -> Size:
        if not isinstance(step, int) or not step:
            raise NotSymbolicError(f"its step is {step}")
        span = stop - start if step > 0 else start - stop
        return self._facts.larger((span + abs(step) - 1) // abs(step), 0)

    def _expand(self, node: ir.Node, x: relax.Expr, shape: list[Size]) -> relax.Expr:
        had, wanted = broadcastable([shape_of(x), tuple(shape)], self._facts)
        pairs = zip_longest(had[::-1], wanted[::-1], fillvalue=1)
        return self.resized(self.resized(x, had), [b if a == 1 else a for a, b in pairs][::-1])

    def _pad(self, node: ir.Node, x: relax.Expr, pads: list[Size], *given: Any) -> relax.Expr:
        """Pad with a constant. Negative widths crop."""
        filler, axes = (*given, None, None)[:2]
        if all(width == 0 for width in pads):
            return x
        had, axes = shape_of(x), axes or range(x.ty.ndim)
        before, shape = [0] * len(had), list(had)
        for axis, first, last in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
            before[axis], shape[axis] = first, first + had[axis] + last

        def pad(x: te.Tensor, before: list[tirx.Expr], shape: list[tirx.Expr]) -> te.Tensor:
            def element(*index: tirx.Var) -> tirx.Expr:
                inner = [i - skip for i, skip in zip(index, before, strict=True)]
                tests = (tirx.all(inner[axis] >= 0, inner[axis] < x.shape[axis]) for axis in axes)
                outside = tirx.const(np.ravel(filler or 0).item(), x.dtype)
                return tirx.if_then_else(tirx.all(*tests), x(*inner), outside)

            return te.compute(shape, element, name="pad")

        return self._builder.call_te(pad, x, list(map(expression, before)), shape_expr(shape))

    def _reshape(self, node: ir.Node, x: relax.Expr, shape: list[Size]) -> relax.Expr:
        had, keeps_zeros = shape_of(x), node.attributes.get_int("allowzero", 0)
        shape = [had[i] if n == 0 and not keeps_zeros else n for i, n in enumerate(shape)]
        for axis, size in enumerate(shape):
            # At run time it must not be 0 or -1, which mean something else.
            if not isinstance(size, int):
                self._facts.require(size if keeps_zeros or had[axis:][:1] == (size,) else size - 1)
        old, new = Counter(had), Counter(shape)
        total, given = (math.prod(each.elements()) for each in (old - new, new - old))
        if -1 in shape:
            self._facts.require(-given - 1)
            rest = total // -given
            if self._facts.depends_on_data(given) and rest * -given != total:
                rest = total // self._facts.larger(-given, 1)  # Dividing by zero would be fatal.
            shape[shape.index(-1)] = rest
            given *= -rest
        self._facts.equate(total, given)
        x = self.resized(x, list(map(self._facts.settled, had)))
        return relax.op.reshape(x, shape_expr(list(map(self._facts.settled, shape))))

    def _slice(
        self, node: ir.Node, x: relax.Expr, starts: list[Size], stops: list[Size], *given: Any
    ) -> relax.Expr:
        axes, steps = (*given, None, None)[:2]
        shape = list(shape_of(x))
        firsts, strides = [0] * len(shape), [1] * len(shape)
        for index, axis in enumerate(axes or range(len(starts))):
            step, length = steps[index] if steps else 1, shape[axis]
            is_backwards = int(step < 0)
            firsts[axis] = self._place(starts[index], length, 0, length - is_backwards)
            stop = self._place(stops[index], length, -is_backwards, length - is_backwards)
            shape[axis], strides[axis] = self._count(firsts[axis], stop, step), step
        if tuple(shape) == shape_of(x) and set(strides) == {1}:
            return x
        cut = [
            axis for axis, had in enumerate(shape_of(x)) if (had, 1) != (shape[axis], strides[axis])
        ]
        is_fixed = all(
            isinstance(n, int) for a in cut for n in (firsts[a], shape[a], shape_of(x)[a])
        )
        if is_fixed and min(strides) > 0:  # Later passes recognise this form.
            spans = [
                (firsts[a], firsts[a] + (shape[a] - 1) * strides[a] + 1, strides[a]) for a in cut
            ]
            return relax.op.strided_slice(x, cut, *map(list, zip(*spans, strict=True)))

        def part(x: te.Tensor, firsts: list[tirx.Expr], shape: list[tirx.Expr]) -> te.Tensor:
            def element(*index: tirx.Var) -> tirx.Expr:
                return x(*(a + i * n for a, i, n in zip(firsts, index, strides, strict=True)))

            return te.compute(shape, element, name="part")

        return self._builder.call_te(part, x, list(map(expression, firsts)), shape_expr(shape))

    def _place(self, index: Size, length: Size, low: Size, high: Size) -> Size:
        if isinstance(index, int) and abs(index) >= _ENDLESS:
            return high if index > 0 else low
        if self._facts.is_negative(index):
            return self._facts.larger(index + length, low)
        return self._facts.smaller(index, high)

    def _squeeze(self, node: ir.Node, x: relax.Expr, axes: list[int] | None = None) -> relax.Expr:
        """Squeeze. With no axes given, the kept ones are required never to have length 1."""
        had, kept = shape_of(x), []
        named = {axis % len(had) for axis in axes or ()}
        for axis, size in enumerate(had):
            if axis in named or (not named and self._facts.usual(size) == 1):
                self._facts.equate(size, 1)
            else:
                self._facts.require(size if axes else size - 2)
                kept.append(size)
        x = self.resized(x, list(map(self._facts.settled, had)))
        return relax.op.reshape(x, shape_expr(list(map(self._facts.settled, kept))))

    def _tile(self, node: ir.Node, x: relax.Expr, repeats: list[Size]) -> relax.Expr:
        pairs = list(zip(repeats, shape_of(x), strict=True))
        if all(1 in pair for pair in pairs):
            return self.resized(x, list(map(math.prod, pairs)))
        spaced = self._builder.emit(relax.op.expand_dims(x, list(range(0, 2 * len(pairs), 2))))
        repeated = self.resized(spaced, [size for pair in pairs for size in pair])
        return relax.op.reshape(repeated, shape_expr(list(map(math.prod, pairs))))
