import numpy as np
import pytest

from calib.errors import DataError
from tests.comparison.test_gate import judged, noisy
from tests.graphs import normal

PRICES = 300 + 50 * normal(200, 1)
LABELS = PRICES[:, 0] + 10 * normal(200, seed=3)


def regressed(got, labels=None, wanted=PRICES, **options):
    return judged({"y": wanted}, {"y": got}, labels, **{"task": "regression", **options})


def rms(values):
    return np.sqrt(np.nanmean(np.square(values, dtype=float)))


@pytest.mark.parametrize("labels", [None, LABELS, PRICES], ids=["none", "noisy", "perfect"])
def test_a_sound_model_passes_and_a_ruined_one_fails(labels):
    assert regressed(noisy(PRICES, 30), labels).passed
    assert regressed(noisy(PRICES, 0), labels).passed is False
    assert regressed(0 * PRICES + 300, labels).passed is False


@pytest.mark.parametrize("samples", [1, 3])
def test_few_samples_do_not_excuse_a_ruined_model(samples):
    wanted = PRICES[:samples]
    assert regressed(wanted / 2, wanted=wanted).passed is False
    assert regressed(wanted / 2, LABELS[:samples], wanted).passed is False


def test_the_figures_are_rms_errors_and_missing_labels_are_left_out():
    got, labels = noisy(PRICES, 15), np.where(LABELS > 350, np.nan, LABELS)
    row = regressed(got, labels)
    error, float_error = rms(got[:, 0] - labels), rms(PRICES[:, 0] - labels)
    relative = rms(got - PRICES) / rms(PRICES)
    assert row.metrics == pytest.approx({"rms_error": error, "relative_rms_error": relative})
    assert row.drop == pytest.approx((error - float_error) / np.nanstd(labels), rel=1e-5)
    assert 0 < row.drop_interval[0] < row.drop < row.drop_interval[1]


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], LABELS.round().astype(int)])
def test_labels_that_are_amounts_make_the_task_evident(labels):
    assert "rms_error" in regressed(PRICES, labels, task=None).metrics


def test_labels_go_with_the_output_that_fits_them():
    outputs = {"confidence": normal(200, 1, seed=8), "price": PRICES}
    assert judged(outputs, outputs, LABELS).accuracy == pytest.approx(rms(PRICES[:, 0] - LABELS))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS / 1000, "unit and scale"),
        (LABELS[::-1], "pairing"),
        (normal(200, 3), r"'y' float32 \[50, 1\], and the labels are float32 \[50, 3\]"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, message):
    with pytest.raises(DataError, match=message):
        regressed(PRICES, labels)
