"""The errors and warnings that calib raises about its input."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral


class CalibError(Exception):
    """Base of every error caused by input. Its message is meant to be shown as it is."""


class DataError(CalibError):
    """The data cannot be read, or does not fit the model."""


class ModelError(CalibError):
    """The model cannot be loaded, run or quantized."""


class CalibrationError(CalibError):
    """A calibration is damaged, or does not belong to this model."""


class OptionError(CalibError, ValueError):
    """An argument has a value that makes no sense."""


class BackendError(CalibError):
    """A backend could not build or run the model."""


class BackendUnavailableError(BackendError):
    """A backend is not installed, or cannot run on this machine."""


class CalibWarning(UserWarning):
    """The result is usable, but probably not what was meant."""


def check_count(name: str, value: object, least: int = 1, *, optional: bool = False) -> None:
    if optional and value is None:
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}")


def nearest(name: str, known: Iterable[str]) -> str:
    """The known names most like `name`, quoted for an error message."""
    return ", ".join(map(repr, get_close_matches(name, list(known), n=3, cutoff=0)))


def how_to_install(extra: str) -> str:
    """The remedy for a missing extra. calib is in no index, so its name alone would not do."""
    return (
        f'run pip install ".[{extra}]" in calib\'s folder '
        f'(from a wheel: "FILE.whl[{extra}]"; from git: "calib[{extra}] @ git+URL")'
    )
