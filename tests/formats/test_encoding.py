import pickle

import numpy as np
import pytest

import calib
from calib.formats import Encoding, Format, QParams
from calib.formats.format import INT8, INT8_WEIGHTS, PAIRED_WEIGHTS


@pytest.mark.parametrize(
    ("low", "high", "scheme", "scale", "zero_point", "dtype"),
    [
        (-1, 3, "asymmetric", 4 / 255, 64, np.uint8),
        (2, 3, "asymmetric", 3 / 255, 0, np.uint8),
        (-3, -2, "asymmetric", 3 / 255, 255, np.uint8),
        (-5, 3, "symmetric", 5 / 127, 0, np.int8),
        (0, 0, "symmetric", 1 / 127, 0, np.int8),
        (-3.4e38, 3.4e38, "asymmetric", 6.8e38 / 255, 128, np.uint8),
    ],
)
def test_a_range_is_covered(low, high, scheme, scale, zero_point, dtype):
    got = Encoding.covering(INT8.under(scheme), low, high)
    assert (got.scale, got.zero_point, got.dtype) == (np.float32(scale), zero_point, dtype)


def test_an_unknown_scheme_lists_the_choices():
    with pytest.raises(calib.OptionError, match="asymmetric, symmetric"):
        INT8.under("affine")


def test_the_unsigned_form_holds_the_same_numbers():
    signed = Encoding.covering(INT8, -1, 1)
    assert signed.unsigned() == QParams(signed.scale, 128, np.uint8)
    assert signed.unsigned().limits == signed.limits


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_restoring_is_within_half_a_step_and_clips_beyond_the_range(dtype):
    encoding = Encoding.covering(Format(dtype).under("asymmetric"), -1, 3)
    x = np.linspace(-2, 4, 1001, dtype=np.float32)
    error = encoding.restore(encoding.round(x)) - x.clip(*encoding.limits)
    assert np.abs(error).max() <= 0.51 * 4 / (2 ** (8 * np.dtype(dtype).itemsize) - 1)


def test_weights_round_per_channel_and_halves_go_to_even():
    weights = np.float32([[127, 0.5, 1.5, 2.5, -0.5], [-254, 1, 3, 5, 7], [0, 0, 0, 0, 0]]).T
    encoding = Encoding.of_weights(INT8_WEIGHTS, weights, axis=1)
    assert encoding.scale.tolist() == [1, 2, 2]
    assert encoding.round(weights).T.tolist() == [[127, 0, 2, 2, 0], [-127, 0, 2, 2, 4], [0] * 5]
    assert Encoding.of_weights(INT8, weights, axis=1).scale == 2


def test_paired_weights_sum_to_at_most_128():
    weights = np.random.default_rng(0).uniform(-1, 1, (64, 8)).astype(np.float32)
    integers = Encoding.of_weights(PAIRED_WEIGHTS, weights, axis=1).round(weights).astype(int)
    assert np.abs(integers[::2] + integers[1::2]).max() == 128


def test_encodings_are_plain_values():
    weights = Encoding.of_weights(INT8_WEIGHTS, np.eye(3, dtype=np.float32), axis=0)
    for encoding in (weights, QParams(0.5, 3, np.uint8)):
        assert len({encoding, pickle.loads(pickle.dumps(encoding)), encoding.unsigned()}) == (
            2 if encoding is weights else 1
        )
