import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.refine.absorption import Absorption
from tests.graphs import normal, parse, run, sqnr
from tests.refine.models import mobile_block

X = normal(4, 4, 4, 4)
CONV, DENSE = "a = Conv(x, kernel)", "p = MatMul(x, matrix) a = Add(by_column, p)"


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        (f"{CONV} s = Mul(a, by_channel) b = Add(by_channel, s)", "Conv"),
        (f"{CONV} s = Sub(a, by_channel) b = Div(s, by_channel)", "Conv"),
        (f"{DENSE} b = Mul(by_column, a)", "MatMul Add"),
        ("a = MatMul(x, matrix) b = Mul(a, by_column)", "MatMul"),
        (f"{CONV} b = Sub(by_channel, a)", "Conv Sub"),
        (f"{CONV} b = Mul(a, by_column)", "Conv Mul"),
        (f"{DENSE} b = Mul(a, by_channel)", "MatMul Add Mul"),
        (f"{CONV} s = Mul(a, by_channel) b = Add(s, a)", "Conv Mul Add"),
    ],
)
def test_a_layer_takes_over_the_constants_that_act_on_its_channels(nodes, left):
    model = parse(
        f"(float[N, 4, 4, 4] x) => (float[N, 4, 4, 4] y) {{ {nodes} y = Tanh(b) }}",
        kernel=(4, 4, 1, 1),
        matrix=(4, 4),
        by_channel=np.float32([0.5, -2, 1e-3, 3]).reshape(1, 4, 1, 1),
        by_column=np.float32([0.5, -2, 0, 3]),
    )
    calibration = calib.calibrate(model, X, refine="affine-folding", min_sqnr_db=0)
    adjusted = calibration.adjusted(model).onnx
    assert [node.op_type for node in adjusted.graph] == [*left.split(), "Tanh"]
    assert sqnr(run(model, X)[0], run(ir.to_proto(adjusted), X)[0]) > 100
    assert set(calibration.ranges) == {"x", *(node.outputs[0].name for node in adjusted.graph)}


@pytest.mark.parametrize(
    ("options", "absorbed"),
    [
        ({}, 2),
        ({"exclude": "Add"}, 1),
        ({"exclude": "expand"}, 0),
        ({"overrides": {"a": (-9, 9)}}, 0),
    ],
)
def test_what_the_user_named_is_not_folded(options, absorbed):
    x = normal(4, 3, 8, 8)
    refined = calib.calibrate(mobile_block(), x, refine="affine-folding", min_sqnr_db=0, **options)
    assert sum(isinstance(each, Absorption) for each in refined.adjustments.rescalings) == absorbed
