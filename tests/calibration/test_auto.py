"""`formats="auto"`: small models with one known weakness each, judged on fresh data."""

import warnings

import numpy as np
import onnx
import pytest

import calib
from calib.interface.lookup import BACKEND_NAMES
from tests.graphs import normal, parse, run, sqnr
from tests.loudness import MODEL, PROTO, batches, samples

FRESH = samples(256, seed=99)
[WANTED] = run(PROTO, *FRESH)
CALIBRATION = calib.calibrate(MODEL, batches())


def fresh_sqnr(calibration, backend="onnxruntime", **options):
    with calib.quantize(MODEL, calibration, backend, **options).open() as runner:
        return sqnr(WANTED, runner(FRESH)[0])


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_only_the_culprit_moves_and_every_default_plan_is_verified(backend):
    plan = CALIBRATION.plan(MODEL, backend)
    assert [name for name, format in plan.formats.items() if format != "w8a8"] == ["culprit"]
    assert plan.sqnr_db >= 18
    assert "for an SQNR of 18 dB: alone in w8a8" in plan.layers["culprit"].reason
    assert "unverified" not in str(plan)


def test_the_figure_is_what_fresh_data_shows():
    assert fresh_sqnr(CALIBRATION) == pytest.approx(CALIBRATION.sqnr_db, abs=2)
    assert f"SQNR {CALIBRATION.sqnr_db:.1f} dB; work: " in str(CALIBRATION)


def test_another_scheme_is_planned_from_the_noise_and_says_that_it_is_unverified():
    plan = CALIBRATION.plan(MODEL, scheme="symmetric")
    assert plan.sqnr_db is None
    assert "unverified" in str(plan)
    assert fresh_sqnr(CALIBRATION, plan=plan) > 18
    assert CALIBRATION.plan(MODEL).with_formats({"stem": "float"}).sqnr_db is None


def test_the_file_keeps_every_plan(tmp_path):
    CALIBRATION.save(tmp_path / "model.calib")
    loaded = calib.Calibration.load(tmp_path / "model.calib")
    assert str(loaded) == str(CALIBRATION)
    for options in ({"backend": "tvm"}, {"scheme": "symmetric"}):
        assert loaded.plan(MODEL, **options) == CALIBRATION.plan(MODEL, **options)


def test_a_sound_model_is_only_checked_and_its_ranges_use_every_sample():
    data = batches(spread=0.1)
    data[2][0][0, 0] = 5.5  # In a batch that is set aside.
    sound = calib.calibrate(MODEL, data, calibrator="min-max", refine="bias-correction")
    assert (set(sound.plan(MODEL).formats.values()), sound.findings.noise) == ({"w8a8"}, {})
    assert sound.ranges["x"][1] == 5.5
    assert "optimistic" not in str(sound)


def test_the_samples_set_aside_do_not_shape_what_they_judge():
    seen = []

    class Watch(calib.refine.Refinement):
        def refine(self, workspace):
            seen.append(sum(len(each["x"]) for each in workspace.run(["x"], "Watching")))

    for data in (batches(64, spread=0), [samples(64, 0, spread=0)]):
        assert calib.calibrate(MODEL, data, refine=Watch()).findings.samples == 16
    assert seen == [48, 48]


def test_too_few_samples_give_a_figure_that_is_called_optimistic():
    few = calib.calibrate(MODEL, [samples(4, 0, spread=0)])
    assert "optimistic" in str(few)
    assert "optimistic" in str(few.plan(MODEL))


def test_no_refinement_is_the_textbook_method_unless_a_goal_is_given():
    textbook = calib.calibrate(MODEL, batches(), refine="none")
    assert (set(textbook.plan(MODEL).formats.values()), textbook.sqnr_db) == ({"w8a8"}, None)
    assert fresh_sqnr(textbook) < 10
    assert fresh_sqnr(calib.calibrate(MODEL, batches(), refine="none", min_sqnr_db=25)) > 24


def test_a_floor_that_only_float_reaches_is_the_plan_and_is_said():
    with pytest.warns(calib.CalibWarning, match="only float layers reach it"):
        strict = calib.calibrate(MODEL, batches(32), min_sqnr_db=90)
    with pytest.warns(calib.CalibWarning, match="every layer of .* stays float"):
        assert fresh_sqnr(strict) > 90


def test_named_formats_are_obeyed_even_below_the_floor():
    with pytest.warns(calib.CalibWarning, match="were asked for leave"):
        named = calib.calibrate(MODEL, batches(32), formats={"culprit": "w8a8"})
    assert set(named.plan(MODEL).formats.values()) == {"w8a8"}
    mixed = calib.calibrate(MODEL, batches(32), formats={"*": "w8", "c*": "auto"}, exclude="head")
    formats = mixed.plan(MODEL, "tvm").formats
    assert (formats["stem"], formats["head"]) == ("w8", "float")
    assert formats["culprit"] != "w8a8"


def test_a_format_that_a_backend_lacks_is_refused_there():
    wide = calib.calibrate(MODEL, batches(32), formats="w8a16")
    assert wide.sqnr_db == wide.plan(MODEL, "tvm").sqnr_db > 30
    with pytest.raises(calib.OptionError, match="tensorrt has no format 'w8a16'; choose from w8a8"):
        calib.quantize(MODEL, wide, "tensorrt")
    with pytest.raises(calib.OptionError, match="'w8a16' was asked for"):
        wide.scales(MODEL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formats": "int8"}, "choose from auto, w8a8, w8a8-dynamic, w8a16, w8, float"),
        ({"formats": {"hed*": "w8"}}, "matches no layer; the nearest names are 'head'"),
        ({"formats": ["w8"]}, "a name or a dict"),
        ({"min_sqnr_db": float("nan")}, "finite number"),
    ],
)
def test_bad_options_list_the_choices(options, message):
    with pytest.raises(calib.OptionError, match=message):
        calib.calibrate(MODEL, batches(8), **options)


