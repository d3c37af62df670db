import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

import calib
from calib.backends.openvino import import_openvino
from tests.backends.checks import assert_close
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(4, 3, 12, 12)
LAYERS = ("Convolution", "FullyConnected", "MatMul")


def quantize(model, x, **options):
    return calib.quantize(model, calib.calibrate(model, x, refine="none"), "openvino", **options)


def deployed(quantized, folder):
    """The saved file, as plain OpenVINO compiles it with its default settings."""
    quantized.save(folder / "model.xml")
    return import_openvino().Core().compile_model(folder / "model.xml", "CPU")


def w8_sqnr(model, x, folder):
    calibration = calib.calibrate(model, x, refine="none")
    plan = calibration.plan(model, "openvino").with_formats("w8")
    compiled = deployed(calib.quantize(model, calibration, plan=plan), folder)
    return sqnr(run(model, x)[0], compiled(x)[0])


def layers_of(compiled):
    nodes = compiled.get_runtime_model().get_ordered_ops()
    return [node for node in nodes if node.get_rt_info()["layerType"].astype(str) in LAYERS]


def precisions(compiled):
    return [node.get_rt_info()["runtimePrecision"].astype(str) for node in layers_of(compiled)]


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric"])
def test_every_layer_runs_on_an_integer_kernel(scheme, tmp_path):
    tokens = parse(
        """(float[N, T, 32] x) => (float[N, T, 32] y) {
            a = MatMul(x, w)
            b = Add(a, bias)
            c = Tanh(b)
            y = MatMul(c, w)
        }""",
        w=(32, 32),
        bias=(32,),
    )
    for model, x in ((small_resnet(), X), (tokens, normal(2, 5, 32))):
        quantized = quantize(model, x, scheme=scheme)
        compiled = deployed(quantized, tmp_path)
        layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
        assert len(precisions(compiled)) == len(layers)
        assert set(precisions(compiled)) <= {"u8", "i8"}
        assert "Maximum" not in (tmp_path / "model.xml").read_text()  # Nothing had to be parted.
        # No kernel drops a bit of the weights.
        assert sqnr(run(quantized._program.graph, x)[0], compiled(x)[0]) > 45


def test_the_saved_model_runs_without_calib_and_gives_what_open_does(tmp_path):
    quantized = quantize(small_resnet(), X)
    [got] = deployed(quantized, tmp_path)(X).to_tuple()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.bin", "model.xml"]
    assert sqnr(run(small_resnet(), X)[0], got) > 28
    with quantized.open() as runner:
        np.testing.assert_array_equal(runner([X])[0], got)


@pytest.mark.parametrize("second", ["MatMul(b, w)", "Gemm<transB = 1>(b, w, bias)"])
def test_dense_layers_of_fixed_shape_escape_the_faulty_fusion(second, tmp_path):
    model = parse(
        f"(float[4, 32] x) => (float[4, 32] y) {{ a = MatMul(x, w) b = Relu(a) y = {second} }}",
        w=(32, 32),
        bias=(32,),
    )
    x = normal(4, 32)
    compiled = deployed(calib.quantize(model, calib.calibrate(model, x), "openvino"), tmp_path)
    assert sqnr(run(model, x)[0], compiled(x)["y"]) > 36
    assert precisions(compiled) == ["u8", "u8"]
    # Only a CPU with VNNI shows the fault, and only in layers of at most two axes.
    assert [len(layer.get_input_partial_shape(0)) for layer in layers_of(compiled)] == [3, 3]


def test_the_faulty_pass_finds_nothing_to_join_in_the_saved_file(tmp_path):
    model = parse(
        "(float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }",
        w=(32, 32),
    )
    quantized = quantize(model, normal(4, 32))
    quantized.save(tmp_path / "model.xml")
    # This mode runs the pass on any CPU, though one without VNNI then finds no kernel.
    code = f"""if True:
        from contextlib import suppress
        from calib.backends.openvino import import_openvino
        core = import_openvino().Core()
        for path in {str(quantized._program.graph), str(tmp_path / "model.xml")}:
            with suppress(RuntimeError):
                core.compile_model(path, "CPU", dict(SNIPPETS_MODE="IGNORE_CALLBACK"))"""
    log = python(code, OV_ENABLE_PROFILE_PASS="1")
    assert re.findall(r"TokenizeMLPSeqSnippets.*([+-])", log) == ["+", "-"]  # Whether it matched.


