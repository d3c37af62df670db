import tracemalloc

import numpy as np
import pytest

import calib
from calib.data import record
from calib.stats import Histogram, collect
from calib.stats.batches import measure_batches
from calib.stats.pace import find_pace
from tests.graphs import normal, parse, run, small_resnet, sqnr

ORDER_FREE = ["min-max", "percentile:99.9", "entropy", "mse"]


def doubling(shape):
    return parse(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Add(x, x) }}")


def test_histograms_merge_exactly_in_any_order():
    values = normal(3, 5000)
    first, second, third = (
        Histogram.of(row[:size]) for row, size in zip(values, (5000, 9, 5000), strict=True)
    )
    whole = Histogram.of(np.concatenate([values[0], values[1, :9], values[2]]))
    for merged in (first + second + third, third + (second + first)):
        np.testing.assert_array_equal(merged.keys, whole.keys)
        np.testing.assert_array_equal(merged.counts, whole.counts)


def test_every_value_lies_in_a_narrow_bin():
    values = np.float32([-3.4e38, -7, -1e-30, 0, 1e-6, 1, 55000, 3.4e38])
    lower, upper, counts = Histogram.of(values).bins()
    assert counts.tolist() == [1] * 8
    assert ((lower <= values) & (values <= upper)).all()
    assert (upper - lower <= np.abs(values) / 256).all()


@pytest.mark.parametrize("shape", [(50,), (3, 128, 128)], ids=["counted", "subsampled"])
def test_batch_size_and_order_do_not_matter(shape):
    model, data = doubling(", ".join(map(str, ("N", *shape)))), normal(64, *shape)
    data[0] *= 100
    wanted = calib.calibrate(model, data)
    assert wanted.statistics["x"].high == data.max()
    for size, samples in [(1, data), (8, data[::-1]), (64, data)]:
        got = calib.calibrate(model, calib.as_loader(samples, batch_size=size))
        for method in ORDER_FREE:
            assert got.with_calibrator(method).ranges == wanted.with_calibrator(method).ranges


def test_subsampling_keeps_the_distribution_of_unequal_channels():
    data = normal(8, 6, 128, 128) * np.float32([1, 1, 1, 1, 1, 9])[:, None, None]
    statistics = calib.calibrate(doubling("N, 6, 128, 128"), data).statistics["x"]
    assert statistics.histogram.counts.sum() == pytest.approx(data.size, rel=1e-3)
    assert statistics.quantile(0.99) == pytest.approx(np.quantile(data, 0.99), rel=0.03)


@pytest.mark.parametrize("samples", [10, 3])
def test_padding_for_a_fixed_batch_is_not_counted(samples):
    model = parse(
        "(float[4, 6] x) => (float[3, 8] y) { t = Transpose(x) y = Reshape(t, shape) }",
        shape=np.int64([3, 8]),
    )
    data = normal(samples, 6)
    statistics = calib.calibrate(model, data).statistics["y"]
    np.testing.assert_allclose(statistics.histogram.bins(), Histogram.of(data).bins())
    assert statistics.size == data.size


def test_a_split_batch_is_still_one_batch():
    data = np.zeros((8, 2), np.float32)
    data[-1] = -3, 5
    calibration = calib.calibrate(doubling("1, 2"), [[data]], calibrator="average-max")
    assert calibration.ranges["y"] == (-6, 10)


def test_a_batch_too_large_for_memory_is_run_in_pieces():
    model, data = calib.load_model(doubling("N, 4")), normal(7, 4)
    sizes = []

    def run(inputs):
        sizes.append(len(inputs[0]))
        return {"x": inputs[0]}

    with record(data, model.inputs) as recording:
        pace = find_pace(run, model.inputs, recording, most_bytes=3 * 16)
        parts = measure_batches(run, model.inputs, recording, pace=pace)
        statistics = collect.merged(parts)["x"]
    assert max(sizes) == 3
    assert (list(statistics.batch_highs), statistics.size) == ([data.max()], 28)


@pytest.mark.parametrize("along_time", ["CumSum(x, zero)", "ReduceSum(x, zero)"])
def test_a_first_axis_that_is_time_is_never_split(along_time):
    zero = np.int64(0 if "Cum" in along_time else [0])
    model = parse(f"(float[T, 2] x) => (float[?, 2] y) {{ y = {along_time} }}", zero=zero)
    loaded = calib.load_model(model)
    with record([[np.ones((6, 2), np.float32)]], loaded.inputs) as recording:
        assert collect.collect(loaded, recording, most_bytes=1)["y"].high == 6


