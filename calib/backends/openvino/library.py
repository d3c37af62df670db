"""The `openvino` package, with its failures as calib's errors."""

import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from calib.errors import BackendError

_CONVERTER = "openvino.tools.ovc"
_TRACE = re.compile(r"(Exception from|Check .* failed at) src/\S+$|FrontEnd API failed|Summary:")
_PROBE = """<ir_version: 7, opset_import: ["": 13]>
probe (float[4, 64] a) => (float[4, 16] c) <float one = {1}, uint8 zero = {0}> {
    integers = QuantizeLinear(a, one, zero)
    rounded = DequantizeLinear(integers, one, zero)
    weights = DequantizeLinear(b, one)
    c = MatMul(rounded, weights)
}"""


def import_openvino() -> Any:
    """The package, without its model converter, whose import sends a usage event.

    `openvino.convert_model` still works: it is imported when someone asks for it.
    """
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        openvino = import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]
    vars(openvino).setdefault("__getattr__", _converter_on_demand)
    return openvino


def _converter_on_demand(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


@cache
def _core() -> Any:
    core = import_openvino().Core()
    core.add_extension(import_module("openvino.frontend").ConversionExtension("BitShift", _shift))
    return core


def _shift(node: Any) -> Any:
    """Convert BitShift exactly. OpenVINO's importer multiplies or divides in floating point."""
    operators, direction = import_module("openvino.opset15"), node.get_attribute("direction")
    shift = getattr(operators, f"bitwise_{direction.lower()}_shift")
    return shift(node.get_input(0), node.get_input(1)).outputs()


def read_model(source: Path | bytes) -> Any:
    try:
        return _core().read_model(source)
    except Exception as error:  # Its importer's errors share no base class.
        raise BackendError(f"OpenVINO cannot read the model: {_causes(error)}") from error


def compile_model(source: Any, settings: dict[str, Any]) -> Any:
    try:
        return _core().compile_model(source, "CPU", settings)
    except RuntimeError as error:
        raise BackendError(f"OpenVINO cannot build the model: {_causes(error)}") from error


def _causes(error: Exception) -> str:
    """The message, less the lines that only trace the error through OpenVINO's source files."""
    lines = (line.strip("- ") for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not _TRACE.match(line)) or str(error)


@cache
def int8_weights_saturate() -> bool:
    """Whether OpenVINO's uint8 x int8 kernel overflows its 16-bit sums on this CPU."""
    from onnx import numpy_helper, parser

    probe = parser.parse_model(_PROBE)
    probe.graph.initializer.append(numpy_helper.from_array(np.full((64, 16), 127, np.int8), "b"))
    compiled = compile_model(read_model(probe.SerializeToString()), {})
    sums = compiled(np.full((4, 64), 255, np.float32))[0]
    return not np.allclose(sums, 64 * 255 * 127)
