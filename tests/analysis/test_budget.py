import numpy as np
import pytest

import calib
from tests import loudness
from tests.analysis.models import DATA, chain, clipping


@pytest.mark.slow
def test_the_culprit_stays_float_and_the_file_says_why(tmp_path):
    model, halves = chain(), []

    def metric(outputs, labels):
        halves.append(frozenset(labels.tolist()))
        return 1.0

    data = calib.as_loader(DATA, labels=np.arange(32))
    tuning = calib.tune(model, clipping(model), data, metric=metric, min_sqnr_db=25)

    assert tuning.passed
    assert tuning.before.sqnr_db < 10 < 25 < tuning.held_out.sqnr_db
    assert [layer.name for layer in tuning.layers] == ["second"]
    *searched, reference, verdict = halves
    assert reference == verdict
    assert set(searched) == {frozenset(range(32)) - verdict}
    assert len(verdict) == tuning.held_out_samples == 16

    tuning.calibration.save(tmp_path / "tuned.calib")
    loaded = calib.Calibration.load(tmp_path / "tuned.calib")
    assert loaded.float_only == clipping(model, exclude="second").float_only == ("c", "b")
    quantized = calib.quantize(model, loaded)
    assert "accuracy budget" in quantized.float_ops["second"]
    assert quantized.integer_share == pytest.approx(0.68)


@pytest.mark.slow
def test_a_budget_that_holds_only_on_the_searched_half_is_not_met():
    model, scores = chain(), iter([1.0, 1.0, 1.0, 0.5])
    tuning = calib.tune(model, clipping(model), DATA, metric=lambda *_: next(scores))
    assert (tuning.searched.passed, tuning.passed, tuning.trials) == (True, False, 1)
    assert "NOT MET on the held-out samples: its accuracy drops by 0.5" in str(tuning)


def test_with_no_labels_and_no_limits_each_output_must_keep_15_db():
    tuning = calib.tune(chain(), clipping(chain()), DATA)
    assert tuning.passed
    assert tuning.before.sqnr_db < 15 < tuning.held_out.sqnr_db
    assert [layer.name for layer in tuning.layers] == ["second"]


def test_one_sample_cannot_be_split():
    with pytest.raises(calib.DataError, match="at least two batches"):
        calib.tune(chain(), clipping(chain()), DATA[:1])


def test_excluding_every_layer_is_bad_input_and_not_the_backends_fault():
    with pytest.raises(calib.ModelError, match="nothing to quantize"):
        calib.tune(chain(), clipping(chain(), exclude="MatMul"), DATA)


@pytest.mark.slow
def test_a_layer_goes_no_further_than_the_budget_needs(tmp_path):
    model, data = loudness.MODEL, loudness.batches(64)
    with pytest.warns(calib.CalibWarning, match="were asked for"):
        coarse = calib.calibrate(model, data, formats="w8a8")
    tuning = calib.tune(model, coarse, data, backend="tvm", min_sqnr_db=25)
    assert tuning.passed
    assert [layer.name for layer in tuning.layers] == ["culprit"]
    assert tuning.plan.formats["culprit"] not in ("w8a8", "float")
    tuning.calibration.save(tmp_path / "tuned.calib")
    loaded = calib.Calibration.load(tmp_path / "tuned.calib")
    assert loaded.plan(model, "tvm").formats == tuning.plan.formats
