"""Questions about the loops around one stage of a TIR schedule, and small changes to them."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm_ffi import structural_map, structural_walk

from calib.backends.tvm.sizes import axes_in, size_of, substituted, usual

PIECE = "calib.piece"  # Marks the loop over one of the tensors that are concatenated.

_WIDTHS = (32, 16, 8, 4)  # LLVM splits a vector that is wider than the CPU's.
_MOST_PIECES = 64  # Each is a loop to compile.


class Stage:
    """A block of a schedule. Loops that run once are left out of every list."""

    def __init__(self, sch: s_tir.Schedule, block: SBlockRV) -> None:
        self.sch = sch
        self.block = block

    @classmethod
    def all(cls, sch: s_tir.Schedule) -> list["Stage"]:
        return [cls(sch, block) for block in sch.get_child_blocks(sch.get_sblock("root"))]

    @property
    def name(self) -> str:
        return self.sch.get(self.block).name_hint

    @property
    def readers(self) -> list["Stage"]:
        return [Stage(self.sch, block) for block in self.sch.get_consumers(self.block)]

    @property
    def steps(self) -> int:
        return math.prod(extent(self.sch, loop) for loop in self.sch.get_loops(self.block))

    @property
    def is_product(self) -> bool:
        """Whether it sums the products of two tensors."""
        return self.name.startswith(("matmul", "T_einsum", "conv", "group_conv", "compute")) and (
            bool(self.reduced()) and len(self.sch.get(self.block).reads) >= 2
        )

    @property
    def row(self) -> LoopRV | None:
        """The loop along the axis that is contiguous in its input, if it reduces that axis."""
        block = self.sch.get(self.block)
        if self.is_product or not self.reduced() or not block.reads:
            return None
        read = max(block.reads, key=lambda region: math.prod(map(length_of, region.source.shape)))
        axes = zip(read.source.shape, read.region, strict=True)
        indices = [span.min for length, span in axes if length_of(length) > 1]
        loops = (
            self._loops(lambda axis: _is_reducing(axis) and axis.var.same_as(indices[-1]))
            if indices
            else []
        )
        return loops[-1] if loops else None

    def spatial(self, below: LoopRV | None = None) -> list[LoopRV]:
        return self._loops(lambda axis: not _is_reducing(axis), below)

    def reduced(self, below: LoopRV | None = None) -> list[LoopRV]:
        return self._loops(_is_reducing, below)

    def pieces(self, loop: LoopRV) -> list[int]:
        """The lengths of the tensors that it concatenates along this loop, if it does."""
        sch, counter, cuts = self.sch, self.sch.get(loop).loop_var, {0}
        realize = tvm.get_global_func("s_tir.schedule.GetSBlockRealize")(sch, self.block)
        bindings = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        axes = [axis.var for axis, index in bindings if index.same_as(counter)]

        def note(test: tirx.LE) -> None:
            if isinstance(test.a, tirx.IntImm) and any(map(test.b.same_as, axes)):
                cuts.add(min(max(int(test.a), 0), extent(sch, loop)))

        structural_walk(realize.block.body, (tirx.LE, note))
        ends = sorted({*cuts, extent(sch, loop)})
        is_joined = is_fixed(sch, loop) and 2 < len(ends) <= _MOST_PIECES + 1
        return [end - start for start, end in pairwise(ends)] if is_joined else []

    def parallelize(self, last: LoopRV) -> None:
        """Share out all the loops down to `last` among the threads."""
        loops = list(self.sch.get_loops(self.block))
        self.sch.parallel(self.sch.fuse(*loops[: self._position(loops, last) + 1]))

    def _loops(
        self, is_wanted: Callable[[tirx.IterVar], bool], below: LoopRV | None = None
    ) -> list[LoopRV]:
        realize = tvm.get_global_func("s_tir.schedule.GetSBlockRealize")(self.sch, self.block)
        variables = {
            variable
            for axis, index in zip(realize.block.iter_vars, realize.iter_values, strict=True)
            if is_wanted(axis)
            for variable in tirx.analysis.undefined_vars(index)
        }
        loops = list(self.sch.get_loops(self.block))
        if below is not None:
            loops = loops[self._position(loops, below) + 1 :]
        loops = [loop for loop in loops if self.sch.get(loop).loop_var in variables]
        return [loop for loop in loops if extent(self.sch, loop) > 1]

    def _position(self, loops: Sequence[LoopRV], loop: LoopRV) -> int:
        wanted = self.sch.get(loop)
        return next(i for i, other in enumerate(loops) if self.sch.get(other).same_as(wanted))


def is_formula(function: tirx.PrimFunc) -> bool:
    """Whether each stage defines its elements one by one, under plain loops of known length."""
    if not isinstance(function, tirx.PrimFunc) or "tirx.is_scheduled" in function.attrs:
        return False
    body = function.body
    if not isinstance(body, s_tir.SBlockRealize) or body.block.name_hint != "root":
        return False
    sch = s_tir.Schedule(function)
    stages = [stage.block for stage in Stage.all(sch)]
    loops = [sch.get(loop) for stage in stages for loop in sch.get_loops(stage)]
    blocks = [sch.get(stage) for stage in stages]
    written = [region.source for block in blocks for region in block.writes]
    return (
        bool(blocks)
        and all(_is_known(size, ()) for x in function.params for size in getattr(x.ty, "shape", ()))
        and all(x.kind == tirx.ForKind.SERIAL and _is_known(x.extent, loops) for x in loops)
        and all(block.iter_vars or isinstance(block.body, tirx.BufferStore) for block in blocks)
        and len(set(written)) == len(written)
    )


def _is_known(length: tirx.Expr, loops: Sequence[tirx.For]) -> bool:
    """Whether the function's sizes decide it, and neither the data nor another loop."""
    try:
        variables = {axis.variable for axis in axes_in(size_of(length))}
    except KeyError:
        return False
    return not variables or not any(loop.loop_var in variables for loop in loops)


