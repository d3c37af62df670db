"""4-bit blocks and 8-bit floats."""

import numpy as np
import pytest

import calib
from calib.formats import Encoding, Format, Stored
from calib.formats.format import E4M3, W4, layer_format
from tests.graphs import normal


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_each_block_is_as_fine_as_its_own_weights_allow(axis, positive):
    """The last block is short, and each is ten times as large as the one before."""
    sizes = 10.0 ** (np.arange(70) // 32)
    rows = (normal(300, 70) * sizes).astype("float32")
    weights = rows.T if axis else rows
    format = Format("int4", block_size=32, positive_scales=positive)
    encoding, integers = Stored.nearest(Encoding.of_weights(format, weights, axis), weights)
    assert encoding.scale.shape == ((3, 300) if axis else (300, 3))
    assert (integers.min(), integers.max()) == (-8, 7)
    assert (encoding.scale > 0).all() == positive
    errors = encoding.restore(integers) - weights
    assert 0.05 < ((errors.T if axis else errors) / sizes).std() < 0.1


def test_rounding_a_few_rows_at_a_time_changes_nothing():
    weights = normal(600, 520)
    for format in (W4.weights, Format("int8", per_channel=True), Format("int8")):
        for axis in (0, 1):
            encoding = Encoding.of_weights(format, weights, axis)
            assert (Stored.nearest(encoding, weights).integers == encoding.round(weights)).all()


def test_a_block_of_zeros_stays_zero():
    weights = np.zeros((2, 64), np.float32)
    encoding = Encoding.of_weights(W4.weights, weights, 0)
    assert encoding.scale.all()
    assert not encoding.restore(encoding.round(weights)).any()


def test_e4m3_rounds_to_three_bits_of_mantissa_and_saturates():
    encoding = Encoding.covering(E4M3, -448, 100)
    values = np.float32([17, 19, 21.5, 2**-9, 2**-11, 470, -1e9, np.inf])
    restored = encoding.restore(encoding.round(values))
    assert restored.tolist() == [16, 20, 22, 2**-9, 0, 448, -448, 448]


def test_a_name_may_give_the_block_size():
    assert layer_format("w4a8:128").weights.block_size == 128
    assert layer_format("w4:32") is layer_format("w4") is W4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((f"w4:{size}", "must be one of 16, 32, 64, 128, 256") for size in (48, 0, -32, "", "x")),
        ("w8:32", "only w4a8 and w4 have a block size"),
        ("int4", "unknown format 'int4'; choose from .*w4a8, w4, fp8"),
        (4, "unknown format 4"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(calib.OptionError, match=message):
        layer_format(name)