def test_an_excluded_layer_stays_float(tmp_path):
    uneven = normal(8, 8, 3, 3, scale=0.1) * np.float32([60] + [1] * 7)[:, None, None]
    quiet = normal(8, 3, 1, 1) * np.float32([1 / 60] + [1] * 7)[:, None, None, None]
    model = parse(
        """(float[N, 3, 12, 12] x) => (float[N, 8, 10, 10] y) {
            a = Conv(x, first)
            [middle] b = Conv(a, second)
            y = Conv(b, third)
        }""",
        first=quiet,
        second=uneven,
        third=(8, 8, 1, 1),
    )
    quantized = calib.quantize(model, calib.calibrate(model, X, exclude="middle"), "openvino")
    compiled = deployed(quantized, tmp_path)
    assert precisions(compiled) == ["u8", "f32", "u8"]
    assert sqnr(run(model, X)[0], compiled(X)[0]) > 30


def test_the_file_asks_for_float32(tmp_path):
    quantize(small_resnet(), X).save(tmp_path / "model.xml")
    model = import_openvino().Core().read_model(tmp_path / "model.xml")
    layers = [node for node in model.get_ops() if node.get_type_name() == "Convolution"]
    marks = {key.lower() for layer in layers for key in layer.get_rt_info()}
    assert any("precis" in mark for mark in marks)
    assert model.get_rt_info(["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"]) == "0"


@pytest.mark.parametrize(
    ("declared", "shape", "nodes"),
    [
        ("N, 6, 8", (8, 6, 8), "a = Tanh(x) b = ReduceMax<axes = [1], keepdims = 0>(a)"),
        ("N, 8, 6", (4, 8, 6), "a = GlobalAveragePool(x) c = Flatten(a) b = Mul(c, row)"),
        ("N, 8, 8", (4, 8, 8), "a = Conv(x, kernel) c = Conv(a, kernel) b = Add(a, c)"),
        ("N, C", (8, 8), "a = Tanh(x) b = Mul(a, row)"),
        ("N, C", (8, 8), "a = Tanh(x) b = Add(a, row)"),
        (
            "N, 1, 4, 8",
            (8, 1, 4, 8),
            "a = MatMul(x, w) c = AveragePool<kernel_shape = [1, 3], pads = [0, 1, 0, 1]>(a)"
            "b = Tanh(c)",
        ),
    ],
)
def test_nodes_that_the_optimiser_would_join_wrongly(declared, shape, nodes):
    text = f"(float[{declared}] x) => (float[] y) {{ {nodes} y = MatMul(b, w) }}"
    model = parse(text, w=(8, 8), kernel=(8, 8, 1), row=normal(8))
    assert_close("openvino", model, normal(*shape))


def test_large_integers_are_exact_or_refused():
    model = parse(
        """(float[1, 8] x, int64[3] n) => (float[1, 8] y, int64[3] rest) {
            y = MatMul(x, w)
            rest = Mod(n, buckets)
        }""",
        w=(8, 8),
        buckets=np.int64(1000),
    )
    x, numbers = normal(1, 8), np.array([2**30 + 1, 123456789, -987654321])
    with quantize(model, [[x, numbers]]).open(threads=1) as runner:
        np.testing.assert_array_equal(runner([x, numbers])[1], numbers % 1000)
        with pytest.raises(calib.BackendError, match="32 bits, and 'n' holds larger"):
            runner([x, numbers * 4])


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(calib.OptionError, match=r"\*\.xml"):
        quantize(small_resnet(), X).save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_outputs_outlive_the_next_run():
    with quantize(small_resnet(), X).open(threads=1) as runner:
        [first] = runner([X])
        kept = first.copy()
        runner([-X])
    np.testing.assert_array_equal(first, kept)


def test_telemetry_is_not_loaded_until_the_user_asks_for_the_converter():
    code = """if True:
        import sys
        from calib.backends.openvino import import_openvino
        openvino = import_openvino()
        print("openvino_telemetry" in sys.modules, callable(openvino.convert_model))"""
    assert python(code, CI="true") == "False True"  # Under CI, the converter sends nothing either.


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is an x86 instruction set")
def test_sums_do_not_saturate_without_vnni():
    code = """if True:
        import numpy as np, pytest, calib
        from tests.backends.checks import assert_close, one_layer
        model, x = one_layer("MatMul", (4, 64), np.ones((64, 16), "f")), np.ones((4, 64), "f")
        assert_close("openvino", model, x, decibels=60)
        wide = calib.quantize(model, calib.calibrate(model, x), "openvino", target="avx-vnni")
        print(pytest.raises(calib.BackendUnavailableError, wide.open).value)"""
    assert "no VNNI" in python(code, ONEDNN_MAX_CPU_ISA="AVX2")


