"""`calib cache`."""

from pathlib import Path

import click

import calib
from calib.cli import options
from calib.cli.outputs import check_outputs, say, wrote
from calib.errors import CalibrationError
from calib.files import atomic_write
from calib.text import counted

_output = click.option(
    "-o", "--output", required=True, type=options.PATH, help="The file to write."
)
_cache = click.argument("cache_path", metavar="CACHE", type=options.PATH)


@click.group()
def cache() -> None:
    """Read and write TensorRT calibration caches."""


@cache.command()
@_cache
def show(cache_path: Path) -> None:
    """List a cache's scales."""
    from calib.tensorrt import read_cache

    content = read_cache(cache_path)
    tensors = counted(len(content.scales), "tensor")
    say(f"TensorRT {content.version}, {content.algorithm}, {tensors}")
    for tensor, scale in content.scales.items():
        say(f"{scale:<15.9g} {tensor}")


@cache.command("export")
@click.argument("calibration_path", metavar="CALIBRATION", type=options.PATH)
@_output
@click.option(
    "--model",
    "model_path",
    type=options.PATH,
    help="The model that was calibrated. The one that the scales fit is written to OUTPUT.onnx.",
)
@click.option(
    "--tensorrt-version",
    "version",
    metavar="X.Y.Z",
    help="The TensorRT that will read the cache.  [default: the installed one]",
)
@click.option(
    "--algorithm",
    type=click.Choice(["EntropyCalibration2", "MinMaxCalibration"]),
    help="What the header claims. trtexec takes only the first, which is the default.",
)
def export_cache(
    calibration_path: Path, output: Path, model_path: Path | None, **header: str | None
) -> None:
    """Write a calibration's scales as a cache, for trtexec --calib."""
    from calib.tensorrt import write_cache, write_model

    model = None if model_path is None else calib.load_model(model_path)
    calibration = calib.Calibration.load(calibration_path)
    check_outputs(output=output)
    adjusted_path = output.with_name(f"{output.name}.onnx")
    if model is None and calibration.adjustments.rescalings:
        raise CalibrationError(
            "the calibration rescaled some tensors, so its scales do not fit the original model. "
            f"Add --model MODEL, which writes {adjusted_path} for TensorRT to parse instead, "
            "or calibrate with --refine none"
        )
    with atomic_write(output, "cache") as scratch:  # Both files are replaced, or neither.
        adjusted = None
        if model is not None:
            adjusted = scratch.with_name(f"{scratch.name}.onnx")
            write_model(model, calibration, adjusted)
        write_cache(calibration, scratch, model=adjusted, **options.given(**header))
    wrote(output)
    if model is not None:
        wrote(adjusted_path, ", for TensorRT to parse with it")


@cache.command("import")
@options.model
@_cache
@_output
def import_cache(model_path: Path, cache_path: Path, output: Path) -> None:
    """Make a calibration of a cache and its ONNX model, and list the tensors that it lacks."""
    from calib import tensorrt

    calibration, missing = tensorrt.import_cache(model_path, cache_path)
    check_outputs(output=output)
    calibration.save(output)
    say(f"{calibration}; none for {counted(len(missing), 'tensor')}{':' if missing else ''}")
    for tensor in missing:
        say(f"  {tensor}")
    wrote(output)
