"""How each Relax operator is written in ONNX, by its name without `relax.`.

A converter takes the `Writer`, then the operands, then the operator's attributes by name.
"""

from collections.abc import Callable
from typing import Any

from calib.graph.relax.operators import (
    elementwise,
    images,
    indexing,
    layers,
    normalisation,
    reductions,
    shapes,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    name: convert
    for family in (elementwise, images, indexing, layers, normalisation, reductions, shapes)
    for name, convert in family.OPERATORS.items()
}