def test_sequence_lengths_may_vary():
    batches = [[normal(2, length, 4)] for length in (3, 7, 5)]
    calibration = calib.calibrate(doubling("N, T, 4"), batches)
    assert calibration.statistics["y"].size == 120
    assert calibration.shapes["x"].min == (2, 3, 4)
    assert calibration.shapes["x"].max == (2, 7, 4)


def test_nan_in_an_activation_names_the_tensor_and_the_batch():
    model = parse("(float[N, 1] x) => (float[N, 1] y) { root = Sqrt(x) y = Relu(root) }")
    with pytest.raises(calib.DataError, match="'root' holds NaN in batch 2, from Sqrt"):
        calib.calibrate(model, [[np.float32([[1]])], [np.float32([[-1]])]])


def test_nan_behind_an_integer_output_is_refused_too():
    model = parse("(float[N, 2] x) => (int64[N, 1] y) { root = Sqrt(x) y = ArgMax<axis=1>(root) }")
    with pytest.raises(calib.DataError, match="'root' holds NaN"):
        calib.calibrate(model, np.float32([[1, -1]]))


def test_nan_that_the_model_replaces_is_no_fault():
    model = parse(
        """(float[N, 4, 8] x, bool[N, 4, 1] seen) => (float[N, 4, 8] y) {
            scores = MatMul(x, w)
            masked = Where(seen, scores, never)
            p = Softmax(masked)
            lost = IsNaN(p)
            safe = Where(lost, zero, p)
            y = MatMul(safe, w)
        }""",
        w=(8, 8),
        never=np.float32(-np.inf),
        zero=np.float32(0),
    )
    inputs = [normal(8, 4, 8), normal(8, 4, 1) > 0]
    calibration = calib.calibrate(model, [inputs])
    assert 0 < calibration.ranges["p"][1] <= 1
    assert "p" not in calibration.scales(model)["activations"]
    quantized = calib.quantize(model, calibration)
    assert quantized.float_ops.keys().isdisjoint(calibration.scales(model)["weights"])
    with quantized.open() as runner:
        assert sqnr(run(model, *inputs)[0], runner(inputs)[0]) > 30


def test_infinity_is_noted_and_left_out_of_the_range():
    model = parse("(float[N, 3] x) => (float[N, 3] y) { y = Log(x) }")
    calibration = calib.calibrate(model, np.float32([[0, 1, np.e]]), calibrator="min-max")
    assert calibration.ranges["y"] == pytest.approx((0, 1))
    assert calibration.statistics["y"].has_infinity


def test_memory_does_not_grow_with_the_data():
    def peak(samples):
        tracemalloc.start()
        calib.calibrate(doubling("N, 65536"), ([normal(1, 65536, seed=i)] for i in range(samples)))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(128)[0] < peak(8)[0] + 8 * 2**20  # Keeping the data would take 32 MiB more.


def test_a_relu_gets_the_statistics_that_measuring_would_give():
    model = parse(
        "(float[N, 9] x) => (float[N, 9] y, float[N, 9] z) { y = Relu(x) z = Max(x, zero) }",
        zero=np.float32(0),
    )
    derived, measured = map(calib.calibrate(model, normal(20, 9)).statistics.get, "yz")
    np.testing.assert_array_equal(derived.bins(), measured.bins())
    assert derived.batch_lows == measured.batch_lows
    assert derived.batch_highs == measured.batch_highs


@pytest.mark.parametrize("bound", [6, 0.7])
def test_a_clip_gets_the_statistics_that_measuring_would_give(bound):
    model = parse(
        """(float[N, 2, 9, 9] x) => (float[N, 3, 9, 9] y, float[N, 3, 9, 9] z) {
            c = Conv(x, w) y = Clip(c, zero, top) t = Abs(y) z = Max(t, y)
        }""",
        w=(3, 2, 1, 1),
        zero=np.float32(0),
        top=np.float32(bound),
    )
    statistics = calib.calibrate(model, 20 * normal(20, 2, 9, 9), refine="none").statistics
    derived, measured = statistics["y"], statistics["z"]
    np.testing.assert_array_equal(derived.bins(), measured.bins())
    assert derived.batch_highs == measured.batch_highs
    assert derived.high == np.float32(bound)


def test_every_float_tensor_gets_a_range():
    ranges = calib.calibrate(small_resnet(), normal(2, 3, 12, 12)).ranges
    assert set(ranges) == {*"xabcdefghijy"}
