"""What `auto_pad` means once the shapes are known."""

from collections.abc import Sequence

import onnx_ir as ir


def same_pads(node: ir.Node, extents: Sequence[int], kernel: Sequence[int]) -> list[int] | None:
    """The `pads` of a convolution or pooling with SAME_UPPER or SAME_LOWER."""
    auto_pad = node.attributes.get_string("auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME"):
        return None
    strides = node.attributes.get_ints("strides", [1] * len(kernel))
    dilations = node.attributes.get_ints("dilations", [1] * len(kernel))
    totals = [
        max((extent - 1) // stride * stride + (size - 1) * dilation + 1 - extent, 0)
        for extent, size, stride, dilation in zip(extents, kernel, strides, dilations, strict=True)
    ]
    before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before, strict=True)]
