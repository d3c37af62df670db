from dataclasses import replace

import numpy as np
import pytest

from calib.backends.tvm.kernels.direct import build_direct, weight_matrices
from calib.backends.tvm.kernels.instructions import PAIRED_DOT
from calib.backends.tvm.kernels.pairing import PairedPanels
from tests.backends.tvm.kernels.reference import assert_exact, random_layer


def layer_with_heavy_weights():
    layer = random_layer((1, 1, 12, 160), 32)
    weights = layer.weights.copy()
    weights[3, 16:32] = 127  # No order is safe.
    weights[20, 144:160] = -128
    weights[5, 48:64, 0, 0] = [127] * 8 + [1] * 8  # Safe only when large meets small.
    weights[6, 64:80, 0, 0] = [65, 64] + [0] * 14  # One too many.
    return replace(layer, weights=weights)


@pytest.mark.parametrize("inputs", [None, 255], ids=["random", "largest"])
def test_pairs_never_saturate(avx2, inputs):
    layer = layer_with_heavy_weights()
    panels = PairedPanels(weight_matrices(layer, PAIRED_DOT.width), PAIRED_DOT)
    assert panels.pays
    x = inputs and np.full(layer.input_shape, inputs, np.uint8)
    assert_exact(build_direct(layer, panels), avx2, layer, x)


def test_pairing_is_declined_when_most_blocks_would_run_twice():
    assert not PairedPanels(np.full((1, 16, 160), 65, np.int8), PAIRED_DOT).pays
    assert PairedPanels(np.full((1, 16, 160), 64, np.int8), PAIRED_DOT).pays
