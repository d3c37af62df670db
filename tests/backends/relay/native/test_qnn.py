import os
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm.contrib.graph_executor import GraphModule

import calib
from calib.backends.export import export
from calib.backends.relay import qnn
from calib.backends.relay.expressions import calls, op_name
from calib.backends.relay.library import host_target
from calib.backends.relay.lowering import lower
from calib.cpus import allowed_cpus
from tests.backends.relay.native.targets import WITH_AND_WITHOUT_VNNI, first_output
from tests.graphs import normal, parse, run, small_resnet, sqnr

pytestmark = [pytest.mark.slow, pytest.mark.relay_case]

X = normal(2, 3, 12, 12)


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


@WITH_AND_WITHOUT_VNNI
def test_a_chain_of_odd_sizes_computes_what_its_qdq_graph_says(tmp_path, target):
    model = parse(
        """(float[2, 5, 13, 9] x) => (float[2, 16] y) {
            a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w1)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, w2)
            d = Conv(c, w3)
            e = GlobalAveragePool(d)
            f = Flatten(e)
            y = Gemm<transB = 1>(f, w4)
        }""",
        w1=(24, 5, 3, 3),
        w2=np.sign(normal(33, 24, 3, 3)),  # The largest weights, which overflow 16-bit sums.
        w3=(48, 33, 1, 1),
        w4=(16, 48),
    )
    x = normal(2, 5, 13, 9)
    program = exported(model, x, tmp_path, target).program
    mod, _ = calib.backend("relay").relay_module(program)
    assert sqnr(run(str(program.graph), x)[0], first_output(mod, target, tmp_path, x=x)) > 45


def test_the_end_of_resnet_50_is_right_when_opened_and_when_saved(tmp_path):
    model = parse(
        """(float[1, 64, 7, 7] x) => (float[1, 10] y) {
            a = Conv(x, w1)
            b = Relu(a)
            c = GlobalAveragePool(b)
            d = Flatten(c)
            y = Gemm<transB = 1>(d, w2)
        }""",
        w1=(64, 64, 1, 1),
        w2=(10, 64),
    )
    data = normal(16, 64, 7, 7)
    x = data[:1]
    quantized = calib.quantize(model, calib.calibrate(model, data), "relay", target="avx2")
    with quantized.open(threads=1) as runner:
        [y] = runner([x])
        assert tvm.runtime.num_threads() == 1
    assert sqnr(run(model, x)[0], y) > 35

    quantized.save(tmp_path / "model.so")
    graph = GraphModule(tvm.runtime.load_module(str(tmp_path / "model.so"))["default"](tvm.cpu()))
    graph.run(x=x)
    np.testing.assert_array_equal(graph.get_output(0).numpy(), y)


def test_the_channels_stay_last_between_layers(tmp_path):
    model = parse(
        """(float[2, 3, 12, 12] x) => (float[2, 5, 6, 6] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1)
            b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
            c = Conv<pads = [1, 1, 1, 1], group = 6>(b, w2)
            d = LeakyRelu(c)
            e = GlobalAveragePool(d)
            f = Sigmoid(e)
            g = Mul(d, f)
            h = Concat<axis = 1>(g, b)
            i = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(h)
            y = Conv(i, w3)
        }""",
        w1=(6, 3, 3, 3),
        w2=(6, 1, 3, 3),
        w3=(5, 12, 1, 1),
    )
    program = exported(model, X, tmp_path).program
    mod, _ = calib.backend("relay").relay_module(program)
    names = list(map(op_name, calls(lower(mod, host_target("avx2")))))
    assert (names.count("calib.layer"), names.count("transpose")) == (3, 2)
    assert sqnr(run(str(program.graph), X)[0], first_output(mod, "avx2", tmp_path, x=X)) > 45


THREADS_STARTED = """
import os, sys, tvm
from tvm.contrib.graph_executor import GraphModule

graph = GraphModule(tvm.runtime.load_module(sys.argv[1])["default"](tvm.cpu()))
before = len(os.listdir("/proc/self/task"))
graph.run()
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.skipif(len(allowed_cpus()) < 2, reason="needs two CPUs")
def test_a_saved_library_uses_the_threads_that_a_plain_runtime_is_given(tmp_path):
    model = parse(
        "(float[2, 3, 12, 12] x) => (float[2, 4, 12, 12] y) {y = Conv(x, w)}", w=(4, 3, 1, 1)
    )
    calib.quantize(model, calib.calibrate(model, X), "relay").save(tmp_path / "model.so")
    command = [sys.executable, "-c", THREADS_STARTED, tmp_path / "model.so"]
    assert int(subprocess.check_output(command, env=os.environ | {"TVM_NUM_THREADS": "2"})) == 1
