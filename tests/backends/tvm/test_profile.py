import pickle

import numpy as np
import pytest

import calib
from calib.backends.tvm import compiler
from calib.backends.tvm.cpu import NAMES, find_cpu
from calib.backends.tvm.profile import peaks
from calib.backends.tvm.profile.measure import Limits
from calib.backends.tvm.profile.table import KernelTime, Profile, Roofline
from calib.backends.tvm.profile.trace import Step
from calib.errors import OptionError
from tests.graphs import normal, parse, small_resnet

X = normal(2, 3, 12, 12)


def opened(model, x):
    return calib.quantize(model, calib.calibrate(model, x, formats="w8a8"), "tvm").open()


@pytest.fixture(scope="module")
def run():
    with opened(small_resnet(), X) as runner:
        yield runner


def rooflines(run, x):
    return {kernel.name: kernel.roofline for kernel in run.profile([x], runs=1)}


def test_a_profile_names_each_layer_in_order_without_compiling_it_again(run, monkeypatch):
    monkeypatch.delattr(compiler, "lowered_module")
    profile = run.profile([X], runs=3)
    names, milliseconds = zip(*profile, strict=True)
    layers = [name for name in names if name in ("refuse_nan", "stem", "inner", "outer", "head")]
    assert layers == ["refuse_nan", "stem", "inner", "outer", "head"]
    assert any("pool" in name for name in names)
    assert min(milliseconds) > 0
    assert all(kernel.roofline.milliseconds > 0 for kernel in profile)


@pytest.mark.parametrize("batch", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_work_is_counted_at_the_shapes_given(run, batch):
    found = rooflines(run, normal(batch, 3, 12, 12))
    assert found["inner"].multiply_adds == batch * 6 * 6 * 8 * 8 * 9
    assert found["inner"].products == "int8"
    assert found["head"].multiply_adds == batch * 8 * 10
    assert found["refuse_nan"].multiply_adds == 0
    assert found["refuse_nan"].limit == "memory"
    assert found["refuse_nan"].bytes == pytest.approx(batch * X[0].nbytes, abs=64)


@pytest.mark.slow
@pytest.mark.skipif(find_cpu().name != "avx2", reason="the choice of Winograd depends on the CPU")
def test_winograd_is_held_to_the_fewer_products_that_it_needs():
    model = parse(
        "(float[1, 64, 24, 24] x) => (float[1, 64, 24, 24] y)"
        "{ [conv] y = Conv<pads = [1, 1, 1, 1]>(x, w) }",
        w=(64, 64, 3, 3),
    )
    with opened(model, x := normal(1, 64, 24, 24)) as run:
        roofline = rooflines(run, x)["conv"]
    assert (roofline.products, roofline.multiply_adds) == ("int16", 6 * 6 * 36 * 64 * 64)


@pytest.mark.slow
def test_only_the_rows_taken_from_a_table_count_as_read():
    model = parse(
        "(int64[1, 4] x) => (float[1, 4, 8] y) { a = Gather(table, x) y = MatMul(a, w) }",
        table=(4000, 32),
        w=(32, 8),
    )
    with opened(model, x := np.array([[1, 2, 3, 4]])) as run:
        assert sum(each.bytes for each in rooflines(run, x).values()) < 4000 * 32 / 10


@pytest.mark.parametrize("runs", [0, 1.5])
def test_runs_must_be_a_count(run, runs):
    with pytest.raises(OptionError, match="runs must be"):
        run.profile([X], runs=runs)


def test_weights_come_from_as_far_as_all_of_them_reach():
    steps = [Step("layer", 1, {"int8": 10**6}, 2**20, {at: 2**19}) for at in range(512)]
    limits = Limits(steps)
    assert list(limits.bandwidths) == [2**20, 2**28]
    limits.rates, limits.bandwidths = {"int8": 1e9}, {2**20: 2**20 * 1e3, 2**28: 2**19 * 250}
    assert limits.roofline(steps[0]) == pytest.approx(Roofline(10**6, 2**20, "int8", 1, 4))


def test_the_table_starts_with_the_largest_distance_and_ends_with_the_total():
    near = KernelTime("near", 5.0, Roofline(9_000_000, 10_000, "int8", 4.0, 0.1))
    far = KernelTime("far", 4.0, Roofline(0, 2_000_000, "", 0.0, 1.0))
    profile = pickle.loads(pickle.dumps(Profile([near, far], between_ms=1.0)))
    assert dict(profile) == {"near": 5.0, "far": 4.0}
    assert (profile[0].share, profile.share) == (0.8, 0.5)
    assert str(profile).splitlines() == [
        "Lost ms      ms  Roofline  Share   Limit  MMAC    MB  Kernel",
        "  3.000   4.000     1.000    25%  memory  0.00  2.00  far",
        "  1.000   5.000     4.000    80%    int8  9.00  0.01  near",
        "  1.000   1.000     0.000     0%                      (between kernels)",
        "  5.000  10.000     5.000    50%                      (total)",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in NAMES if find_cpu(name).runs_here])
def test_no_probe_is_optimised_away(target):
    """The limits are beyond any core, so a busy machine cannot fail this."""
    cpu = find_cpu(target)
    for product in ("int8", "short int8", "int16", "float32"):
        assert 0 < peaks.multiply_adds_per_second(product, cpu, threads=1) < 1.5e12
    assert 0 < peaks.bytes_per_second(2**20, cpu, threads=1) < 1e12
