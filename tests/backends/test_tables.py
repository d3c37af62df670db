"""Embedding tables, from the saved file in a plain runtime."""

from functools import cache

import numpy as np
import onnx
import pytest

import calib
from tests.backends.checks import saved_run
from tests.backends.plain import SUFFIXES
from tests.graphs import normal, parse, run, sqnr

IDS = np.random.default_rng(0).integers(-600, 600, (16, 5))
HEADS = {
    "copy": "[head] y = MatMul(loud, transposed)",
    "shared": "flat = Flatten<axis = 2>(loud) [head] y = Gemm<transB = 1>(flat, table)",
}


@cache
def tied(head, width):
    """The head's inputs differ in size, so refinement rescales its weights."""
    table = normal(600, width, scale=0.1)
    model = parse(
        f"""(int64[N, 5] ids) => (float[{"?, " * (head == "copy")}?, 600] y, float[N, 5, ?] rows) {{
            [embed] rows = Gather(table, ids)
            hidden = Tanh(rows)
            loud = Mul(hidden, sizes)
            {HEADS[head]}
        }}""",
        table=table,
        transposed=table.T.copy(),
        sizes=np.linspace(1, 4, width, dtype="float32"),
    )
    return model, calib.calibrate(model, IDS, min_sqnr_db=18)


@pytest.mark.slow
def test_a_tied_table_is_right_on_every_backend(backend):
    model, calibration = tied("copy", 128)
    quantized = calib.quantize(model, calibration, backend)
    table = quantized.plan.tables["embed"]
    wanted = ("float", None) if backend.name == "tensorrt" else ("w8", "head")
    assert (table.format, table.tied_to) == wanted
    for exact, got in zip(run(model, IDS[:8]), saved_run(quantized, backend, IDS[:8]), strict=True):
        assert sqnr(exact, got) > 30


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(("head", "width"), [("copy", 128), ("shared", 120)])
@pytest.mark.parametrize(
    ("format", "decibels", "share"),
    [("w8a8", 30, 0.31), ("w8", 30, 0.31), ("w4a8", 17, 0.19), ("float", 100, 1.05)],
)
def test_tied_weights_are_stored_once(backend, head, width, format, decibels, share, tmp_path):
    model, calibration = tied(head, width)
    plan = calibration.plan(model, backend).with_formats({"head": format})
    quantized = calib.quantize(model, calibration, backend, plan=plan)
    for wanted, got in zip(run(model, IDS), saved_run(quantized, backend, IDS), strict=True):
        assert sqnr(wanted, got) > decibels
    quantized.save(path := tmp_path / f"model{SUFFIXES[backend]}")
    weights = path.with_suffix(".bin") if backend == "openvino" else path
    assert weights.stat().st_size < share * 600 * width * 4


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(("format", "decibels"), [("w8", 40), ("w4", 20)])
def test_a_table_alone_restores_only_the_rows_that_it_gathers(backend, format, decibels, tmp_path):
    text = "(int64[N] ids) => (float[N, 40] y) { y = Gather(table, ids) }"
    model, ids = parse(text, table=(600, 40)), IDS[:, 0]
    quantized = calib.quantize(model, calib.calibrate(model, ids, formats=format), backend)
    assert decibels < sqnr(run(model, ids)[0], saved_run(quantized, backend, ids)[0]) < 50
    quantized.save(path := tmp_path / f"model{SUFFIXES[backend]}")
    if backend == "onnxruntime":
        graph = onnx.load(path).graph
        tables = {x.name for x in graph.initializer if x.dims[:1] == [600]}
        assert {x.op_type for x in graph.node if tables.intersection(x.input)} == {"Gather"}
    else:
        compiled = calib.backends.openvino.import_openvino().Core().compile_model(path, "CPU")
        outputs = [x for node in compiled.get_runtime_model().get_ops() for x in node.outputs()]
        shapes = [x.partial_shape for x in outputs if x.element_type.bitwidth == 32]
        assert all(np.prod(x.to_shape()) < 600 * 40 for x in shapes if x.is_static)
