"""Tensors that were zero on all calibration data."""

import numpy as np
import pytest

import calib
from tests.graphs import normal, parse, run, sqnr


@pytest.mark.filterwarnings("error")
def test_queries_that_start_at_zero_by_design_get_no_warning():
    model = parse(
        """(float[N, 8] x) => (float[N, 8] y) {
            shape = Shape(x)
            queries = ConstantOfShape(shape)
            a = MatMul(queries, w)
            y = Add(a, x)
        }""",
        w=(8, 8),
    )
    assert calib.quantize(model, calib.calibrate(model, normal(8, 8))).integer_share == 1


def test_a_state_that_the_data_left_at_zero_gets_no_guessed_scale():
    model = parse(
        """(float[N, 8] x, float[N, 8] state) => (float[N, 8] y) {
            a = MatMul(x, w)
            [recall] b = MatMul(state, w)
            y = Add(a, b)
        }""",
        w=(8, 8),
    )
    x, state = normal(16, 8), normal(16, 8, seed=1, scale=3)
    with pytest.warns(calib.CalibWarning, match="'state' was zero"):
        calibration = calib.calibrate(model, [[x, np.zeros_like(x)]])
    assert "state" in calibration.float_only
    quantized = calib.quantize(model, calibration)
    assert "recall" in quantized.float_ops
    with quantized.open() as runner:
        assert sqnr(run(model, x, state)[0], runner([x, state])[0]) > 35