def test_caches_and_scales_leave_the_culprit_in_float(tmp_path):
    assert CALIBRATION.scales(MODEL)["excluded"] == ["culprit"]
    calib.tensorrt.write_model(MODEL, CALIBRATION, tmp_path / "model.onnx")
    options = {"model": tmp_path / "model.onnx", "version": "10.3.0"}
    calib.tensorrt.write_cache(CALIBRATION, tmp_path / "model.cache", **options)
    scaled = {line.split(":")[0] for line in (tmp_path / "model.cache").read_text().splitlines()}
    graph = calib.load_model(tmp_path / "model.onnx").onnx.graph
    inputs = {node.name: node.inputs[0].name for node in graph}
    assert [inputs[name] in scaled for name in ("stem", "culprit", "head")] == [True, False, True]


def test_scales_leave_out_a_layer_that_was_named_float():
    named = calib.calibrate(MODEL, batches(32, spread=0), formats={"head": "float"})
    assert named.scales(MODEL)["excluded"] == ["head"]
    assert "e" in named.float_only


def calibrated(outputs, nodes, **weights):
    text = f"(float[N, 32] x) => ({outputs}) {{ [layer] scores = Gemm(x, w, b)  {nodes} }}"
    model = parse(text, **{"w": (32, 24), "b": (24,), **weights})
    with warnings.catch_warnings():
        warnings.simplefilter("error", calib.CalibWarning)
        calibration = calib.calibrate(model, normal(128, 32))
    return calibration.sqnr_db, calibration.plan(model).formats["layer"]


@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        ("int64[N, 1] y", "y = ArgMax<axis = 1>(scores)"),
        ("float[N, 5] best, int64[N, 5] y", "best, y = TopK(scores, five)"),
        ("int64[2, ?] y", "high = Greater(scores, half)  y = NonZero(high)"),
        ("float[N, 24] y", "chance = RandomNormalLike(scores)  y = Add(scores, chance)"),
    ],
)
def test_the_scores_stand_in_for_what_is_picked_from_them(outputs, nodes):
    plain, _ = calibrated("float[N, 24] y", "y = Identity(scores)")
    constants = {"five": np.int64([5]), "half": np.float32(0.5)}
    sqnr_db, format = calibrated(
        outputs, nodes, **{k: v for k, v in constants.items() if k in nodes}
    )
    assert (sqnr_db, format) == (pytest.approx(plain, abs=1), "w8a8")


def test_a_large_mean_does_not_flatter_logits():
    plain, _ = calibrated("float[N, 24] y", "y = Identity(scores)", b=np.zeros(24, np.float32))
    shifted, _ = calibrated("float[N, 24] y", "y = Identity(scores)", b=np.full(24, 99, np.float32))
    assert shifted == pytest.approx(plain, abs=1)


def test_a_second_stage_is_judged_whatever_order_the_first_picks():
    """Among so many keys, rounding swaps neighbours."""
    model = parse(
        """(float[1, 200, 32] x) => (float[200, 8] y) {
            keys = MatMul(x, w1)
            flat = Reshape(keys, count)
            best, order = TopK(flat, count)
            picked = Gather<axis = 1>(x, order)
            boxes = MatMul(picked, w2)
            y = Squeeze(boxes)
        }""",
        w1=(32, 1),
        w2=(32, 8),
        count=np.int64([200]),
    )
    x = normal(32, 200, 32)
    calibration = calib.calibrate(model, x)
    assert set(calibration.plan(model).formats.values()) == {"w8a8"}
    assert calibration.sqnr_db > 30


def test_int8_attention_is_given_up_before_any_layer_is_measured():
    """Spread over 512 keys, nearly every weight of the softmax rounds to zero."""
    model = parse(
        """(float[N, 512, 8] x) => (float[N, 512, 8] y) {
            q = MatMul(x, w)
            k = Transpose<perm = [0, 2, 1]>(x)
            [scores] s = MatMul(q, k)
            p = Softmax<axis = -1>(s)
            y = MatMul(p, x)
        }""",
        w=np.eye(8, dtype=np.float32) / 5,
    )
    x = normal(8, 512, 8)
    x[:, 0] = 3  # One token attends only to itself, and so sets the scale.
    calibration = calib.calibrate(model, x, calibrator="min-max", min_sqnr_db=25)
    plan = calibration.plan(model, "tensorrt")
    assert (plan.integer_share, calibration.findings.noise) == (1, {})
    assert plan.float_ops["scores"] == "for an SQNR of 25 dB"
    assert plan.sqnr_db > 25


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 23, reason="Attention came with opset 23")
def test_attention_keeps_the_cache_outputs_that_nothing_reads():
    model = parse(
        """(float[N, 2, 3, 8] x, float[N, 2, 5, 8] past) => (float[N, 2, 3, 8] y) {
            queries = MatMul(x, w)
            y, keys, values = Attention(queries, x, x, "", past, past)
        }""",
        opset=23,
        w=(8, 8),
    )
    data = [{"x": normal(8, 2, 3, 8), "past": normal(8, 2, 5, 8)}]
    assert calib.calibrate(model, data, formats="w8a8").sqnr_db > 25
