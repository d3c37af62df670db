"""One CPU schedule for whatever lies between layers: parallel outside, vectorised inside.

Cheap stages are inlined. The rest are nested so that their results stay close: a tile of registers
at a time for pooling and matrix products, a row at a time for softmax and normalisation.
"""

import contextlib
import math
import operator
from itertools import accumulate

from tvm import s_tir, tirx
from tvm.error import InternalError
from tvm.s_tir.schedule import LoopRV, ScheduleError

from calib.backends.tvm.passes.loops import (
    PIECE,
    Stage,
    extent,
    is_fixed,
    is_formula,
    length_of,
    vector_width,
    vectorize,
    with_pieces_vectorized,
)
from calib.backends.tvm.passes.plain_sizes import with_plain_sizes

# An attribute of a function with symbolic sizes: the condition under which it uses threads.
WORTH_THREADS = "calib.worth_threads"

_TILE_ROWS, _TILE_COLUMNS = 4, 16  # Eight AVX2 registers of float32.
_THREADED_STEPS = 1 << 13  # Fewer steps take less time than handing them to another thread.
_SHARED_TURNS = 40  # Enough to divide about evenly among the threads.
_LARGE_IMAGE = 1 << 16  # In values. Fewer pass quickly from one core's cache to another's.
_SHORT_LOOP = 9  # Up to a 3x3 window, looping costs more than the body does.


