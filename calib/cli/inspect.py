"""`calib inspect`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import options, values
from calib.cli.data import KINDS, Reader, reading_options
from calib.cli.outputs import check_outputs, show


@click.command()
@options.model
@options.calibration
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
    data: str,
    limit: int | None,
    reader: Reader,
    json_path: Path | None,
    **settings: Any,
) -> None:
    """Show what each layer loses in INT8, the worst first."""
    from calib.analysis.sensitivity import DEFAULT_SAMPLES

    reader.check_applies(data)
    model = calib.load_model(model_path)
    calibration = calib.Calibration.load(calibration_path)
    loader = reader.open(data, model, limit=limit or DEFAULT_SAMPLES)
    check_outputs(json=json_path)
    found = calib.inspect(model, calibration, loader, limit=None, **options.given(**settings))
    show(found, (json_path, found.save))
