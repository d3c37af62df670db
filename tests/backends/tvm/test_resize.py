"""Resize gives what ONNX Runtime does, also where the scale does not give a whole size."""

import numpy as np
import pytest

from tests.backends.tvm.graphs import Graph

COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"


@pytest.fixture
def g(tmp_path):
    return Graph(tmp_path, opset=19)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_fractional_scales_in_every_system_of_coordinates(g, mode):
    x, scales = g.input(1, 2, 5, 7), np.float32([1, 1, 1.5, 0.6])
    systems = [{"coordinate_transformation_mode": each} for each in COORDINATES.split()]
    g.check(*(g("Resize", x, "", scales, mode=mode, **system) for system in systems))


def test_sizes_for_some_axes_with_each_rounding(g):
    x, roundings = g.input(1, 2, 4, 6), ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    g.check(*(g("Resize", x, "", "", [3, 9], axes=[3, 2], nearest_mode=r) for r in roundings))


def test_antialiasing(g):
    x, options = g.input(1, 2, 9, 8), {"antialias": 1, "exclude_outside": 1}
    modes = ("linear", "cubic")
    g.check(*(g("Resize", x, "", "", [1, 2, 4, 3], mode=mode, **options) for mode in modes))
