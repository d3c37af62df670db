"""Attention for a decoding step: a task for each query, with lanes along its depth and its keys."""

import math

from tvm import tirx

from calib.backends.tvm.kernels.functions import LOWEST, across_lanes, exp_of_negative, number
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.matrices import Attention, Operands
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    as_expr,
    ceil_div,
    join,
    load,
    pick,
    splat,
    zeros,
)
from calib.backends.tvm.kernels.spans import filled, spans

FEW_QUERIES = 4
_MIXED_VECTORS = 8  # Output vectors at a time: enough independent sums to hide latency.


def attend_one_by_one(
    program: Program, form: Attention, tensors: Operands, scale: Expr, dot: Dot
) -> None:
    """Emit attention query by query. Queries and keys must be contiguous along their depth."""
    lanes, count = dot.lanes, as_expr(form.keys)
    vectors = ceil_div(form.keys, lanes)
    with program.threads(math.prod(form.stack) * form.queries) as share:
        weights = program.scratch("weights", vectors * lanes, "float32")
        with share as task:
            matrix = program.let(tirx.truncdiv(task, as_expr(form.queries)))
            query = program.let(task - matrix * form.queries)
            tensors.select(matrix)
            top = program.variable("top", number(-math.inf, lanes))
            with program.loop("vector", vectors) as vector:
                places = [vector * lanes + lane for lane in range(lanes)]
                keys = [program.let(tirx.min(place, count - 1)) for place in places]
                scores = _products(program, tensors, form.depth, query, keys) * splat(scale, lanes)
                if tensors.mask is not None:
                    scores += join([tensors.mask.load(query, key) for key in keys], lanes)
                is_key = join(places, lanes) < splat(count, lanes)
                scores = program.let(tirx.Select(is_key, scores, number(-math.inf, lanes)))
                program.store(weights, vector * lanes, scores)
                program.assign(top, tirx.Max(load(top, 0), scores))
            share_of_one = _exponentiate(program, weights, vectors, load(top, 0), lanes)
            for first, width in spans(program, form.outputs, _MIXED_VECTORS * lanes):
                total = program.variable("sum", zeros("float32", width))
                with program.loop("key", count) as key:
                    values = tensors.values.load(key, first, width)
                    program.assign(total, dot.step(load(total, 0), load(weights, key), values))
                tensors.write(query, first, load(total, 0) * splat(share_of_one, width))


def _products(
    program: Program, tensors: Operands, depth: int, query: Expr, keys: list[Expr]
) -> Expr:
    """One query's dot products with these keys, as a vector with a lane for each key."""
    lanes = len(keys)
    sums = [program.variable("sum", zeros("float32", lanes)) for _ in keys]
    for step, used in spans(program, depth, lanes):
        part = program.let(tensors.queries.load(query, step, used))
        for key, total in zip(keys, sums, strict=True):
            product = part * tensors.keys.load(step, key, used)
            program.assign(total, filled(product, lanes) + load(total, 0))
    vectors = [program.let(load(total, 0)) for total in sums]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [program.let(pick(pair, evens) + pick(pair, odds)) for pair in pairs]
    return vectors[0]


def _exponentiate(program: Program, weights: Buffer, vectors: Expr, tops: Expr, lanes: int) -> Expr:
    """Exponentiate the scores in place, and return 1 / their sum, or 0 if all keys are masked."""
    top = across_lanes(program, tirx.Max, tops)
    level = program.let(tirx.max(top, tirx.const(LOWEST, "float32")))
    total = program.variable("total", zeros("float32", lanes))
    with program.loop("vector", vectors) as vector:
        weight = exp_of_negative(
            program, load(weights, vector * lanes, lanes) - splat(level, lanes)
        )
        program.store(weights, vector * lanes, weight)
        program.assign(total, load(total, 0) + weight)
    whole = across_lanes(program, tirx.Add, load(total, 0))
    return program.let(tirx.Select(top < level, number(0, 1), 1 / whole))
