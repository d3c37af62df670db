"""Measured tuning. Where a test needs a known winner, it replaces the clock's verdicts."""

import numpy as np
import pytest
import tvm

import calib
from calib.backends.tvm import library, tuning
from calib.backends.tvm.machine import Machine
from calib.backends.tvm.profile.contents import read_contents
from calib.errors import CalibWarning, OptionError
from tests.graphs import normal, parse

X = normal(1, 5, 9, 11)


@pytest.fixture(scope="module")
def quantized():
    model = parse(
        "(float[N, 5, 9, 11] x) => (float[N, 5, 9, 11] y)"
        "{ [conv] y = Conv<pads = [1, 1, 1, 1], group = 5>(x, w) }",
        w=(5, 1, 3, 3),
    )
    return calib.quantize(model, calib.calibrate(model, X, formats="w8a8"), "tvm")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CALIB_CACHE_DIR", str(tmp_path))
    return tmp_path / "tvm"


@pytest.fixture
def second_variant_wins(monkeypatch):
    monkeypatch.setattr(tuning, "_TRIALS", 1)
    monkeypatch.setattr(tuning, "clear_winner", lambda gains: next(iter(gains)))
    monkeypatch.setattr(tuning.Tuner, "_gain", lambda self, machine: 1.5)


def unused_variants(machine):
    """Those that the convolution did not get, in each of the build's functions."""
    functions = read_contents(machine.vm)[1].values()
    calls = (call for each in functions for same in each.values() for call in same)
    return {tuple(call.choice.others) for call in calls if call.choice}


def running(run, x=X):
    with run._serving([x]) as (_, _, machine):
        return unused_variants(machine)


@pytest.mark.usefixtures("second_variant_wins")
def test_the_cache_remembers_a_winner_until_its_file_is_damaged(quantized, cache, monkeypatch):
    with quantized.open() as run:
        wanted, before = run([X]), running(run)
        assert run.tune([X], runs=2) == 1.5
        assert (after := running(run)) != before
        np.testing.assert_array_equal(run([X]), wanted)
    monkeypatch.delattr(library, "write_library")  # Both builds are in the cache.
    with quantized.open() as run:
        assert running(run) == after
    [file] = cache.glob("*.choices")
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9], b"\xff", b"[1]", b'{"a": 1}', b"null", b'{"Other": {}}'):
        file.write_bytes(damaged)
        with quantized.open() as run:
            assert running(run) == before


@pytest.mark.slow
@pytest.mark.usefixtures("second_variant_wins", "cache")
def test_other_shapes_are_tuned_too_and_a_saved_library_has_the_choices(quantized, tmp_path):
    x = normal(3, 5, 9, 11)
    with quantized.open() as run:
        wanted, before = run([x]), running(run, x)
        run.tune([x], runs=2)
        assert (after := running(run, x)) != before
    quantized.save(tmp_path / "model.so")
    saved = Machine(tvm.runtime.load_module(str(tmp_path / "model.so")), None)
    assert unused_variants(saved) == after
    np.testing.assert_array_equal(saved([x]), wanted)


@pytest.mark.slow
@pytest.mark.usefixtures("second_variant_wins")
def test_without_a_cache_it_warns_and_a_slower_model_is_not_taken(quantized, monkeypatch):
    with quantized.open() as run:
        before = running(run)
        with pytest.warns(CalibWarning, match="only this runner"):
            run.tune([X], runs=1)
        assert (after := running(run)) != before
        monkeypatch.setattr(tuning.Tuner, "_gain", lambda self, machine: 0.9)
        assert run.tune([X], runs=1) == 1
        assert running(run) == after


@pytest.mark.slow
@pytest.mark.usefixtures("cache")
def test_whatever_the_clock_chooses_gives_the_same_outputs(quantized):
    with quantized.open() as run:
        wanted = run([X])
        assert run.tune({"x": X}, runs=3) >= 1
        np.testing.assert_array_equal(run([X]), wanted)
        with pytest.raises(OptionError, match="runs must be"):
            run.tune([X], runs=0)


def test_only_a_clear_and_steady_gain_wins():
    slight, unsteady = np.full(4, 1.02), np.array([0.8, 0.9, 2, 2])
    assert tuning.clear_winner({"slight": slight, "unsteady": unsteady}) is None
    gains = {"good": np.full(4, 1.1), "best": np.full(4, 1.2), "unsteady": unsteady}
    assert tuning.clear_winner(gains) == "best"
