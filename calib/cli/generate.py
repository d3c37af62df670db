"""`calib generate`."""

from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import options
from calib.text import printable_lines

max_new_tokens_option = click.option(
    "--max-new-tokens",
    type=options.COUNT,
    default=40,
    show_default=True,
    help="The most tokens to generate for a prompt.",
)


@click.command(short_help="Generate text with a quantized Hugging Face model.")
@click.argument("folder", type=options.PATH)
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@max_new_tokens_option
def generate(folder: Path, prompts: tuple[str, ...], max_new_tokens: int) -> None:
    """Generate text with the FOLDER that `calib quantize` wrote. A PROMPT may be an audio file."""
    with calib.huggingface.open_folder(folder) as model:
        answer(model, prompts, max_new_tokens)


def answer(model: Any, prompts: tuple[str, ...], max_new_tokens: int) -> None:
    for prompt in prompts:
        click.echo(printable_lines(model.text_for(prompt, max_new_tokens=max_new_tokens)))
