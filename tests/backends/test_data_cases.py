"""Awkward data, from calibration to a quantized model's outputs on each backend."""

import itertools

import numpy as np
import pytest

import calib
from tests.graphs import normal, parse, run, sqnr


def outputs_of(backend, model, calibration, batches):
    with calib.quantize(model, calibration, backend).open(threads=1) as runner:
        return [runner(batch)[0] for batch in batches]


def dense(shape="N, 8", output="N, 4"):
    return parse(f"(float[{shape}] x) => (float[{output}] y) {{ y = MatMul(x, w) }}", w=(8, 4))


@pytest.mark.parametrize("samples", [3, 10])
def test_a_batch_size_baked_into_a_reshape(backend, samples):
    model = parse(
        "(float[4, 2, 4] x) => (float[4, 4] y) { flat = Reshape(x, shape) y = MatMul(flat, w) }",
        shape=np.int64([4, 8]),
        w=(8, 4),
    )
    x = normal(samples, 2, 4)
    x[-1] *= 4
    calibration = calib.calibrate(model, x, calibrator="min-max", refine="none")
    assert (calibration.samples, calibration.ranges["x"]) == (samples, (x.min(), x.max()))
    last = x[np.arange(-4, 0) % samples]
    [got] = outputs_of(backend, model, calibration, [[last]])
    assert sqnr(run(model, last)[0], got) > 28


def test_the_largest_value_in_the_last_row_of_a_split_batch_is_not_clipped(backend):
    model, x = dense("1, 8", "1, 4"), normal(8, 8)
    x[-1] *= 20
    calibration = calib.calibrate(model, [x], calibrator="min-max", refine="none")
    [got] = outputs_of(backend, model, calibration, [[x[-1:]]])
    assert sqnr(run(model, x[-1:])[0], got) > 28


def test_sequences_of_three_lengths(backend):
    model = dense("N, T, 8", "N, T, 4")
    batches = [[normal(2, length, 8)] for length in (3, 7, 5)]
    calibration = calib.calibrate(model, iter(batches), calibrator="min-max")
    for [x], got in zip(batches, outputs_of(backend, model, calibration, batches), strict=True):
        assert sqnr(run(model, x)[0], got) > 28


def test_a_dict_of_other_order_and_types(backend):
    model = parse(
        """(int64[N, 5] ids, int64[N, 5] mask, float[N, 5, 8] bias) => (float[N, 5, 4] y) {
            words = Gather(table, ids)
            flags = Gather(flag_table, mask)
            both = Add(words, flags)
            sum = Add(both, bias)
            y = MatMul(sum, w)
        }""",
        table=normal(10, 8),
        flag_table=normal(2, 8),
        w=(8, 4),
    )
    ids, bias = np.arange(10).reshape(2, 5), normal(2, 5, 8)
    batch = {"bias": bias.astype("f8"), "mask": np.int32(ids % 2), "ids": np.int32(ids)}
    with pytest.warns(calib.CalibWarning, match="token_type_ids"):
        calibration = calib.calibrate(
            model, [{"token_type_ids": 0 * ids, **batch}], calibrator="min-max", refine="none"
        )
    [got] = outputs_of(backend, model, calibration, [batch])
    assert sqnr(run(model, ids, ids % 2, bias)[0], got) > 28


@pytest.mark.slow
def test_every_row_sees_the_same_draw_of_an_endless_loader():
    model = dense("4, 8", "4, 4")
    seeds = itertools.count()

    class Endless(calib.DataLoader):
        def __iter__(self):
            return (inputs for inputs, _ in self.labelled())

        def labelled(self):
            for seed in seeds:
                x = normal(4, 8, seed=seed)
                yield [x], run(model, x)[0].argmax(axis=1)

    calibration = calib.calibrate(model, Endless(), limit=64)
    options = {"iterations": 1, "repetitions": 1, "warmup": 0}
    report = calib.compare(
        model, calibration, Endless(), backends=["onnxruntime"], limit=50, **options
    )
    fp32, int8 = report.rows
    assert (report.setup.samples, next(seeds)) == (50, 16 + 13)
    assert fp32.accuracy == 1
    assert int8.accuracy == int8.agreement > 0.9
