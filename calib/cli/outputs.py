"""What commands write: checked before the work, so that nothing is lost."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import click

from calib.cli import options
from calib.errors import OptionError
from calib.files import check_result_path, check_writable
from calib.text import printable

if TYPE_CHECKING:
    from calib.graph import Model

# Data files go by many names, and shards by none in particular.
_NEVER_DATA = (".calib", ".json", ".html", ".md")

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


def check_output(output: Path, model: Model | None, *inputs: Path | str | None) -> None:
    """Refuse an output that cannot be written, or that is a file the command reads."""
    check_writable(output)
    if not output.exists():
        return
    for file in (*(_weight_files(model) if model else ()), *_files(inputs)):
        if file.exists() and file.samefile(output):
            raise OptionError(f"cannot write {output}: it is also an input; choose another name")


def distinct(**outputs: Path | None) -> list[Path]:
    """The outputs that were asked for, unless two options name the same file."""
    asked = {name: path for name, path in outputs.items() if path}
    for (first, path), (second, other) in combinations(asked.items(), 2):
        if path.resolve() == other.resolve():
            raise OptionError(f"--{first} and --{second} both name {path}")
    return list(asked.values())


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


def _files(inputs: tuple[Path | str | None, ...]) -> Iterator[Path]:
    for path in map(Path, filter(None, inputs)):
        yield path
        if path.is_dir():
            yield from (file for file in path.rglob("*") if file.suffix not in _NEVER_DATA)


def _weight_files(model: Model) -> set[Path]:
    from onnx_ir import ExternalTensor

    return {
        Path(value.const_value.path)
        for graph in model.source.graphs()
        for value in graph.initializers.values()
        if isinstance(value.const_value, ExternalTensor)
    }
