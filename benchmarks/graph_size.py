"""Time and peak memory of each step, on a graph of 300 nodes and on one of 3,000.

Each size runs in a fresh process, after a small model has paid for the imports.
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import calib

SIZES = (300, 3000)
MOST_GROWTH = 15  # Linear is 10, quadratic 100.
_CHANNELS = 16
_SHAPE = (_CHANNELS, 8, 8)


def residual_network(nodes: int) -> onnx.ModelProto:
    """Blocks of Conv, BatchNorm, Relu, Conv and Add."""
    random = np.random.default_rng(0)
    body, blocks = [], nodes // 5
    weights: dict[str, np.ndarray] = {}
    for i in range(blocks):
        norm = [f"{part}{i}" for part in ("gamma", "beta", "mean", "variance")]
        weights |= {name: random.uniform(0.5, 1, _CHANNELS) for name in norm}
        for name in (f"u{i}", f"v{i}"):
            weights[name] = random.normal(0, 0.02, (_CHANNELS, _CHANNELS, 3, 3))
        body += [
            helper.make_node("Conv", [f"x{i}", f"u{i}"], [f"a{i}"], pads=[1] * 4),
            helper.make_node("BatchNormalization", [f"a{i}", *norm], [f"b{i}"]),
            helper.make_node("Relu", [f"b{i}"], [f"c{i}"]),
            helper.make_node("Conv", [f"c{i}", f"v{i}"], [f"d{i}"], pads=[1] * 4),
            helper.make_node("Add", [f"d{i}", f"x{i}"], [f"x{i + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, ["N", *_SHAPE])
        for i in (0, blocks)
    )
    tensors = [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()]
    graph = helper.make_graph(body, "residual", [first], [last], tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def run_steps(nodes: int, folder: Path) -> dict[str, float]:
    """The seconds of each step."""
    seconds = {}

    @contextmanager
    def step(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[f"{name}, s"] = time.perf_counter() - start

    onnx.save(residual_network(nodes), folder / "float.onnx")
    data = np.random.default_rng(1).normal(size=(8, *_SHAPE)).astype(np.float32)
    with step("load"):
        model = calib.load_model(folder / "float.onnx")
    with step("calibrate"):
        calibration = calib.calibrate(model, data, refine="none")
    with step("quantize"):
        quantized = calib.quantize(model, calibration, target="avx2")
    with step("save"):
        calibration.save(folder / "model.calib")
        quantized.save(folder / "int8.onnx")
    return seconds


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _measure_here(nodes: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        run_steps(5, Path(folder))
        before = _peak_megabytes()
        return {**run_steps(nodes, Path(folder)), "added memory, MB": _peak_megabytes() - before}


def measure(nodes: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measure_here, nodes).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [[measure(nodes) for nodes in SIZES] for _ in range(parser.parse_args().rounds)]
    print(f"{'nodes':<18}{SIZES[0]:>8}{SIZES[1]:>8}  growth (target {MOST_GROWTH})")
    met = True
    for name in rounds[0][0]:
        small, large = (statistics.median(each[size][name] for each in rounds) for size in (0, 1))
        print(f"{name:<18}{small:>8.2f}{large:>8.2f}{large / small:>7.1f}x")
        met &= large <= MOST_GROWTH * small
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
