import numpy as np
import pytest

from calib.data.conform import conform_inputs
from calib.errors import DataError
from tests.data.helpers import ramp, spec


def test_what_fits_is_not_copied():
    x = ramp(2, 3)
    assert conform_inputs([x], [spec("x", "N", 3)])[0] is x


def test_names_decide_the_order():
    a, b = conform_inputs({"b": [2.0], "a": [1.0]}, [spec("a", 1), spec("b", 1)])
    assert (a.item(), b.item()) == (1, 2)


def test_results_are_contiguous_and_scalars_stay_scalars():
    x, scale = conform_inputs([ramp(2, 3).T, 0.5], [spec("x", 3, 2), spec("scale")])
    assert x.flags.c_contiguous
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert scale.shape == ()


@pytest.mark.parametrize(
    ("values", "given", "wanted"),
    [
        ([0.5, -np.inf], "float64", "float32"),
        ([7, -1], "int32", "int64"),
        ([7, -1], "int64", "int32"),
        ([3, 255], "uint8", "float32"),
        ([3.0, 4.0], "float32", "int64"),
        ([0, 1], "int64", "bool"),
    ],
)
def test_types_are_converted(values, given, wanted):
    [x] = conform_inputs([np.array(values, given)], [spec("x", 2, dtype=wanted)])
    assert x.dtype == wanted
    assert x.tolist() == values


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (0.5, "int64"),
        (np.nan, "int64"),
        (2**40, "int32"),
        (-1, "uint8"),
        (2, "bool"),
        (1e6, "float16"),
        (1j, "float32"),
        ("1", "float32"),
    ],
)
def test_lossy_conversions_are_refused(value, wanted):
    with pytest.raises(DataError, match=f"'x'.*{wanted}"):
        conform_inputs([np.array([value])], [spec("x", 1, dtype=wanted)])


@pytest.mark.parametrize(
    ("given", "wanted", "cause"),
    [
        ((2, 8, 8, 3), ("N", 3, 8, 8), r"looks channels-last.*\(0, 3, 1, 2\)"),
        ((2, 3, 8, 8), ("N", 8, 8, 3), r"looks channels-first.*\(0, 2, 3, 1\)"),
        ((3, 8, 8), ("N", 3, 8, 8), "batch axis seems to be missing"),
        ((2, 8, 8), ("N", 1, 8, 8), "channel axis seems to be missing"),
        ((1, 2, 4), ("N", 4), "axis too many"),
        ((2, 4), (1, 4), "fixed at 1"),
        ((2, 5), ("N", 4), r"got float32\[2, 5\], but the model expects float32\[N, 4\]"),
    ],
)
def test_a_wrong_shape_is_diagnosed(given, wanted, cause):
    with pytest.raises(DataError, match=f"'image'.*{cause}"):
        conform_inputs([ramp(*given)], [spec("image", *wanted)])


def test_a_missing_input_is_named():
    specs = [spec("ids", 1), spec("mask", 1)]
    with pytest.raises(DataError, match="'mask' is missing"):
        conform_inputs([ramp(1)], specs)
    with pytest.raises(DataError, match=r"'mask'.*such as 'masks'"):
        conform_inputs({"ids": ramp(1), "masks": ramp(1)}, specs)
