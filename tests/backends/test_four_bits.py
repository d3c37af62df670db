"""`w4a8` and `w4`, from the saved file in a plain runtime."""

import onnx
import pytest

import calib
from calib.backends.openvino import import_openvino
from calib.calibration.graphs import quantized_graph
from calib.graph.session import Session
from tests.backends.checks import saved_run
from tests.graphs import normal, parse, run, sqnr

# No block size divides 72. The mean has another spelling in the opset that 4 bits need.
MODEL = parse(
    """(float[N, T, 72] x) => (float[N, T, 256] tokens, float[N, 10] y) {
        [wide] product = MatMul(x, matrix)
        tokens = Add(product, row)
        pooled = ReduceMean<axes = [1], keepdims = 0>(tokens)
        [head] y = Gemm<transB = 1>(pooled, last, bias)
    }""",
    matrix=(72, 256),
    row=normal(256, scale=0.1),
    last=(10, 256),
    bias=normal(10, scale=0.1),
)
RUNTIMES = ("onnxruntime", "openvino")


@pytest.fixture(scope="module")
def calibration():
    return calib.calibrate(MODEL, normal(8, 5, 72), refine="none")


def quantize(calibration, backend, formats):
    plan = calibration.plan(MODEL, backend).with_formats(formats)
    return calib.quantize(MODEL, calibration, backend, plan=plan)


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize("format", ["w4a8", "w4a8:256", "w4:16"])
def test_prompts_and_single_tokens_get_the_weights_of_the_plan(calibration, backend, format):
    quantized = quantize(calibration, backend, format)
    standard = quantized_graph(calibration, calib.load_model(MODEL), quantized.plan)
    with Session(standard, ["tokens", "y"], optimise=False) as session:
        for x in (normal(3, 17, 72), normal(1, 1, 72)):
            outputs = zip(
                run(MODEL, x), session([x]), saved_run(quantized, backend, x), strict=True
            )
            for exact, meant, got in outputs:
                assert 12 < sqnr(exact, got) < 30
                assert sqnr(meant, got) > (35 if "a8" in format else 90)


def test_onnxruntime_gets_its_own_kernel_and_nothing_around_it(calibration, tmp_path):
    quantize(calibration, "onnxruntime", {"wide": "w4a8", "head": "w4"}).save(tmp_path / "a.onnx")
    nodes = onnx.load(tmp_path / "a.onnx").graph.node
    assert {node.op_type for node in nodes} == {"MatMulNBits", "Add", "ReduceMean"}
    assert [x.i for node in nodes for x in node.attribute if x.name == "accuracy_level"] == [4, 1]


@pytest.mark.parametrize(
    ("formats", "group_size"),
    [("w4a8:128", 32), ("w4a8:16", 16), ("w4", 0), ({"wide": "w4a8", "head": "w4"}, 0)],
)
def test_openvino_keeps_4_bits_and_rounds_only_the_inputs_that_may_be(
    calibration, formats, group_size, tmp_path
):
    quantize(calibration, "openvino", formats).save(tmp_path / "a.xml")
    compiled = import_openvino().Core().compile_model(tmp_path / "a.xml", "CPU")
    assert compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == group_size
    nodes = compiled.get_runtime_model().get_ops()
    layers = [x for x in nodes if x.get_rt_info()["layerType"] == "FullyConnected"]
    assert [x.get_input_element_type(1).bitwidth for x in layers] == [4, 4]


@pytest.mark.parametrize(
    ("backend", "format", "message"),
    [
        ("relay", "w4a8", "relay has no format 'w4a8'; choose from w8a8, float"),
        ("tensorrt", "w4a8:64", "only by float inputs.*choose from .*w4"),
        ("onnxruntime", "fp8", "has no format 'fp8'; choose from .*w4a8, w4, float"),
        ("tvm", "w4:100", "the block size must be one of"),
    ],
)
def test_what_a_backend_lacks_is_refused(calibration, backend, format, message):
    with pytest.raises(calib.OptionError, match=message):
        calibration.plan(MODEL, backend).with_formats(format)
