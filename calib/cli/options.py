"""Options that several commands share. One left out is `None`, so the API's default holds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from calib import progress
from calib.cli import values

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

COUNT = click.IntRange(min=1)
COUNT.name = "count"  # What --help and errors call it.
# The API says what is wrong with a path, in the same words for every caller.
PATH = click.Path(readable=False, path_type=Path)
SCHEME = click.Choice(["symmetric", "asymmetric"])


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator, listed by `--help` in this order."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def given(**options: Any) -> dict[str, Any]:
    """Those of the options that the user set."""
    return {name: value for name, value in options.items() if value not in (None, (), {})}


def flags(options: dict[str, Any]) -> str:
    """How the user spelled these options."""
    parameters = click.get_current_context().command.params
    spelled = {parameter.name: parameter.opts[-1] for parameter in parameters}
    return ", ".join(spelled.get(name, f"--{name}") for name in options)


def calibrate_arguments(method: dict[str, Any]) -> dict[str, Any]:
    """The API's names for the `method` options. `--min-sqnr-db` is taken by the gate."""
    return {("min_sqnr_db" if key == "floor_db" else key): value for key, value in method.items()}


def _show_progress(ctx: click.Context, option: click.Parameter, quiet: bool) -> None:
    if not quiet:
        ctx.find_root().with_resource(progress.shown())


def _override(text: str) -> tuple[str, str | tuple[float, ...]]:
    name, _, choice = text.rpartition("=")
    if not name or not choice:
        raise click.BadParameter(f"expected TENSOR=CALIBRATOR or TENSOR=LOW,HIGH, not {text!r}")
    return name, choice if choice[0].isalpha() else values.numbers(choice)


def _formats(ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    return values.layer_formats(texts)


model = click.argument("model_path", metavar="MODEL", type=PATH)

calibration = click.option(
    "--calibration",
    "calibration_path",
    required=True,
    type=PATH,
    help="What `calib calibrate` wrote.",
)

backend = click.option(
    "--backend",
    default="onnxruntime",
    show_default=True,
    metavar="NAME",
    help="One of those that `calib backends` lists.",
)

formats = click.option(
    "--formats",
    "--format",
    "formats",
    multiple=True,
    callback=_formats,
    metavar="[LAYERS=]FORMAT",
    help="A format such as w8a16 or w4a8, for all layers or for some by name, glob or operator "
    "type, as in 'stem*=float'. Repeatable; the last that matches wins.",
)

floor = click.option(
    "--floor-db",
    type=float,
    help="The SQNR that calibration must reach, by moving layers to finer formats.  [default: 18]",
)

json = click.option("--json", "json_path", type=PATH, help="Also write the report here.")

quiet = click.option(
    "-q",
    "--quiet",
    is_flag=True,
    expose_value=False,
    callback=_show_progress,
    help="Hide progress. Results, warnings and errors always show.",
)

METHOD = ("calibrator", "refine", "formats", "floor_db", "exclude", "overrides")
method = together(
    click.option(
        "--calibrator",
        metavar="NAME[:VALUE]",
        help="min-max, average-max, moving-average[:0.1], percentile[:99.99], entropy, mse, "
        "global:8 or a plugin's.  [default: mse]",
    ),
    click.option(
        "--refine",
        callback=lambda ctx, option, text: text and text.split(","),
        metavar="PRESET",
        help="How hard to work at recovering accuracy: none, fast or best, or passes joined by "
        "commas.  [default: fast]",
    ),
    formats,
    floor,
    click.option(
        "--exclude",
        multiple=True,
        metavar="NODE",
        help="Keep nodes in float, by name, glob or operator type. Repeatable.",
    ),
    click.option(
        "--override",
        "overrides",
        multiple=True,
        type=_override,
        callback=lambda ctx, option, pairs: dict(pairs),
        metavar="TENSOR=METHOD",
        help="Another calibrator for a tensor, or a range, as in x=min-max or x=0,6. Repeatable.",
    ),
)

grids = together(
    click.option(
        "--scheme",
        type=SCHEME,
        help="How ranges become integers.  [default: the backend's best]",
    ),
    click.option(
        "--target",
        help="The one kind of CPU to build for.  "
        "[default: any for ONNX and OpenVINO files, else this machine's]",
    ),
)

build = together(
    grids,
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        type=values.named_shape,
        callback=lambda ctx, option, pairs: dict(pairs),
        metavar="NAME=SHAPE",
        help="An input's shape, as in x=1x3x224x224, or x=MIN,OPT,MAX. Repeatable.  "
        "[default: those seen in calibration]",
    ),
)
