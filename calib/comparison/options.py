"""Checking what `compare` was asked for, before any work is done."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real

from calib.backends.tvm.own_module import OwnModule, row
from calib.comparison import eager
from calib.comparison.tasks import Task
from calib.data.batch import batch_dimension
from calib.errors import BackendUnavailableError, CalibWarning, OptionError
from calib.graph.relax import is_relax
from calib.interface.base import Backend
from calib.interface.lookup import BACKENDS, backend
from calib.signature import TensorSpec


def choose_backends(asked: str | Backend | Sequence[str | Backend] | None) -> list[Backend]:
    """The backends asked for, or else all that are installed."""
    if asked is None:
        return list(filter(None, map(_if_usable, BACKENDS)))
    listed = [asked] if isinstance(asked, str | Backend) else asked
    chosen = [row(each) if is_relax(each) else backend(each) for each in listed]
    if not chosen:
        raise OptionError("backends is empty; leave it out to compare all that are installed")
    labels = [eager.LABEL, *(each.label for each in chosen)]
    for label in labels:
        if labels.count(label) > 1:
            raise OptionError(f"two backends are labelled {label!r}; give one another label")
    return chosen


def choose_precisions(asked: str | Sequence[str] | None, backends: Sequence[Backend]) -> list[str]:
    """The precisions asked for, or else all that these backends have, widest first."""
    known = list(dict.fromkeys(name for each in backends for name in each.precisions))
    if asked is None:
        return known
    names = [asked] if isinstance(asked, str) else list(asked)
    if not names or not set(names) <= set(known):
        raise OptionError(f"precisions must be one or more of {', '.join(known)}, not {asked!r}")
    return [name for name in known if name in names]


def has_row(candidate: Backend, precision: str, is_asked_for: bool) -> bool:
    """A precision that is asked for gets a row, if only to say why it did not run."""
    if is_asked_for and not isinstance(candidate, OwnModule):
        return True
    # FP16 cannot be simulated.
    return precision in candidate.precisions and (precision != "fp16" or _is_usable(candidate))


def batch_size_of_modules(backends: Sequence[Backend], inputs: Sequence[TensorSpec]) -> int | None:
    """Where the model takes any batch, the one that a module among the backends was made for."""
    sizes = (each.batch_size for each in backends if isinstance(each, OwnModule))
    return next(filter(None, sizes), None) if isinstance(batch_dimension(inputs), str) else None


def check_gate(
    max_drop: float | None, metric: object, min_sqnr_db: float | None, task: Task | None = None
) -> None:
    if metric is not None and not callable(metric):
        raise OptionError(f"metric must be a function of (outputs, labels), not {metric!r}")
    if max_drop is not None and not (_is_finite(max_drop) and max_drop >= 0):
        raise OptionError(f"max_drop must be a number, 0 or more, not {max_drop!r}")
    is_fraction = metric is None and (task is None or task.name == "classification")
    if is_fraction and max_drop is not None and max_drop > 1:
        raise OptionError(f"max_drop is a fraction, so one point is 0.01; it cannot be {max_drop}")
    if min_sqnr_db is not None and not _is_finite(min_sqnr_db):
        raise OptionError(f"min_sqnr_db must be a finite number, not {min_sqnr_db!r}")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (_is_finite(timeout) and timeout > 0):
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}")


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _if_usable(name: str) -> Backend | None:
    try:
        candidate = backend(name)
        return candidate if _is_usable(candidate) else None
    except Exception as error:  # Nobody asked for this plugin, so its fault stops nothing.
        warnings.warn(f"the backend {name} is left out: {error}", CalibWarning, stacklevel=2)
        return None


def _is_usable(candidate: Backend) -> bool:
    with suppress(BackendUnavailableError):
        candidate.require()
        return True
    return False
