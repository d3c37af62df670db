"""What a rewrite needs to know of a node. If that is not known, `UnsupportedError` is raised."""

from typing import Any

import numpy as np
import onnx_ir as ir


class UnsupportedError(Exception):
    """Why a node cannot be built. `apply_rules` adds the backend, the operator and the node."""


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value, with a list for several."""
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


def array_of(value: ir.Value | None) -> np.ndarray | None:
    """The array of an initializer or of a Constant node."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def known(node: ir.Node, index: int, default: Any = None) -> Any:
    """The array of an input that must be constant, or `default` if the input is left out."""
    if index >= len(node.inputs) or (value := node.inputs[index]) is None:
        return default
    array = array_of(value)
    if array is None:
        raise UnsupportedError(f"its input {value.name!r} is not constant")
    return array


def rank(value: ir.Value | None) -> int:
    assert value is not None
    if value.shape is None:
        raise UnsupportedError(f"the number of axes of {value.name!r} is not fixed")
    return len(value.shape)


def length(value: ir.Value | None, axis: int) -> int:
    """The size of an axis that must be fixed."""
    assert value is not None
    size = None if value.shape is None else value.shape[axis]
    if not isinstance(size, int):
        raise UnsupportedError(f"axis {axis} of {value.name!r} has no fixed size")
    return size


def is_not_float32(node: ir.Node) -> bool:
    return node.outputs[0].dtype != ir.DataType.FLOAT
