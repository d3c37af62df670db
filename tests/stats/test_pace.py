import numpy as np
import pytest

import calib
from calib.data import record
from calib.graph.session import Session
from calib.stats import collect, pace
from tests.graphs import normal, parse, run

DOUBLED = "(float[N, 4] x) => (float[N, 4] y) { y = Add(x, x) }"


@pytest.fixture(autouse=True)
def four_cores_with_tiny_caches(monkeypatch):
    monkeypatch.setattr(pace, "usable_cpus", lambda: 4)
    monkeypatch.setattr(collect, "usable_cpus", lambda: 4)
    monkeypatch.setattr(pace, "_CACHED_BYTES", 1)


def pace_of(text, batches, most_bytes=2**20):
    model = calib.load_model(parse(text))
    with record(batches, model.inputs) as recording, Session(model.onnx, ["y"]) as session:
        lanes = pace.most_lanes(model.inputs, recording)
        return pace.find_pace(
            lambda inputs: {"y": session(inputs)[0]}, model.inputs, recording, most_bytes, lanes
        )


def test_samples_run_alone_in_as_many_lanes_as_fit_in_memory():
    batches = [[normal(8, 4)]]
    assert pace_of(DOUBLED, batches) == (1, 4)
    assert pace_of(DOUBLED, batches, most_bytes=2 * 16) == (1, 2)
    assert pace_of(DOUBLED, batches, most_bytes=1) == (1, 1)


def test_lanes_leave_room_for_the_longest_samples():
    text = "(float[N, T] x) => (float[N, T] y) { y = Add(x, x) }"
    assert pace_of(text, [[normal(8, 4)], [normal(8, 8)]], most_bytes=4 * 16) == (1, 2)


def test_a_fixed_batch_of_one_has_lanes_too():
    assert pace_of(DOUBLED.replace("N", "1"), normal(40, 4)).lanes > 1


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(x) y = MatMul(x, t)",
        "top = ReduceMax<keepdims=1>(x) y = Div(x, top)",
        "mean = ReduceMean<axes=[0]>(x) y = Sub(x, mean)",
    ],
)
@pytest.mark.parametrize("size", [1, 1e-3])
def test_samples_that_affect_each_other_stay_together(body, size):
    model = parse(f"(float[N, 4] x) => (float[?, ?] y) {{ {body} }}")
    data = normal(8, 4) * np.float32(size)
    data[1] *= 3  # The second sample alone gives what it does beside the first.
    got = calib.calibrate(model, [[data]], refine="none").statistics["y"]
    [wanted] = run(model, data)
    assert (got.low, got.high, got.size) == (wanted.min(), wanted.max(), wanted.size)


def test_lanes_change_no_statistic(monkeypatch):
    model = parse(
        "(float[N, 3, 128, 128] x) => (float[N, 3, 128, 128] y) { t = Abs(x) y = Sub(t, x) }"
    )
    batches = [[normal(5, 3, 128, 128, seed=seed)] for seed in range(4)]
    side_by_side = calib.calibrate(model, batches, refine="none").statistics
    monkeypatch.setattr(pace, "usable_cpus", lambda: 1)
    for name, wanted in calib.calibrate(model, batches, refine="none").statistics.items():
        got = side_by_side[name]
        assert (got.batch_lows, got.batch_highs) == (wanted.batch_lows, wanted.batch_highs)
        np.testing.assert_array_equal(got.bins(), wanted.bins())
    assert list(side_by_side["x"].batch_highs) == [x.max() for [x] in batches]
