"""The installed TensorRT, and what it can do."""

import logging
from collections import deque
from functools import cache
from importlib import import_module
from typing import Any

from calib.backends.tensorrt.device import DRIVER_REMEDY
from calib.errors import BackendError, BackendUnavailableError, how_to_install

_MODULES = ("tensorrt", "tensorrt_rtx")
_log = logging.getLogger("calib.tensorrt")


class Library:
    """One TensorRT, whose features are detected, since RTX has its own version numbers."""

    def __init__(self, module: Any) -> None:
        self.trt = module
        self.name = module.__name__
        self.version = ".".join(module.__version__.split(".")[:3])
        self.has_calibrators = hasattr(module, "IInt8Calibrator")
        self.has_monitor = hasattr(module, "IProgressMonitor")
        self.has_int64 = hasattr(module.DataType, "INT64")
        self.strongly_typed = not hasattr(module.BuilderFlag, "INT8")
        self.before_10 = self.name == "tensorrt" and int(self.version.split(".")[0]) < 10
        self._errors: deque[str] = deque(maxlen=5)
        self.logger = _logger(module, self._errors)

    def create(self, kind: str) -> Any:
        """A `Builder` or a `Runtime`."""
        self._errors.clear()
        try:
            return getattr(self.trt, kind)(self.logger)
        except TypeError as error:  # How the bindings report a null pointer.
            reason = self.error("start, which takes an NVIDIA GPU and its driver")
            raise BackendUnavailableError(f"{reason}. {DRIVER_REMEDY}") from error

    def error(self, action: str) -> BackendError:
        """The error for a call that failed, with what TensorRT has logged about it."""
        logged = "; ".join(self._errors)
        self._errors.clear()
        return BackendError(f"{self} cannot {action}" + (f": {logged}" if logged else ""))

    def require_calibrators(self) -> None:
        if not self.has_calibrators:
            raise BackendUnavailableError(
                f'{self} has no INT8 calibrators; use route="explicit", or install "tensorrt<11"'
            )

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def load() -> Library:
    """TensorRT, or else TensorRT-RTX."""
    broken = []
    for name in _MODULES:
        try:
            return _library(import_module(name))
        except (ImportError, OSError) as error:
            if not isinstance(error, ModuleNotFoundError) or error.name != name:
                broken.append(f"{name} cannot be imported: {error}")
    raise BackendUnavailableError(
        "; ".join(broken) or f"tensorrt is not installed; {how_to_install('tensorrt')}"
    )


def find() -> Library | None:
    try:
        return load()
    except BackendUnavailableError:
        return None


def installed_version() -> str | None:
    """The version of the installed TensorRT, if it is one that reads calibration caches."""
    library = find()
    return library.version if library and library.has_calibrators else None


@cache
def _library(module: Any) -> Library:
    # TensorRT goes on using the first logger that it was given, so that one has to live.
    return Library(module)


def _logger(trt: Any, errors: deque[str]) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message.strip())
            is_warning = int(severity) == int(trt.ILogger.WARNING)
            _log.log(logging.WARNING if is_warning else logging.DEBUG, "TensorRT: %s", message)

    return Logger()
