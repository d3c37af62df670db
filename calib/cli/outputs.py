"""What commands write: checked before the work, so that nothing is lost."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path

import click

from calib.cli import options
from calib.errors import OptionError
from calib.files import check_result_path
from calib.text import printable

page_options = options.together(
    click.option(
        "--html", "html_path", type=options.PATH, help="Also write a page with charts here."
    ),
    click.option(
        "--markdown",
        "markdown_path",
        type=options.PATH,
        help="Also write a summary, as for CI, here.",
    ),
)


def check_outputs(**outputs: Path | None) -> None:
    """Refuse the outputs, by option, that cannot be written. Call it once all inputs are open."""
    asked = {name: path for name, path in outputs.items() if path}
    for (first, path), (second, other) in combinations(asked.items(), 2):
        if os.path.realpath(path) == os.path.realpath(other):
            raise OptionError(f"--{first} and --{second} both name {path}")
    for path in asked.values():
        check_result_path(path)


def show(result: object, *files: tuple[Path | None, Callable[[Path], object]]) -> None:
    """Print a result, and write each file that has a path.

    A closed pipe must not cost the files, nor one file's failure the table or the other files.
    """
    with ExitStack() as afterwards:
        for path, write in reversed(files):
            if path:
                afterwards.callback(write, path)
        click.echo(result)


def say(line: object) -> None:
    """Print a line that holds names from models and files, which must not act on the terminal."""
    click.echo(printable(str(line)))


def wrote(path: Path, remark: str = "") -> None:
    say(f"Wrote {click.format_filename(path)}{remark}")
