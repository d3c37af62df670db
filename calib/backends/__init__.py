"""Compilers and runtimes, behind one small interface."""

from typing import Any

from calib.backends.base import Backend
from calib.errors import BackendUnavailableError, CalibError, OptionError
from calib.registry import Registry

BACKENDS = Registry[Backend](
    "calib.backends",
    Backend,
    {
        "onnxruntime": "calib.backends.onnxruntime:OnnxRuntimeBackend",
        "openvino": "calib.backends.openvino:OpenVinoBackend",
        "relay": "calib.backends.relay:RelayBackend",
        "tensorrt": "calib.backends.tensorrt:TensorRTBackend",
        "tvm": "calib.backends.tvm:TvmBackend",
    },
    error=BackendUnavailableError,
)
BACKEND_NAMES = BACKENDS.built_in


def backend(name: str | Backend, **options: Any) -> Backend:
    """A backend by name. Every one takes a `label`, which names its rows in a report."""
    if isinstance(name, Backend):
        return type(name)(**{**name.options, **options}) if options else name
    kind = BACKENDS.find(name) if isinstance(name, str) else None
    if kind is None:
        raise OptionError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    # Under an inherited name, a plugin's rows would pass for another backend's.
    if getattr(kind, "name", None) != name or not hasattr(kind, "module"):
        raise BackendUnavailableError(
            f"the plugin {name!r} is broken: {kind.__name__} must set name = {name!r}, and module"
        )
    try:
        return kind(**options)
    except CalibError:
        raise
    except TypeError as error:
        raise OptionError(f"the backend {name} cannot take {options}: {error}") from error
    except Exception as error:  # A plugin may raise anything.
        raise BackendUnavailableError(f"the backend {name} cannot start: {error!r}") from error
