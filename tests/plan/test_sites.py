"""Placement on its own: every tensor gets a made-up range, told apart by its scale."""

import onnx_ir as ir

import calib
from calib.plan.decisions import Choice, decide
from calib.plan.outline import outline_of
from tests.graphs import parse, small_resnet

FUSING = calib.backend("tvm").placement(None)
STORING = calib.backend("onnxruntime").placement(None)


def place(source, placement, zero_point=0, kept_float=()):
    """The rounded tensors, each with the tensor whose scale it uses, and the float nodes."""
    graph = calib.load_model(source).onnx.graph
    values = ir.convenience.create_value_mapping(graph)
    names = [name for name, value in values.items() if value.const_value is None]
    ranges = {n: (-zero_point * i, (255 - zero_point) * i) for i, n in enumerate(names, 1)}
    choices = dict.fromkeys(kept_float, Choice("float", "excluded"))
    found = decide(outline_of(graph, ranges, {}, placement), "asymmetric", choices)
    return {x.tensor: names[int(x.encoding.scale) - 1] for x in found.sites}, found.float_ops


def test_a_residual_network_is_integer_throughout():
    owners, float_ops = place(small_resnet(), FUSING)
    assert owners == {"x": "x", "b": "c", "c": "c", "e": "e", "h": "h", "i": "j", "j": "j"}
    assert float_ops == {}


def test_a_kernel_that_only_writes_8_bits_gets_a_pair_before_the_add():
    assert set(place(small_resnet(), STORING)[0]) == {*"xbcefhij"}


def test_a_clamp_that_the_grid_does_not_imply_runs_after_the_kernel():
    owners, _ = place(small_resnet(), STORING, zero_point=128)
    assert (owners["a"], owners["d"], owners["g"]) == ("c", "e", "h")


def test_an_excluded_layer_takes_its_bridges_with_it():
    owners, float_ops = place(small_resnet(), FUSING, kept_float=["head"])
    assert set(owners) == {*"xbce"}
    assert float_ops["head"] == "excluded"
    assert float_ops["skip"] == "it does not stand between integer layers"


def test_a_pooled_tensor_with_other_readers_keeps_its_own_grid():
    source = parse(
        """(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y, float[1, 2, 3, 3] z) {
            y = Conv(x, w)
            p = MaxPool<kernel_shape = [2, 2]>(x)
            z = Conv(p, w)
        }""",
        w=(2, 2, 1, 1),
    )
    assert place(source, FUSING)[0] == {"x": "x", "p": "x"}


def test_a_residual_stream_stays_float():
    source = parse(
        """(float[1, 5, 4] x) => (float[1, 5, 4] y) {
            [first] a = MatMul(x, w)
            [bias] b = Add(a, bias)
            [stream] c = Add(b, x)
            [norm] d = LayerNormalization(c, gain)
            [second] y = MatMul(d, w)
        }""",
        w=(4, 4),
        bias=(4,),
        gain=(4,),
    )
    owners, float_ops = place(source, STORING)
    assert set(owners) == {"x", "d"}
    assert set(float_ops) == {"stream", "norm"}
