"""The module before and after calib's passes, built as the manual says."""

import numpy as np
import pytest
import tvm
from tvm import relax

import calib
from calib.backends.tvm import TvmBackend
from calib.backends.tvm_threads import use_threads
from tests.backends.tvm.graphs import built
from tests.graphs import normal, parse, small_resnet, sqnr

TOKENS = """(float[N, 6, 16] x) => (float[N, 96] y, float[N, 6, 6] weights) {
    a = LayerNormalization(x, gain)
    q = MatMul(a, w1)
    k = Transpose<perm = [0, 2, 1]>(a)
    scores = MatMul(q, k)
    weights = Softmax(scores)
    mixed = MatMul(weights, a)
    b = MatMul(mixed, w2)
    batch = Shape<end = 1>(b)
    shape = Concat<axis = 0>(batch, rest)
    y = Reshape(b, shape)
}"""
RESIZE = """(float[N, 3, 7, 7] x) => (float[N, 4, 10, 10] y) {
    a = Conv(x, w)
    y = Resize<mode = "linear">(a, , factors)
}"""
CASES = {
    "uneven resize": (
        parse(RESIZE, w=(4, 3, 1, 1), factors=np.float32([1, 1, 1.5, 1.5])),
        normal(2, 3, 7, 7),
    ),
    "convolutions": (small_resnet(), normal(2, 3, 12, 12)),
    "tokens": (
        parse(TOKENS, gain=np.ones(16, "float32"), w1=(16, 16), w2=(16, 16), rest=np.int64([-1])),
        normal(8, 6, 16),
    ),
}


def quantize(case, backend="tvm"):
    model, data = CASES[case]
    return calib.quantize(model, calib.calibrate(model, data), backend)


@pytest.mark.parametrize("case", CASES)
def test_both_modules_compute_what_the_runner_does(case):
    quantized, batch = quantize(case), CASES[case][1]
    with quantized.open() as runner:
        wanted = runner([batch])
    before, after = (built(quantized.relax_module(x))([batch]) for x in ("before", "after"))
    for ours, plain, compiled in zip(wanted, before, after, strict=True):
        np.testing.assert_array_equal(compiled, ours)
        assert sqnr(ours, plain) > 55


def test_before_has_plain_operators_but_for_its_check_and_keeps_integer_weights():
    module = quantize("convolutions").relax_module("before")
    assert [each.name_hint for each in module.get_global_vars()] == ["main", "refuse_nan"]
    [block] = module["main"].body.blocks
    assert isinstance(block, relax.DataflowBlock)
    calls = [each.value for each in block.bindings if isinstance(each.value, relax.Call)]
    names = [call.op.name for call in calls]
    assert names.count("relax.nn.conv2d") == 3 and "relax.quantize" in names
    rounded = [call.args[0] for call in calls if call.op.name == "relax.dequantize"]
    assert [str(each.ty.dtype) for each in rounded].count("int8") == 4


def test_threads_share_no_scratch_memory_under_the_default_passes(quantized):
    g = quantized
    program = g.program(g.conv(g.grid(g.input(1, 32, 56, 56)), 32, 32, 3, 3, pads=[1] * 4))
    run, inputs = built(TvmBackend().relax_module(program)), list(g.feeds.values())
    use_threads(1)
    alone = run(inputs)
    g.assert_close(alone, g.expected())
    use_threads(2)
    assert tvm.runtime.num_threads() == 2
    assert all(np.array_equal(run(inputs), alone) for _ in range(20))


def test_other_backends_and_stages_are_refused():
    with pytest.raises(calib.OptionError, match="onnxruntime has no Relax module"):
        quantize("convolutions", "onnxruntime").relax_module()
    with pytest.raises(calib.OptionError, match="choose from before, after"):
        quantize("convolutions").relax_module("during")
