"""`calib tune`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import models, options
from calib.cli.compare import chosen_task, evaluation_options, gate_options
from calib.cli.data import Reader, reading_options
from calib.cli.outputs import check_outputs, show
from calib.text import printable


@click.command(short_help="Keep the least work in float that meets an accuracy budget.")
@options.model
@options.calibration
@click.option("-o", "--output", required=True, type=options.PATH, help="The calibration to write.")
@evaluation_options
@reading_options
@options.backend
@options.build
@gate_options
@click.option("--threads", type=options.COUNT, help="For the backend.  [default: all CPUs]")
@click.option(
    "--batch-size",
    type=options.COUNT,
    help="The batch to evaluate.  [default: 1, or the model's fixed one]",
)
@click.option("--timeout", type=float, help="Seconds for a build or a batch.  [default: 600]")
@options.json
@options.quiet
def tune(
    model_path: Path,
    calibration_path: Path,
    output: Path,
    data: str,
    labels: str | int | None,
    limit: int | None,
    reader: Reader,
    json_path: Path | None,
    **settings: Any,
) -> None:
    """Find the layers to keep in float on half of the data, and judge on the other half."""
    settings["task"] = chosen_task(settings["task"], settings.pop("task_options"))
    models.check_data(model_path, reader, data)
    model = models.open_model(model_path)
    calibration = calib.Calibration.load(calibration_path)
    loader = models.open_data(reader, data, model, limit=limit, labels=labels)
    check_outputs(output=output, json=json_path)
    tuning = calib.tune(model, calibration, loader, **options.given(**settings))
    found = tuning.held_out is not None
    show(tuning, (json_path, tuning.save), (output if found else None, tuning.calibration.save))
    click.echo(f"{'Wrote' if found else 'Did not write'} {printable(str(output))}")
    click.get_current_context().exit(0 if tuning.passed else 1)
