"""The real TensorRT on a real GPU. These skip where either is missing."""

import numpy as np
import pytest

import calib
from calib.backends.tensorrt import TensorRTBackend
from tests.graphs import run, small_resnet, sqnr


def usable(**options):
    backend = TensorRTBackend(**options)
    try:
        backend.require()
    except calib.BackendUnavailableError as error:
        pytest.skip(str(error))
    return backend


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("route", ["explicit", "calibrator", "entropy", "minmax"])
def test_every_route_is_close_to_float(resnet, route, fp16):
    model, x, calibration = resnet
    backend = usable(route=route, data=x if route in ("entropy", "minmax") else None, fp16=fp16)
    with calib.quantize(model, calibration, backend).open() as runner:
        outputs = [runner([batch])[0] for batch in (x[:4], x[4:8], x[8:])]
    assert sqnr(run(small_resnet(), x)[0], np.concatenate(outputs)) > 20


@pytest.mark.parametrize("format", ["fp8", "w4"])
def test_narrow_types_are_close_to_float(resnet, format):
    model, x, calibration = resnet
    backend = usable(route="explicit")
    plan = calibration.plan(model, backend).with_formats({"*": "float", "head": format})
    with calib.quantize(model, calibration, backend, plan=plan).open() as runner:
        assert sqnr(run(small_resnet(), x[:4])[0], runner([x[:4]])[0]) > 15


@pytest.mark.parametrize("transfers", [False, True])
def test_compare_measures_every_precision(resnet, transfers):
    model, x, calibration = resnet
    report = calib.compare(model, calibration, x, backends=[usable(transfers=transfers)])
    rows = {row.precision: row for row in report.rows if row.backend == "tensorrt"}
    assert set(rows) == {"fp32", "fp16", "int8"}
    for row in rows.values():
        assert row.status == "measured"
        assert row.fps > 0
        assert row.sqnr_db > 20
