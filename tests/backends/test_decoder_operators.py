"""A decoder of ONNX's own Attention, RMSNormalization and RotaryEmbedding, with grouped heads."""

import numpy as np
import pytest

import calib
from tests.backends.plain import RUNTIMES, SUFFIXES
from tests.graphs import normal, parse, run, sqnr

HEADS = {"q": 4, "k": 2, "v": 2}
ATTENTIONS = {
    "own past": "a, keys, values = Attention<is_causal = 1>(q, k, v, , past_keys, past_values)",
    "joined past": """keys = Concat<axis = 2>(past_keys, k)
        values = Concat<axis = 2>(past_values, v)
        a = Attention(q, keys, values, mask)""",
}


def decoder(attention):
    def heads(name, source):
        return f"""{name}_flat = MatMul(normal, {name}_weights)
            {name}_split = Reshape({name}_flat, {name}_shape)
            {source} = Transpose<perm = [0, 2, 1, 3]>({name}_split)"""

    model = parse(
        f"""(float[N, T, 64] x, int64[N, T] places, float[N, 1, T, A] mask,
             float[N, 2, P, 16] past_keys, float[N, 2, P, 16] past_values)
        => (float[N, T, 64] y, float[N, 2, A, 16] keys, float[N, 2, A, 16] values) {{
            normal = RMSNormalization(x, gains)
            {heads("q", "plain_q")} {heads("k", "plain_k")} {heads("v", "v")}
            q = RotaryEmbedding(plain_q, cos, sin, places)
            k = RotaryEmbedding(plain_k, cos, sin, places)
            {ATTENTIONS[attention]}
            by_token = Transpose<perm = [0, 2, 1, 3]>(a)
            joined = Reshape(by_token, joined_shape)
            y = MatMul(joined, out_weights)
        }}""",
        opset=23,
        gains=np.ones(64, "float32"),
        cos=np.cos(normal(32, 8)),
        sin=np.sin(normal(32, 8)),
        joined_shape=np.int64([0, 0, 64]),
        out_weights=(64, 64),
        **{f"{x}_weights": normal(64, 16 * n, seed=ord(x), scale=0.1) for x, n in HEADS.items()},
        **{f"{x}_shape": np.int64([0, 0, n, 16]) for x, n in HEADS.items()},
    )
    model.ir_version = 11
    return model


def feed(tokens, past):
    mask = np.triu(np.full((2, 1, tokens, past + tokens), -1e9, "float32"), past + 1)
    places = np.tile(np.arange(past, past + tokens), (2, 1))
    cache = (normal(2, 2, past, 16, seed=seed) for seed in (1, 2))
    return [normal(2, tokens, 64), places, mask, *cache]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("attention", "format", "decibels"),
    [("own past", "w8a8-dynamic", 30), ("joined past", "w4a8", 14)],
)
def test_prompts_and_steps_run_from_one_file(backend, attention, format, decibels, tmp_path):
    model = decoder(attention)
    calibration = calib.calibrate(model, [feed(6, 0), feed(1, 6)], refine="none")
    plan = calibration.plan(model, backend).with_formats(format)
    quantized = calib.quantize(model, calibration, backend, plan=plan)
    quantized.save(path := tmp_path / f"model{SUFFIXES[backend]}")
    for inputs in (feed(9, 0), feed(1, 9), feed(3, 4)):
        named = {spec.name: x for spec, x in zip(model.graph.input, inputs, strict=True)}
        outputs = RUNTIMES[backend](str(path), named)
        for wanted, got in zip(run(model, *inputs), outputs, strict=True):
            assert sqnr(wanted, got) > decibels
