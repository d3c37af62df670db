"""`calib calibrate`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import models, options, values
from calib.cli.data import KINDS, Reader, reading_options
from calib.cli.outputs import check_outputs, say, wrote


@click.command()
@options.model
@click.option("--data", required=True, type=values.data, help=KINDS)
@click.option("-o", "--output", required=True, type=options.PATH, help="The file to write.")
@options.method
@click.option("--batch-size", type=options.COUNT, help="Samples in a batch.  [default: 8]")
@click.option("--limit", type=options.COUNT, help="The most samples to use.  [default: all]")
@reading_options
@options.quiet
def calibrate(
    model_path: Path,
    data: str,
    output: Path,
    batch_size: int | None,
    limit: int | None,
    reader: Reader,
    **method: Any,
) -> None:
    """Find a model's ranges and formats on sample data."""
    models.check_data(model_path, reader, data)
    model = models.open_model(model_path)
    loader = models.open_data(reader, data, model, batch_size=batch_size, limit=limit)
    check_outputs(output=output)
    arguments = options.calibrate_arguments(options.given(**method))
    calibration = calib.calibrate(model, loader, **arguments)
    calibration.save(output)
    for line in str(calibration).splitlines():
        say(line)
    wrote(output)
