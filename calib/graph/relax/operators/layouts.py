"""Relax's layers take their axes in any order, and ONNX's only with the channels first."""

import onnx_ir as ir

from calib.graph.relax.writer import UntranslatableError, Writer

BACK_FROM_LAYER = "calib.back_from_layer"  # Marks a Transpose that the user did not write.


def _standard(layout: str, leading: str) -> str:
    standard = leading + "DHW"[5 - len(layout) :]
    if sorted(standard) != sorted(layout):
        raise UntranslatableError(f"has the packed layout {layout}; give it unpacked")
    return standard


def to_onnx(write: Writer, x: ir.Value, layout: str, leading: str = "NC") -> ir.Value:
    return write.transpose(x, list(map(layout.index, _standard(layout, leading))))


def from_onnx(write: Writer, x: ir.Value, layout: str) -> ir.Value:
    result = write.transpose(x, list(map(_standard(layout, "NC").index, layout)))
    if result is not x and (node := result.producer()) is not None:
        node.meta[BACK_FROM_LAYER] = True
    return result
