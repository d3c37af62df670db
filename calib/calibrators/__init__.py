"""Methods that choose a tensor's range from its statistics."""

from calib.calibrators.base import Calibrator, Range, choose_ranges
from calib.calibrators.entropy import Entropy
from calib.calibrators.extremes import AverageMax, Global, MinMax, MovingAverage
from calib.calibrators.mse import MSE
from calib.calibrators.percentile import Percentile
from calib.errors import OptionError
from calib.registry import Registry

__all__ = [
    "MSE",
    "AverageMax",
    "Calibrator",
    "Entropy",
    "Global",
    "MinMax",
    "MovingAverage",
    "Percentile",
    "Range",
    "as_calibrator",
    "choose_ranges",
]


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


CALIBRATORS = Registry[Calibrator](
    "calib.calibrators",
    Calibrator,
    {
        "average-max": AverageMax,
        "entropy": Entropy,
        "global": Global,
        "min-max": MinMax,
        "moving-average": MovingAverage,
        "mse": MSE,
        "percentile": Percentile,
    },
    fold=_plain,
)
DEFAULT = "mse"


def as_calibrator(choice: Calibrator | str | None) -> Calibrator:
    """A calibrator from itself, or from its name and arguments, as in `"percentile:99.99"`."""
    if isinstance(choice, Calibrator):
        return choice
    if not isinstance(choice, str | None):
        raise OptionError(f"a calibrator is a name or an instance such as MinMax(), not {choice!r}")
    name, _, arguments = (DEFAULT if choice is None else choice).partition(":")
    method = CALIBRATORS.find(name)
    if method is None:
        raise OptionError(f"unknown calibrator {name!r}; choose from {', '.join(CALIBRATORS)}")
    try:
        return method(*(float(number) for number in arguments.split(",") if arguments))
    except OptionError:
        raise
    except Exception as error:  # A plugin may raise anything.
        raise OptionError(f"the calibrator {name} cannot take {arguments!r}: {error}") from error
