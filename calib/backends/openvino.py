"""OpenVINO, on the CPU."""

import sys
import threading
import warnings
from functools import cache
from importlib import import_module, util
from pathlib import Path
from typing import Any

import numpy as np

from calib.backends.base import Backend, Program, Runner
from calib.errors import BackendError, CalibWarning, OptionError
from calib.plan.placement import Placement

_CONVERTER = "openvino.tools.ovc"
_PROBE = """<ir_version: 7, opset_import: ["": 13]>
probe (float[4, 64] a) => (float[4, 16] c) <float one = {1}, uint8 zero = {0}> {
    integers = QuantizeLinear(a, one, zero)
    rounded = DequantizeLinear(integers, one, zero)
    weights = DequantizeLinear(b, one)
    c = MatMul(rounded, weights)
}"""


class OpenVinoBackend(Backend):
    """Standard Q/DQ, which OpenVINO lowers to its integer kernels."""

    name = "openvino"
    module = "openvino"
    extra = "openvino"

    def placement(self, target: str | None) -> Placement:
        for_this_cpu = target is None and util.find_spec(self.module) is not None
        saturates = int8_weights_saturate() if for_this_cpu else target == "avx2"
        return Placement(spatial_axes=3, integer_bias=True, narrow_weights=saturates)

    def open(self, program: Program, threads: int | None) -> Runner:
        is_wide = program.precision == "int8" and program.target not in (None, "avx2")
        if is_wide and int8_weights_saturate():
            warnings.warn(
                "on this CPU, which has no VNNI, OpenVINO's INT8 sums can saturate: "
                "leave the target out",
                CalibWarning,
                stacklevel=3,
            )
        return OpenVinoRunner(program, threads)

    def save(self, program: Program, path: Path) -> None:
        if path.suffix != ".xml":
            raise OptionError(f"OpenVINO's models are named *.xml, not {path.name!r}")
        model = _read(program.graph)
        if _risks_faulty_fusion(model):
            warnings.warn(
                "OpenVINO can miscompute a chain of INT8 dense layers of fixed shape: compile "
                'the saved model with {"SNIPPETS_MODE": "DISABLE"}',
                CalibWarning,
                stacklevel=3,
            )
        import_openvino().save_model(model, path, compress_to_fp16=False)


class OpenVinoRunner(Runner):
    def __init__(self, program: Program, threads: int | None) -> None:
        super().__init__(program.inputs)
        self._program = program  # Its weights may be mapped.
        self._lock = threading.Lock()
        self._request = _compile(_read(program.graph), threads).create_infer_request()

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            if self._request is None:
                raise BackendError("This runner is closed.")
            try:
                return list(self._request.infer(inputs).to_tuple())
            except RuntimeError as error:
                raise BackendError(f"OpenVINO cannot run the model: {error}") from error

    def close(self) -> None:
        self._request = None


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
    return import_openvino().Core()


def _read(source: Path | bytes) -> Any:
    try:
        return _core().read_model(source)
    except Exception as error:  # Its importer's errors share no base class.
        raise BackendError(f"OpenVINO cannot read the model: {error}") from error


def _risks_faulty_fusion(model: Any) -> bool:
    """OpenVINO joins 2-D INT8 layers of fixed shape into one kernel, which can return garbage."""
    nodes = [(node.get_type_name(), node) for node in model.get_ops()]
    shapes = [node.get_output_partial_shape(0) for kind, node in nodes if kind == "MatMul"]
    quantized = any(kind == "FakeQuantize" for kind, _ in nodes)
    return quantized and sum(shape.is_static and len(shape) == 2 for shape in shapes) > 1


def _compile(model: Any, threads: int | None) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # The default is 16 bits where the CPU has them.
        "INFERENCE_NUM_THREADS": threads or 0,
    }
    if _risks_faulty_fusion(model):
        settings["SNIPPETS_MODE"] = "DISABLE"
    try:
        return _core().compile_model(model, "CPU", settings)
    except RuntimeError as error:
        raise BackendError(f"OpenVINO cannot build the model: {error}") from error


@cache
def int8_weights_saturate() -> bool:
    """Whether OpenVINO's uint8 x int8 kernel overflows its 16-bit sums on this CPU."""
    from onnx import numpy_helper, parser

    probe = parser.parse_model(_PROBE)
    probe.graph.initializer.append(numpy_helper.from_array(np.full((64, 16), 127, np.int8), "b"))
    sums = _compile(_read(probe.SerializeToString()), 1)(np.full((4, 64), 255, np.float32))[0]
    return not np.allclose(sums, 64 * 255 * 127)
