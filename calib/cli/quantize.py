"""`calib quantize`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import models, options, values
from calib.cli.data import KINDS, Reader, reading_options
from calib.cli.generate import answer, max_new_tokens_option
from calib.cli.outputs import say, wrote
from calib.errors import OptionError
from calib.files import check_writable


@click.command(short_help="Write the quantized model that one backend deploys.")
@options.model
@click.option(
    "--calibration", "calibration_path", type=options.PATH, help="What `calib calibrate` wrote."
)
@click.option(
    "--calibration-data",
    "--data",
    "data",
    type=values.data,
    help=f"Calibrate on this data instead. {KINDS}",
)
@click.option("--limit", type=options.COUNT, help="The most samples of it to use.")
@options.method
@options.backend
@click.option(
    "-o",
    "--output",
    required=True,
    type=options.PATH,
    help="The file to write, or for a Hugging Face model the folder.",
)
@options.build
@click.option(
    "--prompt",
    "prompts",
    multiple=True,
    help="Then generate from this text or audio file. Repeatable.",
)
@max_new_tokens_option
@reading_options
@options.quiet
def quantize(
    model_path: Path,
    calibration_path: Path | None,
    data: str | None,
    limit: int | None,
    backend: str,
    output: Path,
    prompts: tuple[str, ...],
    max_new_tokens: int,
    reader: Reader,
    **build: Any,
) -> None:
    """Write the quantized model that one backend deploys, and list what stayed float."""
    method = options.given(**{key: build.pop(key) for key in options.METHOD})
    formats = method.pop("formats", None) if calibration_path else None
    if bool(calibration_path) == bool(data):
        raise OptionError("give either --calibration FILE or --data DATA")
    idle = options.given(limit=limit, inputs=reader.inputs, **reader.image_options, **method)
    if calibration_path and idle:
        raise OptionError(f"{options.flags(idle)}: only with --data")
    models.check_data(model_path, reader, data)
    calib.backend(backend)  # A misspelt name should not cost a calibration.

    model = models.open_model(model_path)
    if prompts:
        _check_prompts(model, prompts)
    if calibration_path:
        calibration = calib.Calibration.load(calibration_path)
    elif data:
        samples = models.open_data(reader, data, model, limit=limit)
    _check_output(model, output)
    if data:
        calibration = calib.calibrate(model, samples, **options.calibrate_arguments(method))
    plan = None
    if formats:
        plan = calibration.plan(model, backend, scheme=build["scheme"], target=build["target"])
        plan = plan.with_formats(formats)
    quantized = calib.quantize(model, calibration, backend, plan=plan, **options.given(**build))
    quantized.save(output)
    _describe(quantized)
    wrote(output)
    if prompts:
        with quantized.open() as opened:
            answer(opened, prompts, max_new_tokens)


def _check_prompts(model: Any, prompts: tuple[str, ...]) -> None:
    if not isinstance(model, calib.huggingface.Pretrained) or not model.card.gives_text:
        raise OptionError("--prompt: only for a Hugging Face model that generates or transcribes")
    calib.huggingface.feeds.drawn(model.card, prompts, None)


def _check_output(model: Any, output: Path) -> None:
    folder = calib.huggingface.folder
    if isinstance(model, calib.huggingface.Pretrained) and not folder.is_file_name(output):
        folder.check_folder(output)
    else:
        check_writable(output)


def _describe(quantized: Any) -> None:
    """A transformer has hundreds of float nodes, which would bury the rest."""
    if isinstance(quantized, calib.QuantizedPretrained):
        for name, graph in quantized.graphs.items():
            say(f"{name}: {graph}")
            if graph.plan is not None:
                say(graph.plan.summary())
        return
    say(quantized)
    for node, reason in quantized.float_ops.items():
        say(f"  {node}: {reason}")
    if quantized.plan is not None:
        say(quantized.plan.summary())
