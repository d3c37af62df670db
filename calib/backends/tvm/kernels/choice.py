"""Which variant a convolution gets: the one that tuning chose, or else the cheapest by estimate."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.variants import variants
from calib.backends.tvm.sizes import usual

_CHOICE = "calib.choice"  # The attribute of a kernel's PrimFunc.


class Choice(NamedTuple):
    form: str  # Layers of one form are tuned together, so that they still share one function.
    others: Sequence[str]  # The variants that it could have instead, cheapest first.


def build_chosen(layer: Layer, cpu: Cpu) -> Kernel:
    found = variants(layer, cpu)
    form = _form(layer, [variant.name for variant in found])
    found.sort(key=lambda variant: variant.name != cpu.choices.get(form))
    built = ((at, variant.build()) for at, variant in enumerate(found))
    at, kernel = next((at, kernel) for at, kernel in built if kernel is not None)
    choice = Choice(form, [variant.name for variant in found[at + 1 :]])
    return kernel._replace(function=kernel.function.with_attr(_CHOICE, json.dumps(choice)))


def choice_of(function: Any) -> Choice | None:
    text = function.attrs.get(_CHOICE)
    return None if text is None else Choice(*json.loads(str(text)))


def _form(layer: Layer, names: Sequence[str]) -> str:
    shapes = tuple(map(usual, layer.input_shape)), layer.weights.shape
    window = layer.strides, layer.pads, layer.dilations, layer.groups
    types = element_type(layer.input_grid), layer.weights.dtype, element_type(layer.output_grid)
    return " ".join(map(str, (*shapes, *window, *types, layer.activation, sorted(names))))
