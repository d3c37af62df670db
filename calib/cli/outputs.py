"""What commands write: checked before the work, so that nothing is lost."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from calib.errors import OptionError
from calib.files import check_writable

if TYPE_CHECKING:
    from calib.analysis import Sensitivity, Tuning
    from calib.comparison import Report
    from calib.graph import Model

# Data files go by many names, and shards by none in particular.
_NEVER_DATA = (".calib", ".json")


def check_output(output: Path, model: Model | None, *inputs: Path | str | None) -> None:
    """Refuse an output that cannot be written, or that is a file the command reads."""
    check_writable(output)
    if not output.exists():
        return
    for file in (*(_weight_files(model) if model else ()), *_files(inputs)):
        if file.exists() and file.samefile(output):
            raise OptionError(f"cannot write {output}: it is also an input; choose another name")


def show(result: Report | Sensitivity | Tuning, json_path: Path | None) -> None:
    """Print a result, and save it if asked."""
    try:
        click.echo(result)
    finally:
        if json_path:  # A closed pipe must not cost the file, nor a full disk the table.
            result.save(json_path)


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
