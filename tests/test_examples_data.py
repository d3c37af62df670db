"""The examples of feeding data, run as a user runs them."""

import re

import pytest

from tests.test_examples import run


def test_own_loader():
    output, top1, _ = run("own_loader.py")
    assert top1.keys() == {("onnxruntime", "fp32"), ("onnxruntime", "int8")}
    assert min(top1.values()) > 0.95
    assert "500 samples" in output
    assert "Gate PASSED" in output


@pytest.mark.slow
def test_text():
    output, _, _ = run("text.py", "--backend", "onnxruntime")
    shortest, longest = map(int, re.search(r"(\d+) to (\d+) tokens", output).groups())
    assert longest > 2 * shortest
    assert "6 samples" in output
    assert "Gate PASSED" in output
