import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import calib
from calib.cli import main
from calib.formats.format import INT8_WEIGHTS
from calib.interface.lookup import BACKEND_NAMES
from tests.graphs import normal, parse, small_resnet

MODEL, X = calib.load_model(small_resnet()), normal(16, 3, 12, 12)
CALIBRATION = calib.calibrate(MODEL, X)
PLAN = CALIBRATION.plan(MODEL)
LAYERS = list(PLAN.layers)


def saved(tmp_path, calibration=CALIBRATION, *backend, **options):
    calib.quantize(MODEL, calibration, *backend, **options).save(tmp_path / "model.onnx")
    return (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_a_plan_is_plain_data_and_needs_no_backend(backend):
    plan = CALIBRATION.plan(MODEL, backend)
    assert plan.formats == dict.fromkeys(LAYERS, "w8a8")
    assert plan.integer_share == 1
    assert pickle.loads(pickle.dumps(plan)) == plan == CALIBRATION.plan(MODEL, backend)


def test_the_file_holds_just_the_planned_encodings(tmp_path):
    graph = onnx.load_from_string(saved(tmp_path)).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    written = {
        node.input[0]: calib.QParams(*(constants[x].item() for x in node.input[1:]), np.uint8)
        for node in graph.node
        if node.op_type == "QuantizeLinear"
    }
    assert written == PLAN.encodings == calib.quantize(MODEL, CALIBRATION).plan.encodings


def test_the_table_gives_each_layer_a_format_and_a_reason():
    lines = str(PLAN.with_formats({"he*": "float"})).splitlines()
    assert lines[0].startswith("onnxruntime, asymmetric: unverified; work: ")
    assert [line.split()[0] for line in lines[4:]] == LAYERS
    assert lines[-1].split()[2] == "float"
    assert lines[-1].endswith("it was asked for, by 'he*'")


def test_a_layer_set_to_float_is_written_as_an_excluded_one(tmp_path):
    excluded = calib.calibrate(MODEL, X, exclude="head")
    edited = PLAN.with_formats({"head": "float"})
    assert saved(tmp_path, plan=edited) == saved(tmp_path, excluded) != saved(tmp_path)
    assert PLAN.formats["head"] == "w8a8"
    undone = excluded.plan(MODEL).with_formats({"head": "w8a8"})
    assert saved(tmp_path, excluded, plan=undone) == saved(tmp_path)


def test_later_patterns_win_and_all_float_is_a_plan():
    plan = PLAN.with_formats({"*": "float", "Conv": "w8a8"})
    assert [name for name, format in plan.formats.items() if format == "float"] == ["head"]
    floats = calib.quantize(MODEL, CALIBRATION, plan=PLAN.with_formats("float"))
    assert (floats.integer_share, floats.plan.encodings) == (0, {})


def test_the_plan_brings_its_backend_scheme_and_target():
    plan = CALIBRATION.plan(MODEL, "openvino", scheme="symmetric", target="avx-vnni")
    quantized = calib.quantize(MODEL, CALIBRATION, plan=plan)
    assert str(quantized).startswith("openvino, symmetric")
    assert quantized._program.target == "avx-vnni"


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ("w3a3", r"no format 'w3a3'; choose from w8a8.*float"),
        ({"haed": "float"}, r"'haed' matches no layer.*head"),
        (["head"], "a name or a dict"),
    ],
)
def test_bad_formats_are_refused(formats, message):
    with pytest.raises(calib.OptionError, match=message):
        PLAN.with_formats(formats)


def test_a_layer_that_cannot_take_a_format_refuses_it():
    text = """(float[4, 4] x) => (float[4, 4] y) {
        [down] a = Gemm(x, w)
        [up] y = Gemm<transA = 1>(a, w)
    }"""
    model = parse(text, w=(4, 4))
    plan = calib.calibrate(model, normal(4, 4)).plan(model)
    assert plan.with_formats("w8a8").formats == {"down": "w8a8", "up": "float"}
    with pytest.raises(calib.OptionError, match=r"'up' cannot be w8a8.*its input is transposed"):
        plan.with_formats({"up": "w8a8"})


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        (CALIBRATION, {"backend": "tvm"}, "for the backend 'onnxruntime', not 'tvm'"),
        (CALIBRATION, {"scheme": "symmetric"}, "for the scheme 'asymmetric'"),
        (CALIBRATION, {"target": "avx2"}, "for the target None"),
        (CALIBRATION.with_calibrator("min-max"), {}, "another calibration"),
    ],
)
def test_a_plan_for_something_else_is_refused(calibration, options, message):
    with pytest.raises(calib.OptionError, match=message):
        calib.quantize(MODEL, calibration, plan=PLAN, **options)


def test_a_plan_fits_its_calibration_once_that_is_stored(tmp_path):
    CALIBRATION.save(tmp_path / "model.calib")
    assert saved(tmp_path, calib.Calibration.load(tmp_path / "model.calib"), plan=PLAN)


def test_a_new_format_takes_one_definition_and_one_row():
    weights_only = calib.LayerFormat("weights-only", INT8_WEIGHTS, None)

    class Extended(type(calib.backend("onnxruntime"))):
        def placement(self, target):
            rows = super().placement(target)
            return replace(rows, kernels=(*rows.kernels, calib.Kernel("Conv", weights_only)))

    plan = CALIBRATION.plan(MODEL, Extended()).with_formats({"*": "float", "Conv": "weights-only"})
    quantized = calib.quantize(MODEL, CALIBRATION, Extended(), plan=plan)
    stored = onnx.load(quantized._program.graph).graph.initializer
    assert sum(x.data_type == x.INT8 and len(x.dims) == 4 for x in stored) == len(LAYERS) - 1
    assert not plan.encodings
    with quantized.open() as run, calib.quantize(MODEL, CALIBRATION).open() as usual:
        np.testing.assert_allclose(run([X])[0], usual([X])[0], atol=0.1 * abs(usual([X])[0]).max())
    found = calib.inspect(MODEL, CALIBRATION, X, backend=Extended(), plan=plan)
    assert all(layer.sqnr_db > 35 for layer in found.layers[:-1])


def test_inspect_and_tune_start_from_a_plan():
    plan = PLAN.with_formats({"head": "float"})
    assert "asked for" in calib.inspect(MODEL, CALIBRATION, X, plan=plan).layers[-1].float_reason
    tuning = calib.tune(MODEL, CALIBRATION, [[x] for x in np.split(X, 4)], plan=plan, min_sqnr_db=5)
    assert tuning.plan.formats == plan.formats == tuning.calibration.plan(MODEL).formats


def test_the_command_shows_the_plan(tmp_path):
    onnx.save(small_resnet(), tmp_path / "model.onnx")
    CALIBRATION.save(tmp_path / "model.calib")
    files = [str(tmp_path / "model.onnx"), "--calibration", str(tmp_path / "model.calib")]
    shown = CliRunner().invoke(main, ["plan", *files, "--backend", "tvm", "--format", "head=float"])
    assert shown.output == f"{CALIBRATION.plan(MODEL, 'tvm').with_formats({'head': 'float'})}\n"
