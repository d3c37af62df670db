"""`calib compare`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import models, options, values
from calib.cli.data import KINDS, Reader, reading_options
from calib.cli.outputs import check_outputs, page_options, show
from calib.errors import OptionError

_LAYER_SAMPLES = 8

_calibration_options = options.together(
    click.option(
        "--calibration",
        "calibration_path",
        type=options.PATH,
        help="What `calib calibrate` wrote.",
    ),
    click.option("--calibration-data", type=values.data, help="Calibrate on this data instead."),
    click.option("--calibration-limit", type=options.COUNT, help="The most samples of it to use."),
    options.method,
)
evaluation_options = options.together(
    click.option("--data", required=True, type=values.data, help=f"What to evaluate on. {KINDS}"),
    click.option(
        "--labels",
        type=values.field,
        metavar="LABELS",
        help="A .npy file, a key of the .npz file; for images a label list, a COCO file, or a "
        "folder of YOLO files or masks; for clips, a table or folder of transcripts.  "
        "[default: the data's own]",
    ),
    click.option("--limit", type=options.COUNT, help="The most samples to evaluate on."),
)
_row_options = options.together(
    click.option(
        "--backend",
        "backends",
        multiple=True,
        metavar="NAME",
        help="Repeatable.  [default: all that are usable]",
    ),
    click.option(
        "--precision",
        "precisions",
        multiple=True,
        metavar="NAME",
        help="Run only this precision, such as int8. Repeatable.",
    ),
)
gate_options = options.together(
    click.option(
        "--task",
        metavar="NAME",
        help="What the model is for: classification, embedding, detection, segmentation, language, "
        "transcription or regression.  [default: the evident one, or else SQNR judges]",
    ),
    click.option(
        "--task-option",
        "task_options",
        multiple=True,
        type=values.named_task_option,
        metavar="NAME=VALUE",
        help="An option of the task, as in pooling=first or decoder=MODULE:FUNCTION. Repeatable.",
    ),
    click.option(
        "--max-drop",
        type=float,
        help="The most that INT8 may lose by the task's measure, such as 0.01 for a point of "
        "top-1.  [default: the task's own limit, within sampling error]",
    ),
    click.option(
        "--min-sqnr-db",
        type=float,
        help="The least SQNR that each float output must keep.  "
        "[default: 15, unless the task or a metric judges the output]",
    ),
    click.option(
        "--metric",
        type=values.function,
        metavar="MODULE:FUNCTION",
        help="Your own metric(outputs, labels); higher is better.  [default: the task's measure]",
    ),
    click.option(
        "--no-labels",
        "use_labels",
        flag_value=False,
        default=True,
        help="Ignore the labels that the data has.",
    ),
)
_timing_options = options.together(
    click.option("--threads", type=options.COUNT, help="For each backend.  [default: all CPUs]"),
    click.option(
        "--batch-size",
        type=options.COUNT,
        help="The batch to evaluate and time.  [default: 1, or the model's fixed one]",
    ),
    click.option(
        "--warmup", type=click.IntRange(min=0), help="Untimed runs in a round.  [default: 3]"
    ),
    click.option("--iterations", type=options.COUNT, help="Timed runs in a round.  [default: 20]"),
    click.option(
        "--repetitions", type=options.COUNT, help="Rounds; rows take turns.  [default: 5]"
    ),
    click.option(
        "--timeout", type=float, help="Seconds for a build, a batch or a round.  [default: 600]"
    ),
)


def chosen_task(name: str | None, task_options: Iterable[tuple[str, Any]]) -> Any:
    """What `--task` and `--task-option` ask for, if anything."""
    if name is None and task_options:
        raise OptionError("--task-option: only with --task")
    return None if name is None else calib.task(name, **dict(task_options))


@click.command()
@options.model
@_calibration_options
@evaluation_options
@reading_options
@_row_options
@options.build
@gate_options
@_timing_options
@options.json
@page_options
@click.option(
    "--layer-samples",
    type=click.IntRange(min=0),
    metavar="COUNT",
    help="Measure each layer's error on this many samples.  "
    f"[default: {_LAYER_SAMPLES} with --html, else 0]",
)
@click.option(
    "--show-samples",
    type=click.IntRange(min=0),
    metavar="COUNT",
    help="Put this many of the samples that suffered most into the report, which then holds your "
    "data.  [default: 0]",
)
@options.quiet
def compare(
    model_path: Path,
    calibration_path: Path | None,
    calibration_data: str | None,
    calibration_limit: int | None,
    data: str,
    labels: str | int | None,
    limit: int | None,
    reader: Reader,
    json_path: Path | None,
    html_path: Path | None,
    markdown_path: Path | None,
    **settings: Any,
) -> None:
    """Measure FP32 and INT8 on each backend, and gate on accuracy."""
    method = options.given(**{key: settings.pop(key) for key in options.METHOD})
    if bool(calibration_path) == bool(calibration_data):
        raise OptionError("give either --calibration FILE or --calibration-data DATA")
    if calibration_path and (idle := options.given(calibration_limit=calibration_limit, **method)):
        raise OptionError(f"{options.flags(idle)}: only with --calibration-data")
    settings["task"] = chosen_task(settings["task"], settings.pop("task_options"))
    models.check_data(model_path, reader, data, calibration_data)
    for name in settings["backends"]:
        calib.backend(name)  # A misspelt name should not cost a calibration.

    model = models.open_model(model_path)
    evaluation = models.open_data(reader, data, model, limit=limit, labels=labels)
    if calibration_path:
        calibration = calib.Calibration.load(calibration_path)
    elif calibration_data:
        samples = models.open_data(reader, calibration_data, model, limit=calibration_limit)
    check_outputs(json=json_path, html=html_path, markdown=markdown_path)
    if calibration_data:
        calibration = calib.calibrate(model, samples, **options.calibrate_arguments(method))

    if html_path and settings["layer_samples"] is None:
        settings["layer_samples"] = _LAYER_SAMPLES
    report = calib.compare(model, calibration, evaluation, **options.given(**settings))
    show(
        report,
        (json_path, report.to_json),
        (html_path, report.to_html),
        (markdown_path, report.to_markdown),
    )
    click.get_current_context().exit(report.exit_status)
