"""`calib scales`."""

from pathlib import Path

import click

import calib
from calib.cli import options
from calib.cli.outputs import check_output, wrote
from calib.files import write_json


@click.command(short_help="Write scales and zero-points as JSON.")
@options.model
@options.calibration
@click.option("-o", "--output", required=True, type=options.PATH, help="The JSON file to write.")
@click.option(
    "--scheme", type=options.SCHEME, help="How ranges become integers.  [default: asymmetric]"
)
def scales(model_path: Path, calibration_path: Path, output: Path, scheme: str | None) -> None:
    """Write scales and zero-points as JSON, and the float model that they fit as OUTPUT.onnx."""
    model = calib.load_model(model_path)
    check_output(output, model, model_path, calibration_path)
    adjusted_path = output.with_name(f"{output.name}.onnx")
    check_output(adjusted_path, model, model_path, calibration_path)
    calibration = calib.Calibration.load(calibration_path)
    content = calibration.scales(model, **options.given(scheme=scheme))
    calibration.adjusted(model, rounded=True).save(adjusted_path)
    write_json(output, content["format"], content["format_version"], content)
    wrote(output)
    wrote(adjusted_path, ", the model that these scales fit")
