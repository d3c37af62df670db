import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule

import calib
from calib.backends.export import export
from calib.backends.relay import qnn
from calib.backends.relay.compiler import build
from calib.backends.relay.expressions import calls, op_name
from tests.graphs import normal, parse, run, small_resnet, sqnr

pytestmark = pytest.mark.slow

X = normal(2, 3, 12, 12)
# Without VNNI the kernels differ, and this machine may have it.
TARGETS = pytest.mark.parametrize("target", [None, "avx2"])


def exported(model, x, folder, target=None):
    calibration = calib.calibrate(model, x, calibrator="min-max", refine="none")
    loaded = calibration.model_for(model)
    options = {"precision": "int8", "target": target}
    return export(calib.backend("relay"), loaded, calibration, folder, **options)


def test_every_layer_is_a_qnn_operator(tmp_path):
    mod, _ = calib.backend("relay").relay_module(exported(small_resnet(), X, tmp_path).program)
    names = list(map(op_name, calls(mod)))
    assert (names.count("qnn.conv2d"), names.count("qnn.dense")) == (3, 1)
    assert not {"nn.conv2d", "nn.dense", "nn.global_avg_pool2d"} & set(names)


def test_a_layer_that_stays_float_is_reported(tmp_path, monkeypatch):
    convert = qnn._layer
    monkeypatch.setattr(
        qnn,
        "_layer",
        lambda call, *rest: None if "dense" in op_name(call) else convert(call, *rest),
    )
    result = exported(small_resnet(), X, tmp_path)
    assert result.float_ops == {"head": "Relay left it float"}
    convolutions = 8 * 27 * 144 + 8 * 72 * 36 + 8 * 8 * 36
    assert result.integer_share == pytest.approx(convolutions / (convolutions + 80))


@TARGETS
def test_wide_layers_compute_what_their_qdq_graph_says(tmp_path, target):
    model = parse(
        """(float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1)
            b = Relu(a)
            y = Conv<pads = [1, 1, 1, 1]>(b, w2)
        }""",
        w1=np.sign(normal(32, 32, 3, 3)),
        w2=(32, 32, 3, 3),
    )
    x = normal(1, 32, 8, 8)
    program = exported(model, x, tmp_path, target).program
    with calib.backend("relay").open(program, 2) as runner:
        assert sqnr(run(str(program.graph), x)[0], runner([x])[0]) > 55


def test_the_saved_library_runs_on_the_graph_executor(tmp_path):
    calibration = calib.calibrate(small_resnet(), X, calibrator="min-max", refine="none")
    calib.quantize(small_resnet(), calibration, "relay").save(tmp_path / "model.so")
    graph = GraphModule(tvm.runtime.load_module(str(tmp_path / "model.so"))["default"](tvm.cpu()))
    graph.run(x=X)
    assert sqnr(run(small_resnet(), X)[0], graph.get_output(0).numpy()) > 28


def test_threads_are_honoured(tmp_path):
    program = exported(small_resnet(), X, tmp_path).program
    with calib.backend("relay").open(program, 1) as runner:
        runner([X])
        assert tvm.runtime.num_threads() == 1


@TARGETS
def test_a_bare_int8_convolution_is_exact(target):
    x, w = np.full((1, 3, 6, 6), 127, np.int8), np.full((4, 3, 3, 3), 127, np.int8)
    sums = relay.nn.conv2d(
        relay.var("x", shape=x.shape, dtype="int8"), relay.const(w), out_dtype="int32"
    )
    graph = GraphModule(build(tvm.IRModule.from_expr(sums), {}, target)["default"](tvm.cpu()))
    graph.run(x=x)
    np.testing.assert_array_equal(graph.get_output(0).numpy(), np.full((1, 4, 4, 4), 27 * 127**2))
