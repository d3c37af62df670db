"""Greedy non-maximum suppression, for any number of boxes."""

from typing import NamedTuple

from tvm import tirx

from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, load


class _Span(NamedTuple):
    """A box along one axis."""

    low: Expr
    high: Expr


def build_suppression(is_centred: bool) -> Kernel:
    """A kernel that lists the kept boxes of each sample and class, best first, and then -1.

    Its second result is working memory: the boxes that are still to be kept or suppressed.
    """
    program = Program()
    shape = samples, classes, count = [tirx.Var(name, "int64") for name in ("n", "c", "boxes")]
    boxes = program.parameter("boxes", (samples, count, 4), "float32")
    scores = program.parameter("scores", shape, "float32")
    most = load(program.parameter("most", (1,), "int64"), 0)
    overlap, least = (load(program.parameter(x, (1,), "float32"), 0) for x in ("overlap", "least"))
    room = tirx.Var("room", "int64")  # At least as many as a class may keep.
    kept = program.parameter("kept", (samples, classes, room), "int64")
    waiting = program.parameter("waiting", (count,), "int64")
    with program.loop("row", samples * classes) as row:
        start, first_box = program.let(row * count), program.let(row // classes * count)
        length = program.variable("length", tirx.const(0, "int64"))

        def enlist(box: Expr) -> None:
            program.store(waiting, load(length, 0), box)
            program.assign(length, load(length, 0) + 1)

        with program.loop("turn", room) as turn:
            program.store(kept, row * room + turn, tirx.const(-1, "int64"))
        takes_all = tirx.isnan(least)  # A threshold of NaN stands for none.
        with (
            program.loop("box", count) as box,
            program.when(tirx.any(takes_all, load(scores, start + box) > least)),
        ):
            enlist(box)
        with program.loop("turn", tirx.min(most, count)) as turn:
            remaining = program.let(load(length, 0))
            with program.when(remaining > 0):
                best = _best(program, scores, waiting, start, remaining)
                program.store(kept, row * room + turn, best)
                winner = _spans(program, boxes, first_box + best, is_centred)
                program.assign(length, tirx.const(0, "int64"))
                with program.loop("place", remaining) as place:
                    box = program.let(load(waiting, place))
                    rival = _spans(program, boxes, first_box + box, is_centred)
                    with program.when(tirx.all(box != best, _share(winner, rival) <= overlap)):
                        enlist(box)
    return program.finish()


def _best(program: Program, scores: Buffer, waiting: Buffer, start: Expr, remaining: Expr) -> Expr:
    """The waiting box with the highest score; among equals, the first."""
    best = program.variable("best", load(waiting, 0))
    with program.loop("place", remaining) as place:
        box = program.let(load(waiting, place))
        with program.when(load(scores, start + box) > load(scores, start + load(best, 0))):
            program.assign(best, box)
    return program.let(load(best, 0))


def _spans(program: Program, boxes: Buffer, box: Expr, is_centred: bool) -> list[_Span]:
    """A box's extent along each axis, from two opposite corners or from its centre and size."""
    spans = []
    for axis in range(2):
        a, b = load(boxes, box * 4 + axis), load(boxes, box * 4 + axis + 2)
        ends = (a - b * 0.5, a + b * 0.5) if is_centred else (tirx.min(a, b), tirx.max(a, b))
        spans.append(_Span(*map(program.let, ends)))
    return spans


def _share(first: list[_Span], second: list[_Span]) -> Expr:
    """Intersection over union."""

    def area(box: list[_Span]) -> Expr:
        height, width = (tirx.max(span.high - span.low, 0.0) for span in box)
        return height * width

    both = zip(first, second, strict=True)
    common = area([_Span(tirx.max(a.low, b.low), tirx.min(a.high, b.high)) for a, b in both])
    return tirx.Select(common > 0, common / (area(first) + area(second) - common), 0.0)
