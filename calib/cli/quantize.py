"""`calib quantize`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import options
from calib.cli.outputs import say, wrote
from calib.files import check_writable


@click.command(short_help="Write the quantized model that one backend deploys.")
@options.model
@options.calibration
@options.backend
@click.option("-o", "--output", required=True, type=options.PATH, help="The file to write.")
@options.build
@options.formats
@options.quiet
def quantize(
    model_path: Path,
    calibration_path: Path,
    backend: str,
    output: Path,
    formats: dict[str, str],
    **build: Any,
) -> None:
    """Write the quantized model that one backend deploys, and list what stayed float."""
    model = calib.load_model(model_path)
    calibration = calib.Calibration.load(calibration_path)
    check_writable(output)
    plan = None
    if formats:
        plan = calibration.plan(model, backend, scheme=build["scheme"], target=build["target"])
        plan = plan.with_formats(formats)
    quantized = calib.quantize(model, calibration, backend, plan=plan, **options.given(**build))
    quantized.save(output)
    say(quantized)
    for node, reason in quantized.float_ops.items():
        say(f"  {node}: {reason}")
    if quantized.plan is not None:
        say(quantized.plan.summary())
    wrote(output)