@pytest.mark.parametrize("format", ["w8a8", "w8a8-dynamic"])
@pytest.mark.parametrize(("axes", "shape"), [("N, T", (2, 5)), ("2, 3, 4", (2, 3, 4))])
def test_wide_dense_layers_run_as_integer_convolutions(format, axes, shape, tmp_path):
    model = parse(
        f"""(float[{axes}, 128] x) => (float[{axes}, 8] y, float[{axes}, 128] c) {{
            a = MatMul(x, w)
            b = Add(a, bias)
            gate = Sigmoid(b)
            c = Mul(b, gate)
            y = MatMul(c, v)
        }}""",
        w=(128, 128),
        bias=(128,),
        v=(128, 8),
    )
    x = normal(*shape, 128)
    calibration = calib.calibrate(model, x, calibrator="min-max", refine="none")
    plan = calibration.plan(model, "openvino").with_formats(format)
    compiled = deployed(calib.quantize(model, calibration, plan=plan), tmp_path)
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in layers_of(compiled)]
    assert (kinds, precisions(compiled)) == (["Convolution"] * 2, ["u8"] * 2)
    for name, wanted in zip("yc", run(model, x), strict=True):
        assert sqnr(wanted, compiled(x)[name]) > 32
    # With VNNI, the dense kernel is fast and needs no transposing.
    calib.quantize(model, calibration, "openvino", target="avx512-vnni").save(tmp_path / "vnni.xml")
    assert "Convolution" not in (tmp_path / "vnni.xml").read_text()


def test_a_normalisation_after_an_integer_layer_keeps_its_epsilon():
    model = parse(
        """(float[2, 4, 6] x) => (float[2, 4, 6] y) {
            a = Conv(x, w)
            y = InstanceNormalization<epsilon = 1.0>(a, scale, bias)
        }""",
        w=(4, 4, 1),
        scale=np.ones(4, np.float32),
        bias=(4,),
    )
    assert_close("openvino", model, normal(2, 4, 6), refine="none")


def test_a_pointwise_w8_convolution_between_transposes_keeps_its_axes(tmp_path):
    model = parse(
        """(float[2, 8, 3, 5] x) => (float[2, 8, 4, 5] y) {
            a = Transpose<perm = [0, 2, 1, 3]>(x)
            b = Conv(a, w)
            y = Transpose<perm = [0, 2, 1, 3]>(b)
        }""",
        w=(4, 3, 1, 1),
    )
    x = normal(2, 8, 3, 5)
    assert w8_sqnr(model, x, tmp_path) > 40
    assert 'element_type="i8" shape="4, 3, 1, 1"' in (tmp_path / "model.xml").read_text()


def test_a_w8_convolution_adds_its_implied_padding_to_that_of_a_pad(tmp_path):
    model = parse(
        """(float[2, 4, H, 6] x) => (float[2, 4, ?, 8] y) {
            a = Pad(x, widths)
            y = Conv<group = 4, auto_pad = "SAME_LOWER">(a, w)
        }""",
        widths=np.int64([0, 0, 1, 1, 0, 0, 0, 1]),
        w=(4, 1, 3, 3),
    )
    x = normal(2, 4, 5, 6)
    assert w8_sqnr(model, x, tmp_path) > 40


def test_a_bias_survives_where_the_model_reads_its_inputs_shape():
    model = parse(
        """(float[N, 3, 16, 16] x) => (float[N, 8, 12, 12] y, float[N, 16, 16] mask) {
            shape = Shape(x)
            samples = Gather(shape, zero)
            height = Gather(shape, two)
            width = Gather(shape, three)
            n = Unsqueeze(samples, axes)
            h = Unsqueeze(height, axes)
            wide = Unsqueeze(width, axes)
            sizes = Concat<axis = 0>(n, h, wide)
            mask = ConstantOfShape(sizes)
            a = Conv(x, w, b)
            r = Relu(a)
            y = Conv(r, v)
        }""",
        w=(16, 3, 3, 3),
        b=np.full(16, 3, np.float32),
        v=(8, 16, 3, 3),
        zero=np.int64(0),
        two=np.int64(2),
        three=np.int64(3),
        axes=np.int64([0]),
    )
    x = normal(8, 3, 16, 16)
    with calib.quantize(model, calib.calibrate(model, x), "openvino").open() as runner:
        assert sqnr(run(model, x)[0], runner([x])[0]) > 25
