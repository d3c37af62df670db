"""Compilers and runtimes, behind one small interface."""

from importlib import import_module
from typing import Any

from calib.backends.base import Backend
from calib.errors import OptionError

_CLASSES = {
    "onnxruntime": ("calib.backends.onnxruntime", "OnnxRuntimeBackend"),
    "openvino": ("calib.backends.openvino", "OpenVinoBackend"),
    "relay": ("calib.backends.relay", "RelayBackend"),
    "tensorrt": ("calib.backends.tensorrt", "TensorRTBackend"),
    "tvm": ("calib.backends.tvm", "TvmBackend"),
}
BACKEND_NAMES = tuple(_CLASSES)


def backend(name: str | Backend, **options: Any) -> Backend:
    """A backend by name. Every one takes a `label`, which names its rows in a report."""
    if isinstance(name, Backend):
        return type(name)(**{**name.options, **options}) if options else name
    if name not in _CLASSES:
        raise OptionError(f"unknown backend {name!r}; choose from {', '.join(BACKEND_NAMES)}")
    module, class_name = _CLASSES[name]
    try:
        return getattr(import_module(module), class_name)(**options)
    except TypeError as error:
        raise OptionError(f"the backend {name} cannot take {options}: {error}") from error
