"""From trials to jobs: statistics feed calibrations, and calibrations feed evaluations."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from calib.calibration.goal import passes_for
from calib.refine import AffineFolding, DepthwiseScales, Equalization, Refinement, Smoothing
from calib.sweeps.dispatch import Dispatcher, Failure
from calib.sweeps.grid import Trial
from calib.sweeps.jobs import Calibrate, Collect, CollectRescaled, Evaluate, Job, Options
from calib.sweeps.shelf import Shelf
from calib.sweeps.subjects import Subject

_BATCHES_PER_JOB = 4
_RESCALING = (AffineFolding, DepthwiseScales, Equalization, Smoothing)

Outcome = dict[str, Any] | Failure
Part = tuple[str, ...]  # Names a model's statistics on one batch, or on a whole draw.


@dataclass
class _Waiting:
    """Trials that share the same statistics, and wait for them."""

    trials: list[Trial]
    parts: list[Part]


@dataclass
class Stages:
    subjects: Mapping[str, Subject]
    options: Options
    shelf: Shelf
    dispatcher: Dispatcher
    report: Callable[[Trial, Outcome], None]
    _waiting: list[_Waiting] = field(default_factory=list)
    _collected: dict[Part, str | Failure] = field(default_factory=dict)

    def run(self, trials: Iterable[Trial]) -> None:
        """Run trials that come in the order of their grid."""
        by_model = groupby(trials, lambda trial: trial.model)
        self.dispatcher.order([x for each in by_model for x in self._order_statistics(*each)])
        self.dispatcher.finish()

    def _order_statistics(
        self, name: str, trials: Iterable[Trial]
    ) -> Iterator[tuple[Job, Callable[[Any], None]]]:
        model, ordered = self.subjects[name].model.load(self.shelf), set[Part]()
        for _, group in groupby(trials, lambda t: (t.draw, t.recovery, t.request)):
            first = (sharing := list(group))[0]
            passes = passes_for(first.goal, first.recovery.passes, model)
            parts, jobs = self._statistics(first, passes, ordered)
            self._waiting.append(_Waiting(sharing, parts))
            yield from ((job, partial(self._on_statistics, gives)) for job, gives in jobs)

    def _statistics(
        self, trial: Trial, passes: Sequence[Refinement], ordered: set[Part]
    ) -> tuple[list[Part], list[tuple[Job, list[Part]]]]:
        """The parts that a trial needs, and jobs for those that have none yet."""
        subject = self.subjects[trial.model]
        model, data = subject.model, subject.draws[trial.draw]
        jobs: list[tuple[Job, list[Part]]] = []
        if rescaling := _up_to_last_rescaling(passes):
            parts: list[Part] = [(trial.model, data.digest, repr(rescaling))]
            if parts[0] not in ordered:
                jobs.append((CollectRescaled(model, data, rescaling), parts))
        else:
            parts = [(trial.model, batch) for batch in data.files]
            new = [part for part in dict.fromkeys(parts) if part not in ordered]
            for start in range(0, len(new), _BATCHES_PER_JOB):
                some = new[start : start + _BATCHES_PER_JOB]
                files = tuple(batch for _, batch in some)
                jobs.append((Collect(model, replace(data, files=files)), some))
        ordered.update(parts)
        return parts, jobs

    def _on_statistics(self, parts: list[Part], result: list[bytes] | Failure) -> None:
        if isinstance(result, Failure):
            self._collected.update(dict.fromkeys(parts, result))
        else:
            self._collected.update(zip(parts, map(self.shelf.put, result), strict=True))
        ready = [each for each in self._waiting if self._collected.keys() >= set(each.parts)]
        for each in reversed(ready):
            self._waiting.remove(each)
            self._calibrate(each.trials, [self._collected[part] for part in each.parts])

    def _calibrate(self, trials: list[Trial], found: list[str | Failure]) -> None:
        if failure := next((each for each in found if isinstance(each, Failure)), None):
            self._fail(trials, failure)
            return
        subject, first, orders = self.subjects[trials[0].model], trials[0], []
        for method, group in groupby(trials, lambda trial: trial.method):
            job = Calibrate(
                subject.model,
                subject.draws[first.draw],
                tuple(map(str, found)),
                method.calibrator,
                first.recovery.passes,
                self.options.exclude,
                first.goal,
            )
            orders.append((job, partial(self._on_calibration, list(group))))
        self.dispatcher.order(orders)

    def _on_calibration(self, trials: list[Trial], result: bytes | Failure) -> None:
        if isinstance(result, Failure):
            self._fail(trials, result)
            return
        subject = self.subjects[trials[0].model]
        job = partial(Evaluate, subject.model, subject.evaluation, self.shelf.put(result))
        self.dispatcher.order(
            (job(trial.backend, trial.scheme, self.options), partial(self.report, trial))
            for trial in trials
        )

    def _fail(self, trials: Iterable[Trial], failure: Failure) -> None:
        for trial in trials:
            self.report(trial, failure)


def _up_to_last_rescaling(passes: Sequence[Refinement]) -> tuple[Refinement, ...]:
    """The passes up to the last one that rescales tensors, on which statistics depend."""
    ends = [n for n, each in enumerate(passes, 1) if isinstance(each, _RESCALING)]
    return tuple(passes[: max(ends, default=0)])
