"""`calib inspect`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import models, options, values
from calib.cli.data import KINDS, Reader, reading_options
from calib.cli.outputs import check_outputs, show


@click.command()
@options.model
@options.calibration
@models.graph
@click.option("--data", required=True, type=values.data, help=KINDS)
@click.option("--limit", type=options.COUNT, help="The most samples to use.  [default: 16]")
@reading_options
@options.backend
@options.grids
@options.json
@options.quiet
def inspect(
    model_path: Path,
    calibration_path: Path,
    graph: str | None,
    data: str,
    limit: int | None,
    reader: Reader,
    json_path: Path | None,
    **settings: Any,
) -> None:
    """Show what each layer loses in INT8, the worst first."""
    from calib.analysis.sensitivity import DEFAULT_SAMPLES

    models.check_data(model_path, reader, data)
    model = models.open_model(model_path)
    calibration = models.open_calibration(calibration_path, graph)
    loader = models.open_data(reader, data, model, limit=limit or DEFAULT_SAMPLES)
    check_outputs(json=json_path)
    found = calib.inspect(model, calibration, loader, limit=None, **options.given(**settings))
    show(found, (json_path, found.save))
