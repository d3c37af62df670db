"""`sweep`: from models, data and the settings to try, to a record of each trial."""

from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any

from calib import progress
from calib.backends.process.handle import DEFAULT_TIMEOUT
from calib.calibrators import Calibrator
from calib.comparison import options as checks
from calib.comparison.own_metric import Metric
from calib.comparison.tasks import Task
from calib.comparison.tasks.lookup import task_if_given
from calib.errors import check_count
from calib.files import PathLike
from calib.interface.base import Backend
from calib.interface.lookup import check_target
from calib.plan.plan import Formats
from calib.refine import Refine
from calib.sweeps import records
from calib.sweeps.dispatch import Dispatcher
from calib.sweeps.grid import Trial, make_grid
from calib.sweeps.jobs import Options
from calib.sweeps.results import SweepResults
from calib.sweeps.shelf import Shelf
from calib.sweeps.stages import Outcome, Stages
from calib.sweeps.store import Store
from calib.sweeps.subjects import shelve
from calib.sweeps.workers import open_workers


def sweep(
    models: Any,
    calibration_data: Any = None,
    data: Any = None,
    *,
    calibrators: Iterable[Calibrator | str] | Calibrator | str | None = None,
    samples: Iterable[int | None] | int | None = None,
    seeds: Iterable[int] | int = 0,
    refinements: Iterable[Refine] | str = "fast",
    formats: Iterable[Formats | None] | Formats | None = None,
    schemes: Iterable[str] | str | None = None,
    backends: Iterable[str | Backend] | str | Backend = "onnxruntime",
    min_sqnr_db: float | None = None,
    exclude: str | Iterable[str] = (),
    target: str | None = None,
    task: str | Task | None = None,
    metric: Metric | None = None,
    limit: int | None = None,
    use_labels: bool = True,
    timed: bool = True,
    threads: int | None = None,
    batch_size: int | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    store: PathLike | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
) -> SweepResults:
    """Calibrate and evaluate every combination of the settings. Each is one or a list.

    Args:
        models: A model, a list of them, or `{name: model}`. In a dict, a model that has its own
            data is `(model, calibration_data, data)`.
        calibration_data: The pool that calibration samples are drawn from.
        data: Evaluation data, with or without labels.
        calibrators: Methods or their names.
        samples: How many samples calibrate. `None` is the whole pool, as it comes.
        seeds: Each draws other samples from the pool.
        refinements: Each as `refine` for `calibrate`.
        formats: Each as for `calibrate`: `"auto"`, a format's name or a dict of them.
        schemes: By default, each backend's best.
        backends: Names or `backend(...)` objects.
        min_sqnr_db: The floor that calibration aims for, as for `calibrate`. It is not a gate.
        exclude: As for `calibrate`.
        target: As for `compare`, and so are `task`, `metric`, `limit`, `use_labels`,
            `threads`, `batch_size` and `timeout`.
        timed: Whether to measure speed too.
        store: A folder that gets each trial as it ends. Trials that are there do not run again.
        executor: Runs the work. By default it all runs here, in turn.
        scheduler: The address of a Dask scheduler, in place of an executor.
        jobs: How many jobs to keep under way: by default one for each thread of the cluster, or
            with an executor, for each CPU here.
    """
    checks.check_gate(0, metric, None)
    checks.check_timeout(timeout)
    for name, count in {"threads": threads, "batch_size": batch_size, "jobs": jobs}.items():
        check_count(name, count, optional=True)
    excluded = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    threads, batch_size = (None if n is None else int(n) for n in (threads, batch_size))
    timeout = None if timeout is None else float(timeout)
    options = Options(
        excluded,
        target,
        metric,
        bool(timed),
        threads,
        batch_size,
        timeout,
        bool(use_labels),
        task_if_given(task),
    )
    grid = make_grid(
        models,
        calibration_data,
        data,
        min_sqnr_db,
        calibrators=calibrators,
        samples=samples,
        seeds=seeds,
        refinements=refinements,
        formats=formats,
        schemes=schemes,
        backends=backends,
    )
    check_target(grid.backends, target)
    stored, shelf = Store(store), Shelf()
    with ExitStack() as resources:
        resources.callback(shelf.clear)
        workers = resources.enter_context(open_workers(shelf, executor, scheduler, jobs))
        subjects = shelve(shelf, grid.models, grid.draws, limit)
        settings = {each: records.settings(each, subjects[each.model], options) for each in grid}
        keys = settings if store is None else records.keys(settings, subjects, options)
        found = {trial: stored.find(key) for trial, key in keys.items()}
        missing = [trial for trial, record in found.items() if record is None]
        running = resources.enter_context(progress.task("Running trials", len(found)))
        running.advance(len(found) - len(missing))

        def report(trial: Trial, outcome: Outcome) -> None:
            found[trial] = record = records.completed(settings[trial], outcome)
            stored.add(keys[trial], record)
            running.advance()

        Stages(subjects, options, shelf, Dispatcher(shelf, workers), report).run(missing)
    return SweepResults(list(filter(None, found.values())))
