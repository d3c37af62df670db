"""Finding a task: by its name, or from the model and its data."""

from __future__ import annotations

import pkgutil
import warnings
from dataclasses import fields, replace
from typing import Any, NamedTuple

from calib.comparison.tasks.base import Examiner, Task
from calib.comparison.tasks.classification import Classification
from calib.comparison.tasks.steps import FloatRun, Step
from calib.errors import CalibWarning, DataError, OptionError

# In the order in which they are asked whether they are evident: the most particular first.
TASK_NAMES = (
    *("detection", "segmentation", "language", "transcription"),
    *("regression", "embedding", "classification"),
)


def task(name: str | Task, **options: Any) -> Task:
    """A task with options, for `task=`: as in `task("embedding", pooling="first")`."""
    if not isinstance(name, Task) and name not in TASK_NAMES:
        raise OptionError(f"unknown task {name!r}; choose from {', '.join(sorted(TASK_NAMES))}")
    plain: Any = name if isinstance(name, Task) else _kind(name)()
    known = [each.name for each in fields(plain)]
    for option in options.keys() - known:
        remedy = f"its options are {', '.join(known)}" if known else "it takes none"
        raise OptionError(f"the task {plain.name} has no option {option!r}; {remedy}")
    return replace(plain, **options)


def task_if_given(given: str | Task | None) -> Task | None:
    return None if given is None else task(given)


class Choice(NamedTuple):
    task: Task | None
    examiner: Examiner | None
    ignores_labels: bool = False


def choose(given: Task | None, run: FloatRun, has_metric: bool) -> Choice:
    """The task that is given or evident, and its examiner.

    With no task, scores that may be of classes still get an examiner, which tells their agreement.
    """
    if given:
        return Choice(given, given.fit(run))
    if not has_metric and (evident := _evident(run)):
        return _fit_evident(evident, run)
    classification = Classification()
    examiner = classification.find(run)
    return Choice(classification if examiner and examiner.is_evident else None, examiner)


def _evident(run: FloatRun) -> Task | None:
    """Any but classification, which takes all the samples to tell."""
    if run.card and run.card.task:
        return task(run.card.task)
    return next((each for each in map(task, TASK_NAMES[:-1]) if each.is_evident(run)), None)


def _fit_evident(evident: Task, run: FloatRun) -> Choice:
    """Nobody asked for this task, so only labels that were meant for it may stop the run."""
    labels = run.first.batch.labels
    # A folder of images brings such labels along, whatever the model is for.
    has_classes = labels is not None and labels.ndim == 1 and labels.dtype.kind in "iu"
    ignores_labels = has_classes and evident.name not in ("classification", "regression")
    if ignores_labels:
        steps = run.steps
        run = replace(run, steps=lambda: map(Step.without_labels, steps()), labelled=False)
    try:
        return Choice(evident, evident.fit(run), ignores_labels)
    except (OptionError, DataError) as error:  # Such as a scorer that is not installed.
        if run.labelled and isinstance(error, DataError):
            raise
        message = f"SQNR judges this model, though its task is {evident.name}: {error}"
        warnings.warn(message, CalibWarning, stacklevel=2)
        return Choice(None, None)


def _kind(name: str) -> type[Task]:
    return pkgutil.resolve_name(f"calib.comparison.tasks.{name}:{name.capitalize()}")
