"""`compare`: from a model, its calibration and data to a report."""

from __future__ import annotations

import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from calib.backends.process.handle import DEFAULT_TIMEOUT
from calib.backends.tvm.own_module import OwnModule
from calib.calibration import Calibration
from calib.calibration.pretrained import calibrated_as_pretrained
from calib.comparison import host, options
from calib.comparison.bench import Bench
from calib.comparison.gallery.collect import Collector
from calib.comparison.layers import evidence
from calib.comparison.limits import Limits
from calib.comparison.own_metric import Metric
from calib.comparison.pair import PairBench, as_whole
from calib.comparison.records import Setup
from calib.comparison.report import Report
from calib.comparison.samples import draw_samples
from calib.comparison.tasks import Task
from calib.comparison.tasks.lookup import task_if_given
from calib.comparison.timing import ITERATIONS, REPETITIONS, WARMUP
from calib.cpus import describe_cpu, usable_cpus
from calib.data import as_loader
from calib.errors import check_count
from calib.huggingface.names import PAST
from calib.huggingface.truth import with_truth
from calib.interface.base import Backend
from calib.interface.lookup import check_target


def compare(
    model: Any,
    calibration: Calibration,
    data: Any,
    *,
    backends: Sequence[str | Backend] | None = None,
    task: str | Task | None = None,
    labels: Any = None,
    max_drop: float | None = None,
    metric: Metric | None = None,
    min_sqnr_db: float | None = None,
    precisions: Sequence[str] | None = None,
    scheme: str | None = None,
    target: str | None = None,
    shapes: Mapping[str, Any] | None = None,
    threads: int | None = None,
    batch_size: int | None = None,
    warmup: int = WARMUP,
    iterations: int = ITERATIONS,
    repetitions: int = REPETITIONS,
    limit: int | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    layer_samples: int = 0,
    show_samples: int = 0,
    use_labels: bool = True,
    processor: Any = None,
) -> Report:
    """Measure the accuracy and speed of the model in FP32 and INT8 on each backend.

    Args:
        model: The model that was calibrated, in any form that `calibrate` takes.
        calibration: Its calibration.
        data: Evaluation data: anything that `as_loader` takes, with or without labels; for a
            Hugging Face model, texts or audio clips.
        backends: Names, `backend(...)` objects, or `relax.row(...)` of a module of your own. By
            default, all that are installed.
        task: What the model is for, such as `"embedding"`, or `task(...)` with options. By
            default it is chosen where it is evident, and otherwise SQNR judges the model.
        labels: Those that the data lacks, as `as_loader` takes them; for audio clips, a list of
            transcripts, or their file or folder.
        max_drop: The most that INT8 may lose by the task's measure. By default the task's own
            limit, such as 0.01 of top-1, with an allowance for sampling error.
        metric: Is gated in place of the task's measure. Called as `metric(outputs, labels)` once
            for each row, with all samples, and with `float_outputs` if it has that parameter. It
            returns a number, or a dict of them of which the first is gated; higher is better.
        min_sqnr_db: The least SQNR that each float output must have in INT8. By default 15, unless
            a metric or the task judges the output.
        precisions: Only these rows, such as `["int8"]`.
        scheme: As for `quantize`, and so are `target` and `shapes`.
        threads: For every row. By default, one for each usable CPU.
        batch_size: The batch that is evaluated and timed. By default 1, or the model's fixed one.
        warmup: Untimed runs at the start of each round.
        iterations: Timed runs in each round.
        repetitions: The rounds, in which the rows take turns.
        limit: The most samples to evaluate.
        timeout: The seconds that a backend gets for a build, a batch or a round.
        layer_samples: Also measure each layer's error, on this many of the samples, for the
            report's page. 8 is enough; each costs one float run for each layer.
        show_samples: Put this many of the samples that suffered most into the report, float beside
            quantized. The report then holds some of your data.
        use_labels: `False` ignores labels that the data has, but the model does not predict.
        processor: As for `calibrate`.
    """
    threads = usable_cpus() if threads is None else threads
    task = task_if_given(task)
    options.check_gate(max_drop, metric, min_sqnr_db, task)
    options.check_timeout(timeout)
    check_count("threads", threads)
    check_count("batch_size", batch_size, optional=True)
    check_count("warmup", warmup, least=0)
    check_count("iterations", iterations)
    check_count("repetitions", repetitions)
    check_count("layer_samples", layer_samples, least=0)
    check_count("show_samples", show_samples, least=0)
    counts = {"warmup": warmup, "iterations": iterations, "repetitions": repetitions}
    rounds: dict[str, Any] = {name: int(count) for name, count in counts.items()}
    chosen = options.choose_backends(backends)
    check_target(chosen, target)
    wanted = options.choose_precisions(precisions, chosen)
    pretrained = calibrated_as_pretrained(model, calibration, processor)
    whole = as_whole(pretrained or model, calibration, task, shapes=shapes)
    loaded = whole or calibration.model_for(pretrained or model)
    if labels is not None and pretrained:
        data = with_truth(pretrained.card, data, labels)
    elif labels is not None:
        data = as_loader(data, labels=labels)
    batch_size = batch_size or options.batch_size_of_modules(chosen, loaded.inputs)

    with ExitStack() as resources:
        samples = resources.enter_context(
            draw_samples(data, loaded, calibration, limit, batch_size, shapes, use_labels)
        )
        all_shapes = {**samples.free_shapes, **(shapes or {})}
        bench = (PairBench if whole else Bench)(
            loaded, calibration, samples, all_shapes, int(threads), timeout, resources, task
        )
        collector = Collector(show_samples, model=loaded, samples=samples) if show_samples else None
        bench.watcher = collector.watcher if collector else None
        entries = bench.eager_entries() if "fp32" in wanted else []
        entries += [
            bench.enter(backend, precision, scheme, target, requested=backends is not None)
            for backend in chosen
            for precision in wanted
            if options.has_row(backend, precision, is_asked_for=precisions is not None)
        ]
        reference = bench.evaluate(entries, metric)
        bench.time(entries, rounds)

        gate = Limits(max_drop, min_sqnr_db).gate(reference)
        # Nobody asked for the eager row, so it has no say in the verdict.
        rows = [gate.judge(entry.row) if entry.backend else entry.row for entry in entries]
        found = None
        if layer_samples and not whole:
            # calib knows the layers only of what it planned itself.
            planned = [each for each in chosen if not isinstance(each, OwnModule)]
            theirs = [row for row in rows if any(row.backend == each.label for each in planned)]
            found = evidence.gather(bench, theirs, planned, target, layer_samples)

    setup = Setup(
        model=loaded.name,
        method=calibration.method,
        samples=samples.count,
        threads=int(threads),
        batch_size=samples.batch_size,
        shapes={name: x for name, x in samples.timed_shapes.items() if not name.startswith(PAST)},
        cpu=describe_cpu(),
        versions=host.versions([bench.reference_backend, *chosen], torch=loaded.module is not None),
        reference=bench.reference_name,
        host=socket.gethostname(),
        calibration_samples=calibration.samples,
        refinements=list(calibration.refinements),
        **rounds,
        **reference.facts,
    )
    return Report(setup, gate, rows, found, collector.gallery(rows) if collector else None)
