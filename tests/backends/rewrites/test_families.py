"""Each rewrite against ONNX Runtime's own operator, for drawn attributes and on ONNX's cases."""

import os

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import NameFixPass

from calib.backends.rewrites import apply_rules, attention, fourier, pooling, recurrent, resize
from tests.graphs import normal, run
from tests.operators.cases import Case, catalogue, difference
from tests.operators.families import FAMILIES

SEEDS = int(os.environ.get("CALIB_TEST_SEEDS", "12"))


def rewritten(source, rule, shapes=None):
    model = ir.from_proto(source)
    NameFixPass()(model)
    apply_rules(model, [rule], "Runtime", shapes)
    return ir.to_proto(model)


@pytest.mark.parametrize(
    ("family", "rule", "needs_shapes"),
    [
        ("pooling", pooling.pooling_in_two_axes, False),
        ("pooling", pooling.pooling_by_slices, True),
        ("resizing", resize.resize_by_tables, False),
        ("recurrence", recurrent.unroll, False),
    ],
    ids=lambda value: getattr(getattr(value, "rewrite", None), "__name__", None),
)
def test_drawn_attributes(family, rule, needs_shapes):
    for seed in range(SEEDS):
        graph = FAMILIES[family](seed)
        source, x = graph.model(), normal(2, *graph.sample)
        model = rewritten(source, rule, {"x": x.shape} if needs_shapes else None)
        wanted, got = run(source, x)[0], run(model, x)[0]
        np.testing.assert_allclose(got, wanted, atol=1e-4, err_msg=str(graph))


@pytest.mark.parametrize(
    "rule",
    [
        attention.spell_out_attention,
        fourier.dft_by_matrix,
        fourier.stft_by_matrix,
        pooling.explicit_pooling,
    ],
    ids=lambda rule: rule.rewrite.__name__,
)
def test_cases_of_onnx(rule):
    paths = [entry.path for entry in catalogue().values() if entry.operator in rule.operators]
    if not paths:
        pytest.skip("this onnx has no cases of the operator")
    for case in map(Case.load, paths):
        outputs = run(rewritten(case.model, rule), case.input)
        assert not any(map(difference, case.expected, outputs)), case.name