def extent(sch: s_tir.Schedule, loop: LoopRV) -> int:
    """The loop's length. A symbolic one counts as its opt length, and at least 2."""
    return length_of(sch.get(loop).extent)


def length_of(size: tirx.Expr) -> int:
    return int(size) if isinstance(size, tirx.IntImm) else max(usual(size_of(size)), 2)


def is_fixed(sch: s_tir.Schedule, *loops: LoopRV) -> bool:
    return all(isinstance(sch.get(loop).extent, tirx.IntImm) for loop in loops)


def vector_width(sch: s_tir.Schedule, loop: LoopRV, most: int = _WIDTHS[0]) -> int | None:
    """The widest vector that divides the loop."""
    fitting = (width for width in _WIDTHS if width <= most and extent(sch, loop) % width == 0)
    return next(fitting, None) if is_fixed(sch, loop) else None


def vectorize(sch: s_tir.Schedule, loop: LoopRV) -> LoopRV:
    """Return the loop over vectors. Where no width divides it, LLVM vectorises it with a tail."""
    width = vector_width(sch, loop)
    if width is None or width < min(extent(sch, loop), 8):
        return loop
    vectors, lanes = sch.split(loop, [None, width])
    sch.vectorize(lanes)
    return vectors


def with_pieces_vectorized(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Vectorise each loop marked as a `PIECE`. A schedule cannot, unless it starts at 0.

    The last vector may overlap the one before it, since writing an element twice does no harm.
    """

    def in_vectors(loop: tirx.For) -> tirx.Stmt:
        if PIECE not in loop.annotations:
            return loop
        length, kind = int(loop.extent), loop.loop_var.ty.dtype
        width = next((width for width in _WIDTHS if width <= length), 1)
        vector, lane = tirx.Var("vector", kind), tirx.Var("lane", kind)
        first = tirx.min(vector * width, length - width) if length % width else vector * width
        body = substituted(loop.body, {loop.loop_var: loop.min + first + lane})
        zero, lanes, vectors = (tirx.const(n, kind) for n in (0, width, -(-length // width)))
        body = tirx.For(lane, zero, lanes, tirx.ForKind.VECTORIZED, body)
        return tirx.For(vector, zero, vectors, tirx.ForKind.SERIAL, body)

    return structural_map(function, (tirx.For, in_vectors), order="post")


def _is_reducing(axis: tirx.IterVar) -> bool:
    return axis.iter_type == tirx.IterVar.CommReduce
