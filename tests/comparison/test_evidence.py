import socket

import numpy as np
import pytest

import calib
from calib.comparison.layers import evidence
from calib.graph.session import Session
from tests.analysis.models import DATA, chain, clipping
from tests.comparison.models import compare
from tests.graphs import normal, parse


def test_one_draw_of_the_data_serves_the_rows_and_the_layers():
    model = chain()
    batches = ([DATA[start : start + 8]] for start in range(0, 32, 8))
    report = compare(model, clipping(model), batches, layer_samples=4, batch_size=16, repetitions=2)
    assert (report.setup.samples, report.evidence.samples) == (32, 4)
    assert report.setup.host == socket.gethostname()
    worst = report.evidence.tensors[0]
    assert (worst.tensor, worst.layer) == ("b", "second")
    assert worst.limits == pytest.approx([-0.2, 0.2], abs=0.002)
    assert sum(worst.counts) == pytest.approx(4 * 32, abs=0.5)
    fp32, int8 = report.rows
    assert int8.fps_interval[0] <= int8.fps <= int8.fps_interval[1]
    assert fp32.drop_interval is None
    assert int8.drop_interval[0] <= int8.drop <= int8.drop_interval[1]


def test_histograms_are_of_the_rescaled_model_that_the_grids_are_for():
    uneven = np.geomspace(0.01, 30, 16, dtype=np.float32)
    model = parse(
        """(float[N, 16] x) => (float[N, 4] y) {
            [first] a = MatMul(x, w1)
            b = Relu(a)
            [second] y = MatMul(b, w2)
        }""",
        w1=normal(16, 16) * uneven,
        w2=normal(16, 4) / uneven[:, None],
    )
    calibration = calib.calibrate(model, DATA, calibrator="min-max")
    report = compare(model, calibration, DATA, layer_samples=32, precisions=["int8"])
    [values] = [each for each in report.evidence.tensors if each.tensor == "b"]
    with Session(calibration.adjusted(model).onnx, ["b"]) as run:
        [rescaled] = run([DATA])
    assert np.quantile(rescaled, 0.75) > 2 * calibration.statistics["b"].quantile(0.75)
    assert values.span[1] == pytest.approx(rescaled.max(), rel=0.01)
    wanted, _ = np.histogram(rescaled, len(values.counts), values.span)
    assert np.cumsum(values.counts) == pytest.approx(np.cumsum(wanted), abs=3)


def test_a_failure_to_measure_the_layers_costs_only_their_section(monkeypatch):
    def measure(*arguments):
        raise MemoryError

    monkeypatch.setattr(evidence, "measure", measure)
    model = chain()
    with pytest.warns(calib.CalibWarning, match="layers could not be measured"):
        report = compare(model, clipping(model), DATA, layer_samples=4, precisions=["int8"])
    assert report.rows[0].ran
    assert "Not measured: MemoryError" in report.to_markdown()
