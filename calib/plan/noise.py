"""The noise that each layer adds to the model's output, and so what a plan will lose."""

import math
from collections.abc import Mapping

from calib.formats.format import NAMED_FORMATS, W4, W8, W8A8
from calib.plan.placement import Kernel
from calib.plan.plan import Plan

# By layer or table, then by format or one of the keys below: the error's power over the signal's at
# the worst output, when only this layer is quantized.
Noise = Mapping[str, Mapping[str, float]]
SYMMETRIC = f"{W8A8.name} symmetric"
ROUNDED_OUTPUT = "output"  # The extra noise of a kernel that must quantize its output.
# A symmetric scale is up to twice as coarse, which is four times the noise, but seldom all of it.
_SYMMETRIC_OUTPUT = 3
# 4-bit and fp8 weights have roughly this many times the noise of 8-bit integers.
_COARSER = 100


def layer_noise(measured: Mapping[str, float], kernel: Kernel | None, scheme: str) -> float:
    """The noise of a layer that runs on this kernel. A plugin's own format counts as `w8a8`."""
    if kernel is None:
        return 0.0
    is_symmetric = scheme == "symmetric"
    usual = measured.get(SYMMETRIC if is_symmetric else W8A8.name, 0.0)
    noise = usual if kernel.format == W8A8 else measured.get(kernel.format.name, usual)
    if kernel.format.on_request and kernel.format.name not in measured:
        noise += _COARSER * measured.get(W8.name, usual)
    if kernel.rounds_output:
        noise += measured.get(ROUNDED_OUTPUT, 0.0) * (_SYMMETRIC_OUTPUT if is_symmetric else 1)
    return noise


def table_noise(measured: Mapping[str, float], format: str) -> float:
    """The noise of a table in this format. One measurement serves for all block sizes."""
    weights = NAMED_FORMATS[format].weights
    return measured.get(W4.name if weights.block_size else W8.name, 0.0) if weights else 0.0


def predicted_noise(plan: Plan, noise: Noise) -> float:
    """The plan's total noise. The layers' errors are nearly independent, so their powers add."""
    layers = (layer_noise(noise.get(k, {}), x.kernel, plan.scheme) for k, x in plan.layers.items())
    tables = (table_noise(noise.get(name, {}), x.format) for name, x in plan.tables.items())
    return math.fsum([*layers, *tables])


def as_noise(sqnr_db: float) -> float:
    return 10 ** (-sqnr_db / 10)


def as_decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf
