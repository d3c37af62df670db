"""What a sweep varies, checked before any work is done."""

import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from calib.calibration.goal import Goal, as_goal
from calib.calibration.native import as_native
from calib.calibrators import DEFAULT, Calibrator, as_calibrator
from calib.comparison.options import choose_backends
from calib.errors import OptionError, check_count
from calib.formats.format import SCHEMES
from calib.graph import Model, torch_export
from calib.graph.relax import is_relax
from calib.graph.torch_program import is_program
from calib.interface import lookup
from calib.interface.base import Backend
from calib.plan.plan import Formats
from calib.refine import Refine, Refinement, as_passes

_Item = TypeVar("_Item")

MAX_TRIALS = 100_000


class Source(NamedTuple):
    model: Any
    calibration_data: Any
    data: Any


@dataclass(frozen=True, eq=False)
class Method:
    """A calibrator, and what the user called it."""

    name: str
    calibrator: Calibrator


@dataclass(frozen=True, eq=False)
class Recovery:
    """Refinement passes, and what the user called them."""

    name: str
    passes: tuple[Refinement, ...]


@dataclass(frozen=True, eq=False)
class Request:
    """Formats and an SQNR target, as `calibrate` takes them."""

    formats: Formats | None
    min_sqnr_db: float | None


class Draw(NamedTuple):
    """The calibration samples: this many, chosen by `seed`, or if `None` all in order."""

    samples: int | None
    seed: int


class Trial(NamedTuple):
    """The settings of one row, ordered from the slowest to change to the quickest."""

    model: str
    draw: Draw
    recovery: Recovery
    request: Request
    method: Method
    scheme: str | None
    backend: Backend

    @property
    def goal(self) -> Goal | None:
        return as_goal(self.request.formats, self.request.min_sqnr_db, self.recovery.passes)

    @property
    def formats(self) -> str:
        """The formats as text for the record. Patterns keep their order, since later ones win."""
        given = self.request.formats
        if given is None:
            return "textbook" if self.goal is None else "auto"
        return given if isinstance(given, str) else json.dumps(dict(given), ensure_ascii=False)


@dataclass(frozen=True)
class Grid:
    models: dict[str, Source]
    draws: list[Draw]
    recoveries: list[Recovery]
    requests: list[Request]
    methods: list[Method]
    schemes: list[str | None]
    backends: list[Backend]

    def __iter__(self) -> Iterator[Trial]:
        return itertools.starmap(Trial, itertools.product(*vars(self).values()))


def make_grid(
    models: Any, calibration_data: Any, data: Any, min_sqnr_db: float | None, **axes: Any
) -> Grid:
    sources = _sources(models, calibration_data, data)
    listed = {name: _listed(values) for name, values in axes.items()}
    _check_size({"models": len(sources)} | {name: len(values) for name, values in listed.items()})

    def axis(name: str, read: Callable[[Any], _Item]) -> list[_Item]:
        if not listed[name]:
            raise OptionError(f"{name} is empty, so there would be no trials")
        if twice := _repeated(map(repr, listed[name])):
            raise OptionError(f"{name} has {twice} twice")
        return list(map(read, listed[name]))

    draws = itertools.product(axis("samples", _count), axis("seeds", _seed))
    return Grid(
        sources,
        list(itertools.starmap(Draw, draws)),
        axis("refinements", _recovery),
        axis("formats", lambda formats: _request(formats, min_sqnr_db)),
        axis("calibrators", _method),
        axis("schemes", _scheme),
        choose_backends([lookup.backend(each) for each in listed["backends"]]),
    )


def _listed(values: Any) -> list[Any]:
    """One value or many as a list, cut just past `MAX_TRIALS` in case they never end."""
    is_one = isinstance(values, str | Mapping) or not isinstance(values, Iterable)
    return [values] if is_one else list(itertools.islice(values, MAX_TRIALS + 1))


def _check_size(counts: Mapping[str, int]) -> None:
    limit = f"the limit is {MAX_TRIALS:,} trials. Split it into several, which can share a store"
    for name, count in counts.items():
        if count > MAX_TRIALS:
            raise OptionError(f"the sweep has more than {MAX_TRIALS:,} {name}; {limit}")
    if (trials := math.prod(counts.values())) > MAX_TRIALS:
        factors = " x ".join(f"{count:,} {name}" for name, count in counts.items() if count > 1)
        raise OptionError(f"the sweep has {trials:,} trials ({factors}); {limit}")


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _sources(models: Any, calibration_data: Any, data: Any) -> dict[str, Source]:
    if not isinstance(models, Mapping):
        several = isinstance(models, list | tuple) and not _is_module_and_parameters(models)
        given = list(models) if several else [models]
        names = list(map(_name, given))
        if twice := _repeated(names):
            raise OptionError(f"two models are called {twice!r}; give models as {{name: model}}")
        models = dict(zip(names, given, strict=True))
    if not models:
        raise OptionError("models is empty, so there would be no trials")
    sources = {}
    for name, model in models.items():
        has_data = isinstance(model, tuple) and len(model) == len(Source._fields)
        source = Source(*model) if has_data else Source(model, calibration_data, data)
        if native := as_native(source.model):
            raise OptionError(f"a sweep needs an ONNX graph; {native.name} has none")
        if source.calibration_data is None or source.data is None:
            raise OptionError(f"the model {name!r} needs both calibration_data and data")
        sources[str(name)] = source
    return sources


def _is_module_and_parameters(models: Sequence[Any]) -> bool:
    return bool(as_native(models)) or (is_relax(models) and not is_relax(models[1]))


def _name(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    if isinstance(model, Model):
        return model.name
    if is_relax(model):
        return "Relax module"
    if torch_export.is_module(model) or is_program(model):
        return type(model).__name__
    return getattr(getattr(model, "graph", None), "name", None) or "model"


def _count(count: Any) -> int | None:
    if count is None:
        return None
    check_count("each of samples", count)
    return int(count)


def _seed(seed: Any) -> int:
    check_count("each of seeds", seed, least=0)
    return int(seed)


def _method(choice: Calibrator | str | None) -> Method:
    calibrator = as_calibrator(choice)
    return Method(_spelling(DEFAULT if choice is None else choice), calibrator)


def _recovery(refine: Refine) -> Recovery:
    parts = _listed(refine)
    passes = tuple(as_passes(parts))
    return Recovery(",".join(map(_spelling, parts)) or "none", passes)


def _request(formats: Formats | None, min_sqnr_db: float | None) -> Request:
    as_goal(formats, min_sqnr_db, ())  # It refuses what no model could take.
    return Request(formats, min_sqnr_db)


def _spelling(choice: object) -> str:
    return choice if isinstance(choice, str) else repr(choice)


def _scheme(scheme: str | None) -> str | None:
    if scheme not in (None, *SCHEMES):
        raise OptionError(f"unknown scheme {scheme!r}; choose from {', '.join(SCHEMES)}")
    return scheme
