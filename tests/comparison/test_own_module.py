"""`calib.relax.quantize`, and a changed module as a row of a comparison."""

import gc
from pathlib import Path

import numpy as np
import pytest
from tvm import relax

import calib
from calib.backends.export import export
from tests.graph.relax.modules import call, classifier, module_of, op, outputs_of
from tests.graphs import normal, sqnr

IMAGES = normal(6, 3, 8, 8)
ONCE = {"warmup": 0, "iterations": 1, "repetitions": 1, "threads": 1}


@pytest.fixture(scope="module")
def calibration():
    return calib.calibrate(classifier(), [[IMAGES[:4]]])


def test_a_quantized_module_is_called_as_the_float_one_was():
    nested = classifier(6, "forward", lambda scores, features: (scores, (features,)))

    module, thresholds = calib.relax.quantize(nested, IMAGES, "min-max", refine="none")

    assert [each.name for each in module["forward"].params] == ["image"]
    with pytest.raises(calib.ModelError, match="already quantized"):
        calib.load_model(module)
    assert thresholds["image"] == pytest.approx(np.abs(IMAGES).max(), rel=0.01)
    scores, (features,) = call(calib.relax.build(module), "forward", IMAGES)
    wanted_scores, wanted_features = outputs_of(nested, IMAGES)
    assert min(sqnr(wanted_scores, scores), sqnr(wanted_features, features)) > 30


@pytest.mark.parametrize("stage", ["before", "after"])
def test_both_stages_give_a_tensor_where_the_module_did(calibration, stage):
    module = calib.quantize(classifier(), calibration, "tvm").relax_module(stage)

    assert isinstance(module["main"].ret_ty, relax.TensorType)
    assert "calib.target" in module.attrs


def test_a_changed_module_is_a_row_beside_calibs_own(calibration, tmp_path, monkeypatch):
    monkeypatch.setenv("CALIB_CACHE_DIR", str(tmp_path))
    halved = classifier(pack=lambda scores, features: scores * relax.const(0.5))
    changed = calib.relax.quantize(halved, [[IMAGES[:4]]]).module  # Its batch is fixed at 4.
    backends = ["tvm", calib.relax.row(changed, label="mine")]

    report = calib.compare(
        classifier(), calibration, IMAGES, backends=backends, precisions=["int8"], **ONCE
    )

    ours, theirs = report.rows
    assert (report.setup.batch_size, report.setup.samples) == (4, 6)
    assert (ours.backend, ours.passed, ours.integer_share) == ("tvm", True, 1)
    assert (theirs.backend, theirs.passed, theirs.integer_share) == ("mine", False, None)
    assert theirs.sqnr_db == pytest.approx(20 * np.log10(2), abs=0.3)
    assert theirs.fps > 0
    assert 8 * 27 + 5 * 8 <= theirs.size_bytes < 4 * (8 * 27 + 5 * 8)


def test_a_row_with_symbolic_axes_takes_any_batch_and_leaves_no_file(calibration, tmp_path):
    row = calib.backend(calib.relax.row(classifier(name="forward"), precision="fp32"), label="mine")
    model = calib.load_model(classifier())
    program = export(row, model, calibration, tmp_path, precision="fp32").program

    with row.open(program, 1) as run:
        np.testing.assert_allclose(*run([IMAGES]), *outputs_of(model, IMAGES), atol=1e-5)

    file = Path(row.options["file"])
    del row, run
    gc.collect()
    assert not file.exists()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: classifier(4), {"batch_size": 2}, r"float32\[4, 3, 8, 8\] for the input 'image'"),
        (lambda: classifier(pack=lambda *both: both), {}, "has 2 outputs, and the model 1"),
        (lambda: classifier(pack=lambda _, features: features), {}, "for the output 'scores'"),
        (lambda: module_of(lambda _, a, b: op.add(a, b), a=(1,), b=(1,)), {}, "has 2 inputs"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(calibration, make, options, message):
    with pytest.raises(calib.OptionError, match=message):
        calib.compare(classifier(), calibration, IMAGES, backends=[make()], **options)
