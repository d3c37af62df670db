import numpy as np
import pytest

import calib
from tests.graphs import parse

RELU6 = "p = Add(x, three) c = Clip(p, zero, six)"
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "three": 3, "six": 6, "sixth": 1 / 6, "root": 2**0.5}


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("s = Sigmoid(x) a = Mul(s, x)", (-8, 50)),
        ("a = HardSwish(x)", (-3, 50)),
        ("s = HardSigmoid<alpha = 0.16666667>(x) a = Mul(x, s)", (-3, 50)),
        (f"{RELU6} m = Mul(x, c) a = Div(m, six)", (-3, 50)),
        (f"{RELU6} m = Mul(c, sixth) a = Mul(m, x)", (-3, 50)),
        ("m = Mul(x, sixth) p = Add(m, half) c = Clip(p, zero, one) a = Mul(x, c)", (-3, 50)),
        (f"{RELU6} a = Div(c, six)", (-3, 3)),
        ("d = Div(x, root) e = Erf(d) p = Add(e, one) m = Mul(x, p) a = Mul(m, half)", (-3.5, 50)),
        ("s = Sigmoid(x) a = Mul(s, w)", (-8, 8)),
        ("s = Sigmoid(x) a = Log(s)", (-50, 50)),
        ("s = HardSigmoid(x) a = Mul(x, s)", (-50, 50)),
        ("s = HardSwish(x) a = Add(s, x)", (-50, 50)),
    ],
)
def test_a_range_ends_where_its_only_reader_goes_flat(nodes, wanted):
    model = parse(
        f"(float[N, 1] x) => (float[N, 1] y) {{ {nodes} y = MatMul(a, w) }}",
        w=(1, 1),
        **{name: np.float32(number) for name, number in NUMBERS.items()},
    )
    x = np.float32([[-50], [50], [1]])
    ranges = calib.calibrate(model, x, calibrator="min-max", refine="downstream-ranges").ranges
    assert ranges["x"] == wanted
