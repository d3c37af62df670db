"""Finding a backend by its name."""

from collections.abc import Sequence
from typing import Any

from calib.errors import BackendUnavailableError, CalibError, OptionError
from calib.interface.base import Backend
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


def check_target(backends: Sequence[Backend], target: str | None) -> None:
    """Refuse a target that means nothing to any of these backends."""
    if target is None or any(backend.knows(target) for backend in backends):
        return
    known = dict.fromkeys(name for backend in backends for name in backend.targets or ())
    remedy = f"choose from {', '.join(known)}" if known else "leave it out"
    names = " or ".join(dict.fromkeys(backend.name for backend in backends))
    raise OptionError(f"unknown target {target!r} for {names}; {remedy}")
