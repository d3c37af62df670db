"""Quantizing a small model for a backend, and holding the result against float."""

import calib
from tests.graphs import parse, run, sqnr


def quantized_run(backend, model, *inputs, calibrator="min-max", scheme=None):
    calibration = calib.calibrate(model, [list(inputs)], calibrator=calibrator, refine="none")
    quantized = calib.quantize(model, calibration, backend=backend, scheme=scheme)
    with quantized.open(threads=2) as runner:
        return quantized, runner(list(inputs))


def assert_close(backend, model, *inputs, decibels=28, **options):
    quantized, outputs = quantized_run(backend, model, *inputs, **options)
    for wanted, got in zip(run(model, *inputs), outputs, strict=True):
        assert got.dtype == wanted.dtype
        assert sqnr(wanted, got) > decibels
    return quantized


def one_layer(op, x, w, attributes=""):
    free = ", ".join("?" * len(x))
    text = f"(float{list(x)} x) => (float[{free}] y) {{ [layer] y = {op}{attributes}(x, w) }}"
    return parse(text, w=w)
