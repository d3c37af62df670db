"""Texts from a file or a folder."""

import csv
import io
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from calib.errors import DataError
from calib.files import read_text

TEXT_SUFFIXES = (".csv", ".jsonl", ".md", ".tsv", ".txt")
_MAX_MIB = 256


def files_in(folder: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """In a fixed order, from all levels, without hidden files."""
    files = (each for each in sorted(folder.rglob("*")) if each.is_file())
    shown = (x for x in files if not any(p.startswith(".") for p in x.relative_to(folder).parts))
    return [each for each in shown if suffixes is None or each.suffix.lower() in suffixes]


def read_texts(path: Path) -> list[Any]:
    """A text for each line of a file, or each row of a table. In a folder, each file is a text."""
    if path.is_dir():
        texts = (_content(file).strip() for file in files_in(path, (".md", ".txt")))
        return list(filter(None, texts))
    content, suffix = _content(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _rows(content, path)
    lines = [(n, line.strip()) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    if suffix in (".json", ".jsonl"):
        return [_parsed(line, number, path) for number, line in lines]
    return [line for _, line in lines]


def _content(path: Path) -> str:
    text = read_text(path, "text file", _MAX_MIB, DataError)
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _parsed(line: str, number: int, path: Path) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(f"Line {number} of {path} is not JSON; give one text a line.") from error


def _rows(content: str, path: Path) -> list[dict[str, str]]:
    """Spreadsheets part the cells with a comma, a semicolon or a tab."""
    content = content.lstrip("\n")
    if content.lower().startswith("sep="):
        content = content.partition("\n")[2]
    delimiter = max(",;\t", key=content.partition("\n")[0].count)
    lines = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True)
    try:
        header, rows = next(lines, []), list(lines)
    except csv.Error as error:
        raise DataError(f"{path} is not a table: {error}") from error
    keys = [key.strip().lower() for key in header]
    table = []
    for number, cells in enumerate(rows, 2):
        if any(cell.strip() for cell in cells[len(keys) :]):
            raise DataError(f"Row {number} of {path} has more cells than the first, its header.")
        if any(cells):
            table.append(dict(zip(keys, map(str.strip, cells), strict=False)))
    return table
