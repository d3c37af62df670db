"""A chain of layers, one of which a bad range makes the culprit."""

import calib
from tests.graphs import normal, parse

DATA = normal(32, 16)


def chain(batch="N"):
    return parse(
        f"""(float[{batch}, 16] x) => (float[{batch}, 4] y) {{
            [first] a = MatMul(x, w1)
            b = Tanh(a)
            [second] c = MatMul(b, w2)
            d = Tanh(c)
            [third] y = MatMul(d, w3)
        }}""",
        w1=(16, 32),
        w2=(32, 8),
        w3=(8, 4),
    )


def clipping(model, **options):
    return calib.calibrate(model, DATA, refine="none", overrides={"b": (-0.2, 0.2)}, **options)
