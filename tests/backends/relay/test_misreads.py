import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.backends.relay.misreads import avoid_misreads
from tests.graphs import parse


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("ReduceSum(x, free)", "axes are not constant"),
        ("ReduceL2<noop_with_empty_axes = 1>(x)", "over no axes"),
        ("Pad(x, free, , free)", "not constant"),
        ('Resize<mode = "linear", antialias = 1>(x, , scales)', "'antialias'"),
        ("Resize<axes = [1, 0]>(x, , scales)", "'axes'"),
        ("LSTM<layout = 1>(x, x, x)", "'layout'"),
        ("Attention(x, x, x)", "Microsoft"),
    ],
)
def test_what_cannot_be_respelled_is_refused_by_name(node, reason):
    text = f"(float[4, 4] x, int64[2] free) => (float[?, ?] y) {{ [odd] y = {node} }}"
    model = ir.from_proto(parse(text, opset=23, scales=np.float32([1, 0.5])))
    with pytest.raises(calib.ModelError, match=f"'odd'.*{reason}"):
        avoid_misreads(model)
