"""Placement on its own: every tensor gets a made-up grid, told apart by its scale."""

import numpy as np
import onnx_ir as ir

import calib
from calib.plan.placement import Placement
from calib.plan.schemes import QParams
from calib.plan.sites import find_sites
from tests.graphs import parse, small_resnet

FUSING = Placement(fuses_residual=True)
STORING = calib.backend("onnxruntime").placement(None)


def place(source, placement, zero_point=0, kept_float=()):
    """The rounded tensors, each with the tensor whose grid it uses, and the float nodes."""
    graph = calib.load_model(source).onnx.graph
    values = ir.convenience.create_value_mapping(graph)
    names = [name for name, value in values.items() if value.const_value is None]
    grids = {n: QParams(i + 1, zero_point, np.dtype(np.uint8)) for i, n in enumerate(names)}
    sites = find_sites(graph, grids, placement, dict.fromkeys(kept_float, "excluded"))
    owners = {value.name: names[grid.scale - 1] for value, grid in sites.grids.items()}
    return owners, sites.float_ops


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
