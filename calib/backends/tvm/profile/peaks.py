"""The most that this machine can multiply and read, measured by loops that do nothing else.

A peak must be an upper bound, and noise can only lower it. So each is the best of many short runs.
"""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from calib.backends.tvm.cpu import Cpu, find_cpu
from calib.backends.tvm.kernels import instructions
from calib.backends.tvm.kernels.instructions import VECTORS, Dot
from calib.backends.tvm.kernels.program import Program, load, zeros
from calib.backends.tvm.kernels.work import Product
from calib.backends.tvm.passes.groups import LAYER
from calib.backends.tvm.sizes import free_axis
from calib.backends.tvm.tir_pipeline import TIR_PIPELINE

_SECONDS = 0.02  # Spent on each probe.
_LEAST_RUNS = 3
_STEPS = 64  # A tile's weights stay in the first-level cache.
_TILE_REPEATS = 2048  # About a millisecond, beside which starting the threads is nothing.
_STREAMS = 4  # A core fetches more from several places at once than from one.
_LEAST_READ = 2**26  # Bytes that each thread reads in one run.
_SMALLEST, _LARGEST = 2**14, 2**28  # Working sets: within any first-level cache, beyond the last.


def multiply_adds_per_second(product: Product, cpu: Cpu, threads: int) -> float:
    """With the fastest instructions that the target has for the product."""

    def rate(dot: Dot) -> float:
        inputs = np.ones(_STEPS * dot.max_rows * dot.depth, dot.input_type)
        weights = np.ones(_STEPS * dot.width * dot.depth, dot.weight_type)
        sums = np.zeros((threads, dot.max_rows * VECTORS * _sum_lanes(dot)), dot.sum_type)
        count = threads * _TILE_REPEATS * dot.max_rows * weights.size
        return count / _least_seconds(_multiplier(dot, cpu.name), [inputs, weights, sums])

    # A full tile hides the most latency, but a smaller one leaves registers for the products.
    dots = _dots(product, cpu.name)
    return max(rate(replace(dot, max_rows=dot.max_rows - less)) for dot in dots for less in (0, 1))


def working_set(size: int) -> int:
    """The size to measure for so many bytes. It rounds down, since less is read no slower."""
    return 2 ** (min(max(size, _SMALLEST), _LARGEST).bit_length() - 1)


def bytes_per_second(size: int, cpu: Cpu, threads: int) -> float:
    """When the threads read their shares of so many bytes again and again."""
    lanes = instructions.FLOAT_DOTS[cpu.name].lanes
    vectors = max(size // (threads * _STREAMS * lanes * 4), 1)
    values = np.ones((threads, _STREAMS, vectors, lanes), np.int32)
    repeats = -(-_LEAST_READ // values[0].nbytes)
    sums = np.zeros((threads, lanes), np.int32)
    return repeats * values.nbytes / _least_seconds(_reader(cpu.name), [values, sums], repeats)


def _dots(product: Product, target: str) -> list[Dot]:
    paired = [instructions.PAIRED_DOT] if target == "avx2" else []
    return {
        "int8": [instructions.INTEGER_DOTS[target], *paired],
        "short int8": [instructions.W4A8_DOTS[target]],
        "int16": [instructions.W8A16_DOTS[target]],
        "float32": [instructions.FLOAT_DOTS[target]],
    }[product]


def _sum_lanes(dot: Dot) -> int:
    """A vector holds twice as many 16-bit sums as 32-bit ones."""
    return dot.lanes * 4 // np.dtype(dot.sum_type).itemsize


@functools.cache
def _multiplier(dot: Dot, target: str) -> Callable[..., None]:
    """Each thread adds to one register tile, over and over."""
    program, threads = Program(), free_axis("threads")
    rows, size, lanes = dot.max_rows, dot.lanes * dot.depth, _sum_lanes(dot)
    inputs = program.parameter("inputs", [_STEPS * rows * dot.depth], dot.input_type)
    weights = program.parameter("weights", [_STEPS * VECTORS * size], dot.weight_type)
    sums = program.parameter("sums", [threads, rows * VECTORS * lanes], dot.sum_type)
    with program.threads(threads) as share, share as task:
        tile = [program.variable("sum", zeros(dot.sum_type, lanes)) for _ in range(rows * VECTORS)]
        with program.loop("repeat", _TILE_REPEATS), program.loop("step", _STEPS) as step:
            for at, total in enumerate(tile):
                x = load(inputs, (step * rows + at // VECTORS) * dot.depth, dot.depth)
                w = load(weights, (step * VECTORS + at % VECTORS) * size, size)
                program.assign(total, dot.step(load(total, 0), x, w))
        for at, total in enumerate(tile):
            program.store(sums, (task * len(tile) + at) * lanes, load(total, 0))
    return _built(program, target)


@functools.cache
def _reader(target: str) -> Callable[..., None]:
    """Each thread sums its own values, over and over."""
    program, lanes = Program(), instructions.FLOAT_DOTS[target].lanes
    threads, vectors, repeats = map(free_axis, ("threads", "vectors", "repeats"))
    values = program.parameter("values", [threads, _STREAMS, vectors, lanes], "int32")
    sums = program.parameter("sums", [threads, lanes], "int32")
    with program.threads(threads) as share, share as task:
        totals = [program.variable("total", zeros("int32", lanes)) for _ in range(_STREAMS)]
        starts = [program.let((task * _STREAMS + at) * vectors * lanes) for at in range(_STREAMS)]
        with program.loop("repeat", repeats), program.loop("vector", vectors) as vector:
            for total, start in zip(totals, starts, strict=True):
                program.assign(total, load(total, 0) + load(values, start + vector * lanes, lanes))
        program.store(sums, task * lanes, functools.reduce(tirx.Add, (load(x, 0) for x in totals)))
    return _built(program, target)


def _built(program: Program, target: str) -> Callable[..., None]:
    function = program.finish().function.with_attr({"global_symbol": "main", LAYER: "probe"})
    return tirx.build(function, find_cpu(target).target, TIR_PIPELINE)["main"]


def _least_seconds(probe: Callable[..., None], arrays: Sequence[np.ndarray], *sizes: Any) -> float:
    arguments = [*sizes, *map(tvm.runtime.tensor, arrays)]
    seconds: list[float] = []
    while len(seconds) < _LEAST_RUNS or sum(seconds) < _SECONDS:
        start = time.perf_counter()
        probe(*arguments)
        seconds.append(time.perf_counter() - start)
    return min(seconds)
