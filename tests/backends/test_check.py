"""A build that computes something else than its graph is refused, and a right one never is."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import calib
from calib.backends.onnxruntime import OnnxRuntimeBackend
from calib.backends.per_shape import PerShapeRunner
from calib.backends.process import ChildRunner
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(4, 3, 12, 12)
CHAIN = parse(
    """(float[N, 3, 12, 12] x) => (float[N, 4, ?, ?] y) {
        [first] a = Conv(x, w)
        [squash] b = Tanh(a)
        [pool] c = AveragePool<kernel_shape = [3, 3], strides = [2, 2]>(b)
        [last] y = Conv(c, v)
    }""",
    w=(8, 3, 1, 1),
    v=(4, 8, 1, 1),
)


class Misreading(OnnxRuntimeBackend):
    """A runtime with a fault: it takes Tanh for Sigmoid, or rounds a pooling's size up."""

    def __init__(self, node, label=None):
        super().__init__(label=label)
        self.node = node

    @property
    def options(self):
        return {"node": self.node}

    def open(self, program, threads):
        model = onnx.load(program.graph)
        for node in model.graph.node:
            if node.name == self.node == "squash":
                node.op_type = "Sigmoid"
            elif node.name == self.node:
                node.attribute.append(onnx.helper.make_attribute("ceil_mode", 1))
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        return super().open(replace(program, graph=model.SerializeToString()), threads)


@pytest.fixture(scope="module")
def calibration():
    return calib.calibrate(CHAIN, X)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("squash", "first at the Tanh node 'squash': its values are off by"),
        ("pool", r"AveragePool node 'pool': it gives the shape \[1, 4, 6, 6\] instead of"),
    ],
)
def test_the_first_wrong_node_is_named(calibration, node, message):
    with pytest.raises(calib.BackendError, match=message):
        calib.quantize(CHAIN, calibration, Misreading(node)).open()


def test_a_child_process_checks_too(calibration):
    backend = Misreading("squash")
    with pytest.raises(calib.BackendError, match="'squash'"):
        ChildRunner(backend, calib.quantize(CHAIN, calibration, backend)._program)


def test_a_wrong_file_replaces_nothing(calibration, tmp_path):
    class SavesWrongly(OnnxRuntimeBackend):
        def save(self, program, path):
            model = onnx.load(program.graph)
            next(node for node in model.graph.node if node.name == "squash").op_type = "Neg"
            onnx.save(model, path)

    path = tmp_path / "model.onnx"
    path.write_text("the old one")
    with pytest.raises(calib.BackendError, match=r"differs from the graph .* in its outputs"):
        calib.quantize(CHAIN, calibration, SavesWrongly()).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the old one"]


class PerShape(OnnxRuntimeBackend):
    """A compiler that is wrong for a height of 7, and has a cache."""

    builds_for_any_shape = False

    def __init__(self, cache):
        super().__init__()
        self.cache, self.runs = cache, 0

    def check_mark(self, program):
        return self.cache / str(program.shapes["x"].opt)

    def open(self, program, threads):
        def machine(inputs):
            self.runs += 1
            return [y * (-1 if inputs[0].shape[2] == 7 else 1) for y in run(program.graph, *inputs)]

        class Compiled(PerShapeRunner):
            def _build(self, inputs):
                return machine

        return Compiled(program)


def test_every_later_build_is_checked_and_a_pass_is_remembered(tmp_path):
    model = parse(
        """(float[1, 3, H, 12] x) => (float[1, 3, 1, 1] y) {
            a = Conv(x, w)
            y = GlobalAveragePool(a)
        }""",
        w=(3, 3, 1, 1),
    )
    backend = PerShape(tmp_path)
    quantized = calib.quantize(model, calib.calibrate(model, X[:1] + 1), backend)
    quantized.open().close()
    with quantized.open() as runner:
        assert backend.runs == 1
        for _ in range(2):
            with pytest.raises(calib.BackendError, match="differs from"):
                runner([X[:1, :, :7] + 1])


def test_tokens_are_drawn_from_their_table_and_masks_are_full():
    model = parse(
        """(int64[N, 5] ids, int64[N, 5] mask, float[N, 5, 1] gain) => (float[N, 5, 4] y) {
            rows = Gather(table, ids)
            keep = Cast<to = 1>(mask)
            column = Unsqueeze(keep, last)
            a = Mul(rows, column)
            b = Mul(a, gain)
            y = MatMul(b, w)
        }""",
        table=(50, 4),
        w=(4, 4),
        last=np.int64([2]),
    )
    data = [[np.full((2, 5), 7), np.ones((2, 5), np.int64), 3 + normal(2, 5, 1, scale=0.1)]]
    probe = calib.quantize(model, calib.calibrate(model, data))._program.probe
    assert (set(probe["ids"]), probe["mask"]) == (set(range(50)), [1])
    assert 2.5 < min(probe["gain"]) < max(probe["gain"]) < 3.5


class RoundsAfresh(OnnxRuntimeBackend):
    """A right runtime at its unluckiest: every step is a hair wider, so much rounds otherwise."""

    def open(self, program, threads):
        model = onnx.load(program.graph)
        for tensor in model.graph.initializer:
            if tensor.name.endswith("_scale") and not tensor.dims:
                wider = onnx.numpy_helper.to_array(tensor) * np.float32(1.01)
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(wider), tensor.name))
        return super().open(replace(program, graph=model.SerializeToString()), threads)


@pytest.mark.parametrize(
    "ending", ["y = Identity(e)", "i = ArgMax<axis = 1>(e) y = Cast<to = 1>(i)"]
)
@pytest.mark.parametrize("seed", range(6))
def test_a_model_that_magnifies_rounding_raises_no_alarm(ending, seed):
    model = parse(
        f"""(float[N, 16] x) => (float[N, ?] y) {{
            a = MatMul(x, w)
            b = Sin(a)
            c = MatMul(b, w)
            d = Sin(c)
            e = MatMul(d, v)
            {ending}
        }}""",
        w=normal(16, 16, seed=seed, scale=3),
        v=(16, 2),
    )
    x = normal(64, 16)
    with pytest.warns(calib.CalibWarning, match="the floor is"):
        calibration = calib.calibrate(model, x, formats="w8a8")
    quantized = calib.quantize(model, calibration, RoundsAfresh())
    with quantized.open() as runner:
        assert sqnr(run(quantized._program.graph, x)[0], runner([x])[0]) < 15


def test_a_fault_in_a_deep_branch_is_traced_past_the_right_ones():
    class DropsTheSkip(OnnxRuntimeBackend):
        def open(self, program, threads):
            model = onnx.load(program.graph)
            for node in model.graph.node:
                node.op_type = "Sub" if node.name == "skip" else node.op_type
            return super().open(replace(program, graph=model.SerializeToString()), threads)

    quantized = calib.quantize(small_resnet(), calib.calibrate(small_resnet(), X), DropsTheSkip())
    with pytest.raises(calib.BackendError, match="first at the Add node 'skip' or the Relu"):
        quantized.open()


def test_inputs_that_cannot_be_made_up_do_not_stop_a_build():
    model = parse(
        """(float[2, 4] x, int64[2] shape) => (float[?, ?] y) {
            a = MatMul(x, w)
            y = Reshape<allowzero = 1>(a, shape)
        }""",
        w=(4, 4),
    )
    inputs = [normal(2, 4), np.int64([4, 2])]
    with calib.quantize(model, calib.calibrate(model, [inputs])).open() as runner:
        assert sqnr(run(model, *inputs)[0], runner(inputs)[0]) > 30
