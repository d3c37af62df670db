"""`calib plan`."""

from pathlib import Path
from typing import Any

import click

from calib.cli import models, options
from calib.cli.outputs import show


@click.command(short_help="Show each layer's format on one backend, and why.")
@options.model
@options.calibration
@models.graph
@options.backend
@options.grids
@options.formats
@options.quiet
def plan(
    model_path: Path,
    calibration_path: Path,
    graph: str | None,
    formats: dict[str, str],
    **settings: Any,
) -> None:
    """Show each layer's format on one backend, and why. Nothing is built."""
    model = models.open_model(model_path)
    calibration = models.open_calibration(calibration_path, graph)
    show(calibration.plan(model, **options.given(**settings)).with_formats(formats))
