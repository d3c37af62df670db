import json

import numpy as np
import pytest

import calib
from tests.comparison.models import compare
from tests.graphs import normal, parse, run, sqnr

X, W = normal(16, 8, 32), normal(32, 16, scale=0.2)
UNEVEN = np.float32([300] + [1] * 31)


def dense(weights, then="Identity(a)"):
    return parse(
        f"(float[N, 8, 32] x) => (float[N, 8, 16] y) {{ [fc] a = MatMul(x, w) [then] y = {then} }}",
        w=weights,
    )


def with_a_large_token():
    x = X.copy()
    x[:, 0] *= 300
    return dense(W, "Tanh(a)"), x


def with_a_log():
    quiet = np.abs(X) * np.geomspace(1e-3, 1, 8, dtype=np.float32)[:, None]
    return dense(np.abs(W), "Log(a)"), quiet


# The model and its data, the options that leave the trouble in, words for it, and its remedy.
CASES = {
    "channels": ((dense(W / UNEVEN[:, None] ** 0.5), X * UNEVEN), {}, "unequal size", '"w8"'),
    "tokens": (with_a_large_token(), {}, "outlier tokens", '"w8a8-dynamic"'),
    "weights": ((dense(W * UNEVEN[:, None]), X * (UNEVEN == 1)), {}, "weights", '"float"'),
    "magnified": (with_a_log(), {}, "the Log 'then' downstream", '"w8a8-dynamic"'),
    "range": ((dense(W), X), {"overrides": {"x": (-90, 90)}}, "far wider", '"min-max"'),
    "clipping": ((dense(W), X), {"overrides": {"x": (-1, 1)}}, "clipped", '"min-max"'),
}


def calibrated(cause, **changes):
    (model, data), options, *_ = CASES[cause]
    return calib.calibrate(
        model, data, **{"refine": "none", "calibrator": "min-max", **options, **changes}
    )


@pytest.mark.parametrize("cause", CASES)
def test_the_cause_is_named_and_its_remedy_works_as_typed(cause):
    (model, data), _, words, choice = CASES[cause]
    found = calib.inspect(model, calibrated(cause), data)
    [layer] = found.layers
    assert (layer.cause, layer.format) == (cause, "w8a8")
    assert words in layer.explanation
    assert choice in layer.remedy
    assert f"fc: {layer.explanation}" in str(found)
    assert f"remedy: {layer.remedy}" in str(found)

    option, value = layer.remedy.split("=", 1)
    mended = calibrated(cause, **{option: json.loads(value)})
    if cause == "weights":  # The only layer, in float.
        assert mended.plan(model, "onnxruntime").formats == {"fc": "float"}
        return
    with calib.quantize(model, mended).open() as runner:
        measured = sqnr(run(model, data)[0], runner([data])[0])
    trial = {'"w8"': "float_input", '"min-max"': "unclipped"}.get(choice, "by_token")
    assert measured == pytest.approx(layer.trials_sqnr_db[trial], abs=1)
    assert measured > layer.output_sqnr_db + 6


def test_a_convolution_is_diagnosed_by_its_channels():
    model = parse(
        "(float[N, 32, 8] x) => (float[N, 16, 8] y) { y = Conv<group = 16>(x, w) }",
        w=normal(16, 2, 1) / np.float32([300] + [1] * 15)[:, None, None],
    )
    data = normal(16, 32, 8) * np.float32([300] * 2 + [1] * 30)[:, None]
    [layer] = calib.inspect(model, calib.calibrate(model, data, refine="none"), data).layers
    assert (layer.cause, len(layer.profile)) == ("channels", 32)
    assert layer.trials_sqnr_db["by_channel"] > 35 > 10 > layer.trials_sqnr_db["by_token"]


def test_a_sound_layer_has_no_cause():
    [layer] = calib.inspect(dense(W), calib.calibrate(dense(W), X, refine="none"), X).layers
    assert (layer.cause, layer.remedy, layer.trials_sqnr_db) == (None, None, {})


def test_a_remedy_is_one_that_the_backend_has():
    model, data = CASES["tokens"][0]
    [layer] = calib.inspect(model, calibrated("tokens"), data, backend="tensorrt").layers
    assert layer.remedy == 'formats={"fc": "float"}'


def test_a_report_shows_the_formats_and_what_a_finer_one_spared(tmp_path):
    model, data = CASES["tokens"][0]
    calibration = calibrated("tokens", formats="w8a8-dynamic")
    compare(model, calibration, data, layer_samples=8, precisions=["int8"]).save(
        tmp_path / "r.json"
    )
    report = calib.Report.load(tmp_path / "r.json")
    [row], [layer] = report.rows, report.evidence.layers
    assert (row.formats, row.shares) == ({"fc": "w8a8-dynamic"}, {"w8a8-dynamic": 1})
    assert (layer.format, layer.cause) == ("w8a8-dynamic", "tokens")
    assert layer.output_sqnr_db < row.sqnr_db - 10
    assert layer.profile[0] > 100 * layer.profile[-1]
    assert "100.0% w8a8-dynamic" in str(report)
    assert "| fc | w8a8-dynamic |" in report.to_markdown()
    assert "the plan already has it in w8a8-dynamic" in report.to_markdown()
    assert f'aria-label="#1: {layer.explanation}"' in report.to_html()
