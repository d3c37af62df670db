"""A language model and a speech recogniser for the page on tasks."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.graphs import parse

LETTERS = ["<pad>", "|", *"abcdefghijklmnopqrstuvwxyz"]
SAID = ["one small step", "mind the gap", "over and out", "what a day"]


@pytest.fixture
def language_models():
    """A tiny decoder under a real one's name, and a CTC model that hears one letter a frame."""
    from tests.huggingface import tiny

    for part in (tiny.llama(), tiny.tokenizer()):
        part.save_pretrained("distilbert/distilgpt2")
    np.savetxt("texts.txt", tiny.texts(8), fmt="%s")
    np.savetxt("eval-texts.txt", tiny.texts(4, seed=1), fmt="%s")

    letters = np.eye(len(LETTERS), dtype=np.float32)
    graph = "(float[N, T, 28] frames) => (float[N, T, 28] logits) { logits = MatMul(frames, w) }"
    onnx.save(parse(graph, w=8 * letters), "ctc.onnx")
    Path("vocab.json").write_text(json.dumps({x: number for number, x in enumerate(LETTERS)}))
    spelt = [[LETTERS.index(x) for x in text.replace(" ", "|").ljust(16, "|")] for text in SAID]
    frames = letters[np.insert(spelt, range(16), 0, axis=1)]
    return {"features": frames, "eval_features": frames, "transcripts": SAID}
