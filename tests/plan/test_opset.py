import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calib.plan.opset import BLOCKS_OPSET, raise_opset
from tests.graphs import normal, parse, run


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (17, "y = ReduceMean<axes = [1, -1]>(x)"),
        (17, "y = ReduceMax(x)"),
        (17, "a, y = Split<axis = 1>(x)"),
        (17, "y = DFT(x)"),
        (17, "y = DFT<axis = 2>(x)"),
        (17, 'y = GridSample<mode = "bicubic">(x, x)'),
        (17, "y = GridSample(x, x)"),
        (18, "y = GroupNormalization<num_groups = 2>(x, pair, pair)"),
        (13, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, first)"),
    ],
)
def test_operators_that_changed_compute_what_they_did(opset, nodes):
    model = parse(
        f"(float[1, 4, 6, 2] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}",
        opset,
        pair=np.float32([2, 3]),
        boxes=np.float32([[0, 1, 1, 4]]),
        first=np.int64([0]),
    )
    raised, x = ir.from_proto(model), normal(1, 4, 6, 2)
    raise_opset(raised, BLOCKS_OPSET)
    assert raised.opset_imports[""] == BLOCKS_OPSET
    onnx.checker.check_model(proto := ir.to_proto(raised), full_check=True)
    np.testing.assert_allclose(run(proto, x)[0], run(model, x)[0], atol=1e-5)
