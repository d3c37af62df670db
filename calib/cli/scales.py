"""`calib scales`."""

from pathlib import Path

import click

from calib.cli import models, options
from calib.cli.outputs import check_outputs, wrote
from calib.files import atomic_write, write_json


@click.command(short_help="Write scales and zero-points as JSON.")
@options.model
@options.calibration
@models.graph
@click.option("-o", "--output", required=True, type=options.PATH, help="The JSON file to write.")
@click.option(
    "--scheme", type=options.SCHEME, help="How ranges become integers.  [default: asymmetric]"
)
def scales(
    model_path: Path, calibration_path: Path, graph: str | None, output: Path, scheme: str | None
) -> None:
    """Write scales and zero-points as JSON, and the float model that they fit as OUTPUT.onnx."""
    model = models.open_model(model_path)
    calibration = models.open_calibration(calibration_path, graph)
    check_outputs(output=output)
    content = calibration.scales(model, **options.given(scheme=scheme))
    with atomic_write(output) as scratch:
        write_json(scratch, content["format"], content["format_version"], content)
        calibration.adjusted(model, rounded=True).save(f"{scratch}.onnx")
    wrote(output)
    landed = output.resolve() if output.is_symlink() else output
    wrote(Path(f"{landed}.onnx"), ", the model that these scales fit")
