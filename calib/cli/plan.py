"""`calib plan`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import options
from calib.cli.outputs import show


@click.command(short_help="Show each layer's format on one backend, and why.")
@options.model
@options.calibration
@options.backend
@options.grids
@options.formats
@options.quiet
def plan(
    model_path: Path, calibration_path: Path, formats: dict[str, str], **settings: Any
) -> None:
    """Show each layer's format on one backend, and why. Nothing is built."""
    model = calib.load_model(model_path)
    calibration = calib.Calibration.load(calibration_path)
    show(calibration.plan(model, **options.given(**settings)).with_formats(formats))
