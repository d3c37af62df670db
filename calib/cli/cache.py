"""`calib cache`."""

from pathlib import Path

import click

import calib
from calib.cli import options
from calib.cli.outputs import check_output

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
    click.echo(f"TensorRT {content.version}, {content.algorithm}, {len(content.scales)} tensors")
    for tensor, scale in content.scales.items():
        click.echo(f"{scale:<15.9g} {tensor}")


@cache.command("export")
@click.argument("calibration_path", metavar="CALIBRATION", type=options.PATH)
@_output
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
def export_cache(calibration_path: Path, output: Path, **header: str | None) -> None:
    """Write a calibration's scales as a cache, for trtexec --calib."""
    from calib.tensorrt import write_cache

    check_output(output, None, calibration_path)
    write_cache(calib.Calibration.load(calibration_path), output, **options.given(**header))
    click.echo(f"Wrote {click.format_filename(output)}")


@cache.command("import")
@options.model
@_cache
@_output
def import_cache(model_path: Path, cache_path: Path, output: Path) -> None:
    """Make a calibration of a cache and its ONNX model, and list the tensors that it lacks."""
    from calib import tensorrt

    model = calib.load_model(model_path)
    check_output(output, model, model_path, cache_path)
    calibration, missing = tensorrt.import_cache(model, cache_path)
    calibration.save(output)
    click.echo(f"{calibration}; {len(missing)} tensors have none{':' if missing else ''}")
    for tensor in missing:
        click.echo(f"  {tensor}")
    click.echo(f"Wrote {click.format_filename(output)}")
