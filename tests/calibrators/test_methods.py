import numpy as np
import pytest
from scipy import stats

import calib
from calib.calibrators import as_calibrator
from tests.graphs import normal, parse

MODEL = parse("(float[N, K] x) => (float[N, K] y) { y = Neg(x) }")
BATCHES = [np.float32([[-1, 2], [0, 4]]), np.float32([[-3, 1], [0, 2]]), np.float32([[-8, 9]])]


class Unbatched(calib.DataLoader):
    def __iter__(self):
        return ([batch] for batch in BATCHES)


class Batched(Unbatched, calib.BatchedDataLoader):
    batch_size = 2


def range_of(data, calibrator):
    return calib.calibrate(MODEL, data, calibrator=calibrator, refine="none").ranges["x"]


def as_rows(values):
    return values.astype(np.float32).reshape(20, -1)


@pytest.mark.parametrize(
    ("calibrator", "loader", "wanted"),
    [
        (calib.MinMax(), Batched(), (-8, 9)),
        (calib.AverageMax(), Unbatched(), (-12 / 3, 15 / 3)),
        (calib.AverageMax(), Batched(), (-(2 + 6 + 8) / 5, (8 + 4 + 9) / 5)),
        (calib.MovingAverage(0.5), Batched(), (-5, 6)),
        (calib.MovingAverage(1), Batched(), (-8, 9)),
        (calib.Percentile(100), Batched(), (-8, 9)),
        (calib.Global(3), Batched(), (-3, 3)),
        (calib.Global(0, 6), Batched(), (0, 6)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_worked_out_by_hand(calibrator, loader, wanted):
    assert range_of(loader, calibrator) == pytest.approx(wanted)


def test_percentile_clips_each_tail_on_its_own():
    values = as_rows(np.random.default_rng(0).uniform(-5, 1, 100_000))
    wanted = np.percentile(values, [1, 99])
    assert range_of(values, calib.Percentile(99)) == pytest.approx(wanted, rel=2e-3)


def textbook_divergences(values):
    counts, edges = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))
    divergences = {}
    for kept in range(128, 2049, 4):
        p = counts[:kept].astype(float)
        p[-1] += counts[kept:].sum()
        level = np.arange(kept) * 128 // kept
        shares = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, p > 0), 1)
        divergences[edges[kept]] = stats.entropy(p, shares[level] * (p > 0))
    return divergences


def test_entropy_finds_the_textbook_threshold():
    values = np.random.default_rng(0).laplace(size=2_000_000)
    values[:2] = 40, -40
    divergences = textbook_divergences(values)
    wanted = min(divergences, key=divergences.get)
    assert wanted < 20
    assert range_of(as_rows(values), calib.Entropy()) == pytest.approx((-wanted, wanted), rel=0.05)


def test_entropy_ignores_the_zeros_of_a_relu():
    values = np.abs(normal(200_000))
    with_zeros = np.concatenate([values, np.zeros(800_000)])
    assert range_of(as_rows(with_zeros), "entropy")[1] == range_of(as_rows(values), "entropy")[1]


@pytest.mark.parametrize("floor", [-np.inf, -1, 0])
def test_mse_is_as_good_as_a_search_on_the_values_themselves(floor):
    values = np.random.default_rng(0).laplace(size=400_000).clip(floor)

    def error(low, high):
        scale = (high - low) / 255
        zero = round(-low / scale)
        return np.mean(((np.rint(values / scale).clip(-zero, 255 - zero)) * scale - values) ** 2)

    shares = np.linspace(0.6, 1, 7)
    best = min(error(values.min() * a, values.max() * b) for a in shares for b in shares)
    assert best < error(values.min(), values.max())
    assert error(*range_of(as_rows(values), calib.MSE())) < 1.01 * best


@pytest.mark.parametrize("name", ["min-max", "average-max", "percentile", "entropy", "mse"])
@pytest.mark.parametrize("value", [0, 2.5, -2.5])
def test_a_constant_tensor_keeps_its_value(name, value):
    assert range_of(np.full((4, 4), value, np.float32), name) == (value, value)


def test_names_take_arguments():
    assert repr(as_calibrator("Percentile:99.9")) == "Percentile(percentile=99.9)"
    assert repr(as_calibrator("global:-1,2")) == "Global(low=-1.0, high=2.0)"
    assert repr(as_calibrator("minmax")) == "MinMax()"


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("kl", "choose from average-max"),
        ("percentile:0.999", "above 50"),
        ("moving-average:2", "at most 1"),
        ("global:0", "rising"),
        ("mse:3", "cannot take"),
        ("percentile:x", "cannot take"),
        (calib.MinMax, "instance"),
    ],
)
def test_bad_choices_are_explained(choice, message):
    with pytest.raises(calib.OptionError, match=message):
        as_calibrator(choice)


def test_a_users_calibrator_is_used_and_checked():
    class Scaled(calib.Calibrator):
        def __init__(self, factor):
            self.factor = factor

        def range(self, statistics):
            return statistics.low * self.factor, statistics.high * self.factor

    assert range_of(Batched(), Scaled(0.5)) == (-4, 4.5)
    with pytest.raises(calib.OptionError, match=r"Scaled\(factor=-1\) gave tensor 'x'"):
        range_of(Batched(), Scaled(-1))