def schedule(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function, scheduled as far as its form allows. Hand-written loops stay as they are."""
    if not is_formula(function):
        return function
    sch = s_tir.Schedule(with_plain_sizes(function), error_render_level="none")
    _inline(sch)
    sch = _split_row_reductions(sch)
    steps = _steps(sch)
    nests = [map(sch.get, sch.get_loops(stage.block)) for stage in Stage.all(sch)]
    total = sum(math.prod(loop.extent for loop in nest) for nest in nests)
    is_free = not isinstance(total, int | tirx.IntImm)
    products = (_nest_ragged_product, _nest_product)
    for nest in (*products, _nest_image_sum, _nest_window, _nest_rows, _nest_nothing):
        trial = sch.copy()
        # TVM refuses any step that would change the result; then the next way is tried.
        with contextlib.suppress(ScheduleError, InternalError, KeyError, ValueError):
            applies = nest(Stage.all(trial), threaded=is_free or steps >= _THREADED_STEPS)
            if applies and _steps(trial) <= 2 * steps:  # Nesting can make a stage repeat its work.
                sch = trial
                break
    if is_free:
        _start_reductions_first(sch)
    scheduled = with_pieces_vectorized(sch.mod["main"]).with_attr("tirx.is_scheduled", True)
    return scheduled.with_attr(WORTH_THREADS, total >= _THREADED_STEPS) if is_free else scheduled


def _start_reductions_first(sch: s_tir.Schedule) -> None:
    """TVM sets a sum to zero in its loop's first turn, which an axis of length 0 does not have."""
    for stage in Stage.all(sch):
        if sch.get(stage.block).init is not None and not is_fixed(sch, *stage.reduced()):
            with contextlib.suppress(ScheduleError):
                sch.decompose_reduction(stage.block, stage.reduced()[0])


def _steps(sch: s_tir.Schedule) -> int:
    return sum(stage.steps for stage in Stage.all(sch))


def _inline(sch: s_tir.Schedule) -> None:
    for stage in Stage.all(sch):
        repeats_exponential = "fast_exp" in stage.name and len(stage.readers) > 1
        pads_product = "pad" in stage.name and any(reader.is_product for reader in stage.readers)
        if not repeats_exponential and not pads_product:
            with contextlib.suppress(ScheduleError):
                sch.compute_inline(stage.block)


def _split_row_reductions(sch: s_tir.Schedule) -> s_tir.Schedule:
    """Reduce a row to one vector first, since LLVM may not reorder a float sum by itself."""
    for block in [stage.block for stage in Stage.all(sch)]:
        stage = Stage(sch, block)
        if (row := stage.row) is not None:
            width = vector_width(sch, row, _TILE_COLUMNS)
            others = [loop for loop in stage.reduced() if not sch.get(loop).same_as(sch.get(row))]
            if width is not None and (others or extent(sch, row) > width):
                trial = sch.copy()
                with contextlib.suppress(ScheduleError, InternalError):
                    trial.reorder(*others, row)
                    trial.rfactor(trial.split(row, [None, width])[1], -1)
                    sch = trial
    return sch


def _nest_ragged_product(stages: list[Stage], threaded: bool) -> bool:
    """Pad a matrix product, such as one over 197 tokens, to whole tiles."""
    if len(stages) < 2 or not stages[-2].name.startswith("matmul"):
        return False
    product, sch = stages[-2], stages[-2].sch
    if not is_fixed(sch, *sch.get_loops(product.block)[-3:-1]):
        return False
    *outer, _ = (length_of(axis.dom.extent) for axis in sch.get(product.block).iter_vars)
    if len(outer) < 2 or (outer[-2] % _TILE_ROWS == 0 and outer[-1] % _TILE_COLUMNS == 0):
        return False
    sch.pad_einsum(product.block, [1] * (len(outer) - 2) + [_TILE_ROWS, _TILE_COLUMNS, 1])
    sch.compute_inline(product.readers[0].block)
    sch.cache_write(product.block, 0, "global")
    *tiled, last = Stage.all(sch)
    return _nest_product(tiled, threaded) and _nest_nothing([last], threaded)


def _nest_product(stages: list[Stage], threaded: bool) -> bool:
    if len(stages) < 2 or not stages[-2].is_product or not stages[-2].spatial():
        return False
    *earlier, product, last = stages
    sch, reduced = last.sch, product.reduced()
    *outer, columns = product.spatial()
    if not is_fixed(sch, columns):
        return False
    width = vector_width(sch, columns, _TILE_COLUMNS) or extent(sch, columns)
    tiles, lanes = sch.split(columns, [None, width])
    rows = []
    if outer and is_fixed(sch, outer[-1]):
        height = math.gcd(extent(sch, outer[-1]), _TILE_ROWS)
        rows = sch.split(outer[-1], [None, height])[1:]
    sch.reorder(tiles, *reduced, *rows, lanes)
    sch.reverse_compute_at(last.block, tiles)
    for loop in rows:
        sch.unroll(loop)
    for loop in (lanes, *last.spatial(below=tiles)[-1:]):
        vectorize(sch, loop)
    if threaded:
        product.parallelize(tiles)
    sch.decompose_reduction(product.block, reduced[0])
    return _nest_nothing(earlier, threaded)


def _nest_image_sum(stages: list[Stage], threaded: bool) -> bool:
    """Reduce each row of a large image first, so that a thread reads the rows that it wrote."""
    if len(stages) != 2 or stages[0].row is not None or stages[0].steps < _LARGE_IMAGE:
        return False
    sch, total = stages[0].sch, stages[0]
    reduced, spatial = total.reduced(), total.spatial()
    if (len(reduced), len(spatial)) != (2, 1) or not is_fixed(sch, *reduced, *spatial):
        return False
    rows = Stage(sch, sch.rfactor(reduced[0], 0))
    (channels, row), (column,) = rows.spatial(), rows.reduced()
    sch.reorder(row, column, channels)
    vectorize(sch, channels)
    rows.parallelize(row)
    sch.decompose_reduction(rows.block, column)
    return _nest_window(stages, threaded=False)


def _nest_window(stages: list[Stage], threaded: bool) -> bool:
    """Schedule a pooling, or any reduction across rows, with a sum in each vector lane."""
    if len(stages) != 2 or stages[0].row is not None or not stages[1].spatial():
        return False
    window, last = stages
    sch = last.sch
    *outer, inner = last.spatial()
    if not is_fixed(sch, inner):
        return False
    vectors, lanes = sch.split(inner, [None, vector_width(sch, inner) or extent(sch, inner)])
    sch.compute_at(window.block, vectors)
    reduced, spatial = window.reduced(below=vectors), window.spatial(below=vectors)
    if not reduced or len(spatial) != 1:
        return False
    sch.reorder(*reduced, *spatial)
    if is_fixed(sch, *reduced) and math.prod(extent(sch, x) for x in reduced) <= _SHORT_LOOP:
        for loop in reduced:
            sch.unroll(loop)
    vectorize(sch, spatial[0])
    vectorize(sch, lanes)
    if threaded:
        last.parallelize(outer[-1] if len(outer) > 1 else vectors)
    sch.decompose_reduction(window.block, reduced[0])
    return True


def _nest_rows(stages: list[Stage], threaded: bool) -> bool:
    *earlier, last = stages
    if not earlier or last.reduced() or len(last.spatial()) < 2:
        return False
    sch = last.sch
    *_, row, inner = last.spatial()
    for stage in reversed(earlier):
        sch.compute_at(stage.block, row)
    for stage in earlier:
        for lanes in stage.spatial(below=row)[-1:]:
            if stage.reduced(below=row):
                sch.reorder(*stage.reduced(below=row), lanes)
            vectorize(sch, lanes)
    vectorize(sch, inner)
    if threaded:
        last.parallelize(row)
    return True


def _nest_nothing(stages: list[Stage], threaded: bool) -> bool:
    for stage in stages:
        sch, outer, reduced = stage.sch, stage.spatial(), stage.reduced()
        if not outer:
            continue
        inner = outer.pop()
        if not reduced and outer and (lengths := stage.pieces(inner)):
            if threaded:
                stage.parallelize(_last_shared(sch, outer))
            for piece in sch.loop_partition(inner, [*lengths[:-1], None]):
                sch.annotate(piece, PIECE, 1)
            continue
        if reduced:
            sch.reorder(*reduced, inner)
            vectorize(sch, inner)
        elif outer and is_fixed(sch, inner) and extent(sch, inner) < 4:
            sch.unroll(inner)  # An image's colours: LLVM vectorises along the pixels instead.
            outer = outer[:-1] or outer
        else:
            vectors = vectorize(sch, inner)
            outer = outer or [vectors]
        if threaded and outer:
            stage.parallelize(_last_shared(sch, outer))
    return True


def _last_shared(sch: s_tir.Schedule, loops: list[LoopRV]) -> LoopRV:
    """The last loop to share among threads. Each one that is shared costs a division a turn."""
    turns = accumulate((extent(sch, loop) for loop in loops), operator.mul)
    enough = (loop for loop, count in zip(loops, turns, strict=True) if count >= _SHARED_TURNS)
    return next(enough, loops[-1])
