"""What a backend can run in integers, as data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from calib.formats.format import INT8, W8A8, Format, LayerFormat
from calib.graph.operators import Role, operators_in
from calib.graph.rules import Layer

LAYERS = frozenset({"Conv", "Gemm", "MatMul"})
BRIDGES = operators_in(Role.MOVE, Role.SELECT, Role.COMBINE)
ATTENTION = "Attention"  # As a kernel's operator: the two MatMuls around a Softmax.
Bias = Literal["float", "int32", "row"]


@dataclass(frozen=True)
class Kernel:
    """One row of a `Placement`: the backend runs this operator in this format.

    Attributes:
        operator: Its name in ONNX, or `"Attention"` for the two MatMuls around a Softmax.
        format: The formats of its weights and input.
        weights: How the kernel stores the weights, if not as `format` says.
        where: Which layers it takes, if not all.
        spatial_axes: The most that a convolution may have.
        bias: `"int32"` at the product of the two scales, `"float"`, or a float `"row"`.
        rounds_output: It can only write integers, so every reader sees the rounded value.
        fused: The kernel before it does its work, so nothing is rounded between the two.
        cost: The time of a multiply-add, as a share of that in the backend's float kernel.
        conversion: The time, in float multiply-adds, of each value that comes from a float
            operator or goes to one.
    """

    operator: str
    format: LayerFormat = W8A8
    weights: Format | None = None
    where: Callable[[Layer], bool] | None = None
    spatial_axes: int = 2
    bias: Bias = "float"
    rounds_output: bool = False
    fused: bool = False
    cost: float = 0.5
    conversion: float = 0.0

    @property
    def weight_format(self) -> Format | None:
        return self.weights or self.format.weights

    def takes(self, layer: Layer) -> bool:
        fits = layer.node.op_type == self.operator and layer.spatial_axes <= self.spatial_axes
        return fits and (self.where is None or self.where(layer))


def kernels(operators: Iterable[str], **settings: Any) -> tuple[Kernel, ...]:
    """One row for each operator, all alike."""
    return tuple(Kernel(name, **settings) for name in sorted(operators))


@dataclass(frozen=True)
class Placement:
    """A backend's kernels, and how its Q/DQ file is written."""

    # The next five fields are shorthand for `w8a8` rows.
    layers: frozenset[str] = LAYERS
    spatial_axes: int = 2
    bridges: frozenset[str] = BRIDGES  # Pass-through operators, kept in 8 bits between layers.
    per_tensor_weights: frozenset[str] = frozenset()
    integer_bias: bool = False
    # Rows written in full. They come first, and for each format the first row that fits is used.
    kernels: tuple[Kernel, ...] = ()
    # Whether activations are int8, which needs the symmetric scheme, and not uint8.
    signed_activations: bool = False
    # Whether weights stay float in the file, behind a Q/DQ pair of their own.
    float_weights: bool = False
    # The formats, besides float, in which it can keep an embedding table.
    tables: tuple[LayerFormat, ...] = ()
    # Formats that users may expect but the backend lacks, each with the reason.
    lacks: tuple[tuple[str, str], ...] = ()

    @cached_property
    def rows(self) -> tuple[Kernel, ...]:
        bias = "int32" if self.integer_bias else "float"
        layers = (
            replace(row, weights=INT8) if row.operator in self.per_tensor_weights else row
            for row in kernels(self.layers, spatial_axes=self.spatial_axes, bias=bias)
        )
        return (*self.kernels, *layers, *kernels(self.bridges))

    def kernel(self, operator: str) -> Kernel | None:
        """The first row of an operator."""
        return next((row for row in self.rows if row.operator == operator), None)

    def kernels_for(self, layer: Layer) -> dict[str, Kernel]:
        """The row that would run the layer, by the name of each format that it can have."""
        found: dict[str, Kernel] = {}
        for row in self.rows:
            if row.takes(layer):
                found.setdefault(row.format.name, row)
        return found
