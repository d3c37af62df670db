"""Embedding tables, and the output layers that are tied to them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.graph.editing import operator
from calib.graph.rules import Layer

# A smaller or narrower constant holds settings or offsets, and its scales would outweigh the
# saving.
_FEWEST_VALUES, _NARROWEST = 4096, 16
_ROWS_SAMPLED, _ROWS_AT_ONCE = 64, 512
_SAME = 1e-5  # The relative difference that float32 arithmetic may leave.


@dataclass(frozen=True)
class Table:
    """A Gather of rows from a large constant matrix."""

    node: ir.Node
    source: ir.Value
    tensor: ir.TensorProtocol

    @property
    def weights(self) -> np.ndarray:
        return self.tensor.numpy()

    def gains_over(self, layer: Layer) -> np.ndarray | None:
        """The per-column factors that turn a tied layer's matrix into the table; `None` if all 1.

        Refinement rescales the layer's inputs, and leaves the table as it was.
        """
        return _gains(self.weights, by_output(layer))

    def tied_layer(self, layers: Iterable[Layer]) -> Layer | None:
        """The layer that shares the table's weights, found by value since exporters copy them."""
        shape = self.tensor.shape.numpy()
        alike = (x for x in layers if x.shape == (shape[::-1] if x.channel_axis else shape))
        return next((x for x in alike if _differ_by_gains(self.weights, by_output(x))), None)


def as_table(node: ir.Node) -> Table | None:
    """The node as a table, if it is one."""
    if operator(node) != "Gather" or (source := node.inputs[0]) is None:
        return None
    tensor = source.const_value
    if tensor is None or len(tensor.shape) != 2 or tensor.dtype != ir.DataType.FLOAT:
        return None
    is_large = tensor.size >= _FEWEST_VALUES and tensor.shape.numpy()[1] >= _NARROWEST
    picks_rows = node.attributes.get_int("axis", 0) in (0, -2)
    return Table(node, source, tensor) if is_large and picks_rows else None


def by_output(layer: Layer) -> np.ndarray:
    """A dense layer's weights with a row for each output, as a table has one for each token."""
    return layer.weights.T if layer.channel_axis else layer.weights


def _gains(table: np.ndarray, matrix: np.ndarray) -> np.ndarray | None:
    step = max(len(table) // _ROWS_SAMPLED, 1)
    own, other = (x[::step].astype(np.float64) for x in (table, matrix))
    power = np.square(other).sum(axis=0)
    with np.errstate(invalid="ignore"):
        gains = np.divide((own * other).sum(axis=0), power, np.ones_like(power), where=power > 0)
    return None if np.allclose(gains, 1, _SAME / 10, 0) else gains.astype(np.float32)


def _differ_by_gains(table: np.ndarray, matrix: np.ndarray) -> bool:
    gains = _gains(table, matrix)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        own, other = (x[start : start + _ROWS_AT_ONCE] for x in (table, matrix))
        if not np.allclose(other if gains is None else other * gains, own, _SAME, 0):
            return False
    return True
