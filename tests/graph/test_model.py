import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from tests.graphs import normal, parse, run, small_resnet


def operators(model):
    return [node.op_type for node in model.onnx.graph]


def assert_unchanged(source, *inputs):
    model = calib.load_model(source)
    proto = ir.to_proto(model.onnx)
    onnx.checker.check_model(proto)
    for before, after in zip(run(source, *inputs), run(proto, *inputs), strict=True):
        np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-5)
    return model


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 21])
def test_batch_norm_folds_and_the_conv_keeps_its_name(opset):
    source = parse(
        """(float[N, 3, 8, 8] x) => (float[N, 4, 6, 6] y) {
            [first] a = Conv(x, w)
            [norm] b = BatchNormalization(a, gamma, beta, mean, variance)
            y = Relu(b)
        }""",
        opset,
        w=(4, 3, 3, 3),
        gamma=(4,),
        beta=(4,),
        mean=(4,),
        variance=np.float32([1, 2, 3, 4]),
    )
    model = assert_unchanged(source, normal(2, 3, 8, 8))
    assert operators(model) == ["Conv", "Relu"]
    assert model.onnx.graph[0].name == "first"
    assert model.onnx.opset_imports[""] == 17


def test_the_newest_opset_calibrates():
    source = small_resnet()
    source.opset_import[0].version = onnx.defs.onnx_opset_version()
    source.ir_version = onnx.IR_VERSION
    data = normal(4, 3, 12, 12)
    wanted = calib.calibrate(small_resnet(), data).ranges["y"]
    assert calib.calibrate(source, data).ranges["y"] == pytest.approx(wanted, rel=1e-4)


def test_a_tiny_epsilon_is_kept():
    source = parse(
        "(float[N, 2] x) => (float[N, 2] y) { a = Add(x, tiny) y = Div(x, a) }",
        tiny=np.float32(1e-9),
    )
    assert_unchanged(source, np.float32([[1e-9, 0]]))


def test_upsample_becomes_resize():
    source = parse(
        "(float[1, 2, 3, 3] x) => (float[1, 2, 6, 6] y) { y = Upsample(x, scales) }",
        9,
        scales=np.float32([1, 1, 2, 2]),
    )
    assert operators(assert_unchanged(source, normal(1, 2, 3, 3))) == ["Resize"]


def test_weights_in_constant_nodes_and_functions_become_initializers():
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "local": 1]>
        test (float[N, 2] x) => (float[N, 2] y) { y = local.dense(x) }
        <domain: "local", opset_import: ["": 17]>
        dense (a) => (b) {
            w = Constant<value = float[2, 2] {1, 2, 3, 4}>()
            t = Transpose(w)
            b = MatMul(a, t)
        }""")
    [node] = assert_unchanged(source, normal(3, 2)).onnx.graph
    assert node.inputs[1].const_value.numpy().tolist() == [[1, 3], [2, 4]]


def test_initializers_are_not_inputs_and_minus_one_is_free():
    source = parse(
        "(float[1, 4] x, float[4, 2] w) => (float[1, 2] y) { y = MatMul(x, w) }", w=(4, 2)
    )
    for value in (source.graph.input[0], source.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    [spec] = calib.load_model(source).inputs
    assert spec.name == "x"
    assert spec.admits((5, 4))
    assert not spec.admits((5, 3))


def test_gemm_loses_alpha_and_beta_and_gets_a_flat_bias():
    source = parse(
        "(float[N, 4] x) => (float[N, 3] y) { y = Gemm<alpha = 2.0, beta = 0.5>(x, w, b) }",
        w=(4, 3),
        b=(1, 3),
    )
    [node] = assert_unchanged(source, normal(2, 4)).onnx.graph
    assert not node.attributes
    assert node.inputs[2].const_value.shape == [3]


@pytest.mark.parametrize(("axes", "op"), [([-1, -2], "GlobalAveragePool"), ([1, 2], "ReduceMean")])
def test_a_mean_over_the_image_is_pooling(axes, op):
    source = parse(
        "(float[N, 3, 4, 5] x) => (float[N, ?, ?, ?] y) { y = ReduceMean(x, axes) }",
        18,
        axes=np.int64(axes),
    )
    assert operators(assert_unchanged(source, normal(2, 3, 4, 5))) == [op]


def test_the_callers_proto_is_left_alone():
    source = small_resnet()
    before = source.SerializeToString()
    calib.quantize(source, calib.calibrate(source, normal(4, 3, 12, 12)))
    assert source.SerializeToString() == before


def test_external_data_opens_from_another_folder_with_the_same_fingerprint(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(small_resnet(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    stored = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.chdir(tmp_path)

    model = calib.load_model("model/m.onnx")
    model.save("copy.onnx")

    x = normal(2, 3, 12, 12)
    np.testing.assert_allclose(run("copy.onnx", x)[0], run(small_resnet(), x)[0], rtol=1e-5)
    assert model.fingerprint == calib.load_model(small_resnet()).fingerprint
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == stored
    (path.parent / "w.bin").unlink()
    with pytest.raises(calib.ModelError, match=r"w\.bin"):
        calib.load_model(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not a whole ONNX model"),
        (b"just some text\n", "not an ONNX model"),
        (small_resnet().SerializeToString()[:900], "cut off"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    path = tmp_path / "bad.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(calib.ModelError, match=rf"bad\.onnx.*{message}"):
        calib.load_model(path)


def test_a_quantized_model_is_refused():
    source = parse(
        "(float[2] x) => (float[2] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }",
        s=np.float32(1),
    )
    with pytest.raises(calib.ModelError, match="already quantized"):
        calib.load_model(source)
