"""Pads that are computed from a fixed image size fold into their convolutions."""

import numpy as np
import onnx_ir as ir
import pytest

import calib
from tests.graphs import normal, parse, run


def same_padding(x, layer):
    """A 3x3 convolution of stride 2, padded at the ends by 1 for even sizes and 2 for odd ones."""
    return f"""
        shape{layer} = Shape({x})
        height{layer} = Gather(shape{layer}, two)
        odd{layer} = Mod(height{layer}, two)
        ends{layer} = Mul(odd{layer}, last_axes)
        pads{layer} = Add(ends{layer}, last_axes)
        padded{layer} = Pad({x}, pads{layer})
        y{layer} = Conv<strides = [2, 2]>(padded{layer}, w)
    """


def network(shape):
    layers = "".join(same_padding(x, layer) for layer, x in enumerate(["x", "y0", "y1"]))
    return parse(
        f"(float[{shape}] x) => (float[n, 3, ?, ?] y2) {{ {layers} }}",
        two=np.array(2, np.int64),
        last_axes=np.int64([0, 0, 0, 0, 0, 0, 1, 1]),
        w=(3, 3, 3, 3),
    )


@pytest.mark.parametrize(
    ("shape", "pads", "sizes"), [("n, 3, 18, 18", 0, [18]), ("n, 3, h, w", 3, [18, 21])]
)
def test_only_fixed_sizes_are_folded(shape, pads, sizes):
    source = network(shape)
    folded = calib.load_model(source).onnx

    assert [node.op_type for node in folded.graph].count("Pad") == pads
    for size in sizes:
        x = normal(2, 3, size, size)
        np.testing.assert_allclose(run(ir.to_proto(folded), x)[0], run(source, x)[0], atol=1e-4)
