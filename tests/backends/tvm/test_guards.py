"""Bad indices and NaN inputs are errors, however the model is built and run."""

import numpy as np
import pytest
import tvm
from onnx import parser

from calib.backends.tvm import TvmBackend
from calib.errors import BackendError
from tests.backends.tvm.graphs import built, on_plain_vm


def opened(g, *outputs):
    return TvmBackend().open(g.program(*outputs), threads=2)


def saved(program):
    path = program.graph.with_suffix(".so")
    TvmBackend().save(program, path)
    return on_plain_vm(tvm.runtime.load_module(str(path)))


ROUTES = {
    "open": lambda program: TvmBackend().open(program, threads=2),
    "saved": saved,
    "before": lambda program: built(TvmBackend().relax_module(program, "before")),
    "after": lambda program: built(TvmBackend().relax_module(program, "after")),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_token_beyond_the_table_and_a_nan_are_errors(quantized, route):
    g = quantized
    tokens, x = np.int64([0, 49, -50]), g.normal(3, 8)
    rows = g("Gather", g.normal(50, 8), g.input(name="tokens", values=tokens), name="embed")
    run = ROUTES[route](g.program(g.linear(g.grid(g("Add", rows, g.input(values=x))), 8, 4)))
    error = BackendError if route == "open" else ValueError
    for token in (50, -51, 1 << 40):
        with pytest.raises(error, match="Gather node 'embed' got an index that is out of range"):
            run([np.int64([0, 1, token]), x])
    with pytest.raises(error, match="the input 'x' holds NaN"):
        run([tokens, np.where(x == x[2, 7], np.float32("nan"), x)])
    g.assert_close(run([tokens, x]), g.expected())


def test_nan_is_found_at_either_end_of_a_large_input_and_infinity_is_no_nan(floating):
    x = np.full(100_003, np.inf, np.float32)
    with opened(floating, floating("Relu", floating.input(values=x))) as run:
        assert np.isposinf(run([x])[0]).all()
        for place in (0, -1):
            spoilt = x.copy()
            spoilt[place] = np.nan
            with pytest.raises(BackendError, match="holds NaN"):
                run([spoilt])


def test_a_model_may_fill_in_nan_itself_but_not_round_it(quantized):
    g = quantized
    x = g.input(values=np.float32([[1, np.nan], [2, 3]]))
    filled, first = g("Where", g("IsNaN", x), 0.0, x), g("Slice", x, [0], [1], [1])
    with opened(g, g.linear(g.grid(filled), 2, 3), g.linear(g.grid(first), 1, 3)) as run:
        g.assert_close(run(g.feeds), g.expected())
        with pytest.raises(BackendError, match="the input 'x' holds NaN"):
            run([g.feeds[x].T])


def test_every_way_of_indexing_is_guarded_and_so_is_a_divisor(floating):
    g = floating
    table, pair = g.normal(3, 5), g.normal(3, 2)
    along, places = np.int32([[-1, 0], [4, -5], [1, 2]]), np.int64([[-3, 4], [2, -1]])
    cases = {
        "Gather": lambda i: g("Gather", np.arange(15).reshape(3, 5), i(along), axis=-1),
        "GatherElements": lambda i: g("GatherElements", table, i(along), axis=-1),
        "ScatterElements": lambda i: g("ScatterElements", table, i(along), pair, axis=-1),
        "GatherND": lambda i: g("GatherND", table, i(places)),
        "ScatterND": lambda i: g("ScatterND", table, i(places), pair[0]),
        "Div": lambda i: g("Div", np.int64(7), i(places)),
    }
    outputs = [case(lambda x, op=op: g.input(name=op, values=x)) for op, case in cases.items()]
    with opened(g, *outputs) as run:
        g.assert_close(run(g.feeds), g.expected())
        for op in cases:
            spoilt = g.feeds[op].copy()
            spoilt[-1, -1] = 0 if op == "Div" else 5
            with pytest.raises(BackendError, match=f"the {op} node"):
                run({**g.feeds, op: spoilt})


def test_a_constant_index_out_of_range_is_refused(floating):
    with pytest.raises(BackendError, match=r"Gather node .* out of range for the size 3"):
        opened(floating, floating("Gather", floating.input(3), [3]))


def test_a_branch_that_is_not_taken_raises_nothing(floating):
    g = floating
    x, index = g.input(3), g.input(name="index", values=np.int64([7]))
    picked = parser.parse_graph("a () => (float[1] picked) { picked = Gather(x, index) }")
    top = parser.parse_graph("b () => (float[1] top) { top = ReduceMax(x) }")
    with opened(g, g("If", g("Less", index, [3]), then_branch=picked, else_branch=top)) as run:
        assert run(g.feeds)[0] == g.feeds[x].max()
        assert run([g.feeds[x], np.int64([1])])[0] == g.feeds[x][1]
