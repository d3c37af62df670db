import numpy as np
import pytest

import calib
from calib.graph.segments import Segments
from calib.graph.session import Session
from tests.graphs import normal, parse, run

STEPS = 40


@pytest.fixture(scope="module")
def chain():
    """A long chain with a late input, a skip over all of it, and a branch that reads its start."""
    steps = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(STEPS))
    return parse(
        f"""(float[N, 4] x, float[N, 4] late, bool flag) => (float[N, 4] t3, float[N, 4] y) {{
            t0 = Cos(x)
            {steps}
            shifted = Add(t{STEPS}, late)
            y = If(flag) <
                then_branch = a () => (float[N, 4] p) {{ p = Add(shifted, t1) }},
                else_branch = b () => (float[N, 4] q) {{ q = Mul(shifted, t2) }}
            >
        }}"""
    )


def test_only_the_segments_after_a_new_input_run_again(chain, monkeypatch):
    usual = [normal(2, 4), normal(2, 4, seed=1), np.array(True)]
    calls, call = [], Session.__call__
    with Segments(calib.load_model(chain).onnx, ["t3", "y"]) as segments:
        segments.remember(usual)
        monkeypatch.setattr(Session, "__call__", lambda *a: calls.append(0) or call(*a))
        for position, new, runs in [(1, normal(2, 4, seed=2), 1), (0, -usual[1], 3), (2, None, 1)]:
            inputs = [*usual]
            inputs[position] = np.array(False) if new is None else new
            calls.clear()
            np.testing.assert_allclose(segments(inputs), run(chain, *inputs), atol=1e-6)
            assert len(calls) == runs


def test_a_model_is_not_cut_through_a_sequence():
    steps = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(STEPS))
    model = parse(
        f"""(float[N, 4] t0) => (float[M, 4] y) {{
            listed = SplitToSequence(t0)
            {steps}
            longer = SequenceInsert(listed, t{STEPS})
            y = ConcatFromSequence<axis=0>(longer)
        }}"""
    )
    with Segments(calib.load_model(model).onnx, ["y"]) as segments:
        np.testing.assert_allclose(segments([normal(2, 4)]), run(model, normal(2, 4)), atol=1e-6)
