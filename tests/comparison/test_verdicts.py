"""Sound and ruined models, through a whole comparison with the default gate."""

import numpy as np
import pytest

import calib
from tests.comparison.models import compare
from tests.graphs import normal, parse

LOUD_BIAS = np.float32(1000 * np.eye(64)[0])


def gemm(width, **weights):
    text = f"(float[N, 16] x) => (float[N, {width}] y) {{ y = Gemm(x, w, b) }}"
    return parse(text, **{"w": (16, width), "b": (width,), **weights})


def ruin(model, x):
    return calib.calibrate(model, x, overrides={"x": (-1000, 1000)})


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (gemm(1), (16,)),
        (gemm(64, b=LOUD_BIAS), (16,)),
        (
            parse(
                "(float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) { y = Conv(x, w) }", w=(4, 3, 1, 1)
            ),
            (3, 8, 8),
        ),
    ],
    ids=["one value", "a large bias", "a map"],
)
def test_a_model_whose_output_is_noise_fails(model, shape):
    x = normal(32, *shape)
    report = compare(model, ruin(model, x), x, precisions=["int8"])
    assert (report.rows[0].passed, report.passed, report.exit_status) == (False, False, 1)
    assert "Gate FAILED" in str(report)


def test_labels_counted_from_1_are_refused_and_flips_fail_no_sound_model():
    weights, x = normal(16, 100), normal(250, 16)
    model = gemm(100, w=weights, b=np.zeros(100, np.float32))
    answers = (x @ weights).argmax(axis=1)
    data = calib.as_loader(x[answers < 99], labels=answers[answers < 99] + 1)
    with pytest.raises(calib.DataError, match="probably count from 1"):
        compare(model, ruin(model, x), data, precisions=["int8"])

    coarse = calib.calibrate(model, x, overrides={"x": (-12, 12)})
    report = compare(model, coarse, data, precisions=["int8"], use_labels=False)
    assert report.passed
    assert report.rows[0].agreement < 0.99


@pytest.mark.parametrize(("axis", "batch_size"), [("N", 1), ("?", 4)])
def test_a_state_with_its_batch_on_another_axis(axis, batch_size):
    model = parse(
        f"""(float[N, 8] x, float[2, {axis}, 8] state) => (float[2, N, 8] next) {{
            a = MatMul(x, w)
            next = Add(a, state)
        }}""",
        w=(8, 8),
    )
    data = [{"x": normal(4, 8, seed=n), "state": normal(2, 4, 8, seed=n)} for n in range(3)]
    report = compare(model, calib.calibrate(model, data), data, precisions=["int8"])
    [row] = report.rows
    assert (report.passed, report.setup.samples, row.sqnr_db > 35) == (True, 12, True)
    assert (report.setup.batch_size, row.shapes["state"]) == (batch_size, [2, batch_size, 8])


def test_a_fault_in_preparing_the_model_shows_against_the_user_s_own():
    text = "(float[N, 16] x) => (float[N, 4] y) { a = MatMul(x, w) y = Tanh(a) }"
    model, x = calib.load_model(parse(text, w=normal(16, 4))), normal(16, 16)
    calibration = calib.calibrate(model, x)
    model.onnx.graph[-1].op_type = "Sin"
    assert compare(model, calibration, x, precisions=["int8"]).passed is False
    assert calib.inspect(model, calibration, x).layers[0].output_sqnr_db < 5
