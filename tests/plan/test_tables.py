"""Which format an embedding table gets, and why."""

import numpy as np
import pytest

import calib
from tests.graphs import normal, parse

IDS = np.random.default_rng(0).integers(0, 64, (32, 6))


def encoder(words=(2000, 64), last=(64, 8)):
    return parse(
        """(int64[N, 6] ids) => (float[N, 6, 8] y) {
            [words] a = Gather(word_table, ids)
            [places] b = Gather(place_table, ids)
            c = Add(a, b)
            [dense] y = MatMul(c, last)
        }""",
        word_table=words,
        place_table=normal(64, 64, scale=0.01),
        last=last,
    )


def tables(model=None, backend="onnxruntime", **options):
    model = model or encoder()
    plan = calib.calibrate(model, IDS, **options).plan(model, backend)
    return {name: table.format for name, table in plan.tables.items()}


@pytest.mark.parametrize(
    ("options", "words", "places"),
    [
        ({}, "w8", "w8"),
        ({"refine": "none"}, "float", "float"),
        ({"formats": "w4a8:64", "min_sqnr_db": 10}, "w4:64", "w8"),
        ({"formats": {"Gather": "w4"}, "min_sqnr_db": 10}, "w4", "w4"),
        ({"formats": {"words": "float", "places": "w8a8"}}, "float", "w8"),
        ({"formats": {"words": "float", "*": "w8"}}, "w8", "w8"),
        ({"formats": {"*": "float", "dense": "w8"}}, "float", "float"),
        ({"formats": "w8", "exclude": "places"}, "w8", "float"),
    ],
)
def test_tables_follow_the_layers_unless_they_are_named(options, words, places):
    assert tables(**options) == {"words": words, "places": places}


def test_the_plan_shows_them():
    model = encoder()
    plan = calib.calibrate(model, IDS).plan(model)
    assert "words   Gather    w8" in str(plan)
    assert "8 bits by default" in plan.tables["words"].reason
    assert "words" not in plan.float_ops
    assert "words" in plan.with_formats({"words": "float"}).float_ops


@pytest.mark.parametrize(
    ("loudness", "formats", "finer"), [(1000, "w8", "float"), (15, "w4", "w8")]
)
def test_a_table_that_hurts_stays_finer(loudness, formats, finer):
    """Loud columns, which the layer ignores, set the scale of every block."""
    words, last = normal(2000, 64, seed=1), normal(64, 8)
    words[:, ::32], last[::32] = loudness, 0
    found = tables(encoder(words, last), formats=formats, min_sqnr_db=15, refine="none")
    assert found == {"words": finer, "places": "w8"}


def test_a_table_of_masks_stays_float_and_cannot_be_named():
    words = normal(2000, 64)
    words[-1] = -1e9
    model = encoder(words)
    plan = calib.calibrate(model, IDS).plan(model)
    assert plan.tables["words"].format == "float"
    with pytest.raises(calib.OptionError, match=r"table 'words' cannot be w8 .* holds masks"):
        plan.with_formats({"words": "w8"})


def test_a_backend_that_lacks_a_format_for_tables_says_what_it_has():
    model = encoder()
    plan = calib.calibrate(model, IDS).plan(model, "relay")
    with pytest.raises(calib.OptionError, match="keeps tables only in w8, float"):
        plan.with_formats({"words": "w4"})
