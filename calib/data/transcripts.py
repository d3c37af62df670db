"""What is said in each clip, from the files that speech data sets come with."""

from __future__ import annotations

import csv
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any

from calib.errors import CalibWarning, DataError
from calib.files import read_text

# Each in order of preference, for tables that have several of them.
TEXT_KEYS = ("text", "sentence", "transcript", "transcription", "normalized_text")
_FILE_KEYS = (
    *("file_name", "filename", "audio_filepath", "audio_path", "wav_filename", "path", "file"),
    *("audio", "wav", "clip", "id"),
)
_TABLES = ("metadata", "manifest", "transcripts")
_TABLE_SUFFIXES = (".csv", ".json", ".jsonl", ".tsv", ".txt")
_MARKS = "\t|;,"  # Between cells.
_MAX_MIB = 256


def read_transcripts(source: Path, clips: Sequence[Path], root: Path) -> list[str]:
    """One for each of the clips under `root`, from a table or from a folder like theirs."""
    if not source.is_dir():
        found = _from_tables([source], clips)
    else:
        found = _from_folder(source, clips, root)
    if not any(found.values()):  # Some clips may be silent, but not all.
        found = {}
    if missing := [clip for clip in clips if clip not in found]:
        raise DataError(
            f"{source} has no transcript for {len(missing)} of the {len(clips)} clips, such as "
            f"{missing[0]}. Give a line for each clip, with its file's name and then its text, or "
            "a .txt file named like it"
        )
    return [found[clip] for clip in clips]


def find_transcripts(clips: Sequence[Path], root: Path) -> list[str] | None:
    """Those that lie among the clips, if every clip has one."""
    found = _from_folder(root, clips, root)
    missing = [clip for clip in clips if clip not in found]
    if found and missing:
        message = (
            f"the transcripts in {root} are unused: {len(missing)} of the {len(clips)} clips have"
            f" none, such as {missing[0]}"
        )
        warnings.warn(message, CalibWarning, stacklevel=2)
    return None if missing else [found[clip] for clip in clips]


def read_sentences(path: Path) -> list[str] | None:
    """For clips that have no names, a transcript on each line. `None` if they are not sentences."""
    lines = [line.strip() for line in _lines(path)] if path.suffix.lower() == ".txt" else []
    sentences = [line for line in lines if re.search(r"^\D*[^\W\d] [^\W\d]\D*$", line)]
    return lines if 2 * len(sentences) > len(lines) else None


def _from_folder(folder: Path, clips: Sequence[Path], root: Path) -> dict[Path, str]:
    places = {folder / parent for clip in clips for parent in clip.relative_to(root).parents}
    tables = (file for place in sorted(places) for file in sorted(place.glob("*")))
    found = _from_tables(filter(_is_table, tables), clips)
    for clip in clips:
        twin = folder / clip.relative_to(root)
        for file in (twin.with_suffix(".txt"), twin.with_name(f"{twin.name}.txt")):
            if file.is_file():
                _add(found, clip, " ".join(_lines(file)), file)
    return found


def _is_table(file: Path) -> bool:
    name = file.name.lower()
    is_usual = file.stem.lower() in _TABLES and file.suffix.lower() in _TABLE_SUFFIXES
    return (is_usual or name.endswith("trans.txt")) and not name.startswith(".") and file.is_file()


def _from_tables(tables: Iterable[Path], clips: Sequence[Path]) -> dict[Path, str]:
    by_name = defaultdict(list)
    for clip in clips:
        for name in {clip.name.casefold(), clip.stem.casefold()}:
            by_name[name].append(clip)
    found: dict[Path, str] = {}
    for table in tables:
        for name, text in _entries(table):
            path = PurePosixPath(name.replace("\\", "/"))
            named = by_name.get(path.name.casefold(), [])
            if len(named) > 1:
                named = _in_folder(named, path, table)
            for clip in named:  # A table may also list clips that are not here.
                _add(found, clip, text, table)
    return found


def _in_folder(clips: list[Path], path: PurePosixPath, table: Path) -> list[Path]:
    """Of clips that share a name, those in the folder that the table means."""
    folder = (table.parent / path.parent).resolve()
    if beside := [clip for clip in clips if clip.parent.resolve() == folder]:
        return beside
    named = [x for x in clips if x.parts[-len(path.parts) : -1] == path.parts[:-1]]
    if len({clip.parent for clip in named}) > 1:
        raise DataError(f"{path} in {table} may be {named[0]} or {named[-1]}; give its folder too.")
    return named


def _add(found: dict[Path, str], clip: Path, text: str, source: Path) -> None:
    if found.setdefault(clip, text := " ".join(text.split())) != text:
        raise DataError(
            f"{clip} has two transcripts: {found[clip]!r}, and {text!r} in {source}. Keep one, or "
            "name the right file as the labels"
        )


def _lines(file: Path) -> list[str]:
    text = read_text(file, "file of transcripts", _MAX_MIB, DataError).rstrip("\x1a")
    return [line for line in re.split(r"\r\n?|\n", text) if line.strip()]


def _entries(table: Path) -> Iterable[tuple[str, str]]:
    """Each clip's name as the table spells it, and its text."""
    lines = _lines(table)
    if table.suffix.lower() in (".json", ".jsonl"):
        return [_entry(record, table) for record in _records(lines, table)]
    for number, line in enumerate(lines[:10]):  # A title may come before the header.
        for mark in _MARKS:
            keys = [_key(cell) for cell in line.split(mark)]
            if set(keys) & set(_FILE_KEYS) and set(keys) & set(TEXT_KEYS):
                return _under_header(keys, _rows(lines[number + 1 :], mark, table), mark, table)
    return _without_header(lines, table)


def _under_header(
    keys: list[str], rows: list[list[str]], mark: str, table: Path
) -> Iterator[tuple[str, str]]:
    for row in rows:
        if any(row[len(keys) :]) and keys[-1] not in TEXT_KEYS:
            raise DataError(f"A row of {table} has more cells than its header: {row}.")
        cells = [*row[: len(keys) - 1], _joined(row[len(keys) - 1 :], mark)]
        yield _entry(dict(zip_longest(keys, cells, fillvalue="")), table)


def _without_header(lines: list[str], table: Path) -> list[tuple[str, str]]:
    """A text has commas of its own, so only the mark that follows a clip's name counts."""
    marks = "\t|" if table.suffix.lower() == ".txt" else _MARKS
    firsts = [next((each for each in line if each in marks), "") for line in lines]
    mark = max(marks, key=firsts.count)
    if 2 * firsts.count(mark) <= len(lines):  # LibriSpeech's and Kaldi's have a space.
        return [(name, "".join(text)) for name, *text in (line.split(None, 1) for line in lines)]
    rows = _rows(lines, mark, table)
    if mark == "|":  # LJ Speech's last column has the numbers spelt out.
        return [(name, "".join(cells[-1:])) for name, *cells in rows]
    widths = {len(list(filter(None, row))) for row in rows}
    if len(widths) == 1 and max(widths) > 2:
        raise DataError(
            f"{table} has {max(widths)} columns, and starts with {rows[0]}. Name two of them "
            "file_name and text, in its first row"
        )
    return [(name.strip(), _joined(cells, mark)) for name, *cells in rows]


def _rows(lines: list[str], mark: str, table: Path) -> list[list[str]]:
    ended, is_plain = [f"{line}\n" for line in lines], mark in "\t|"
    try:
        rows = list(csv.reader(ended, delimiter=mark, skipinitialspace=True, strict=is_plain))
        if not is_plain or not any("\n" in x and mark in x for row in rows for x in row):
            return rows
    except csv.Error as error:
        if not is_plain:
            raise DataError(f"{table} is not a table: {error}") from error
    return [line.split(mark) for line in lines]  # Common Voice leaves quotation marks open.


def _joined(cells: list[str], mark: str) -> str:
    """A text whose own commas were not quoted."""
    return f"{mark} ".join(filter(None, cells))


def _records(lines: list[str], table: Path) -> list[Any]:
    """From JSON lines, a list of records, or one object of names and texts."""
    try:
        try:
            whole = json.loads("\n".join(lines))
        except ValueError:
            return [json.loads(line) for line in lines]
    except (ValueError, RecursionError) as error:
        raise DataError(f"{table} is neither JSON nor JSON lines: {error}") from error
    if isinstance(whole, Mapping) and not set(map(_key, whole)) & set(TEXT_KEYS):
        return [{"file": name, "text": text} for name, text in whole.items()]
    return whole if isinstance(whole, list) else [whole]


def _entry(record: Any, table: Path) -> tuple[str, str]:
    fields = {_key(key): x for key, x in record.items()} if isinstance(record, Mapping) else {}
    name, text = (
        next((fields[x] for x in keys if x in fields), None) for keys in (_FILE_KEYS, TEXT_KEYS)
    )
    name = name.get("path") if isinstance(name, Mapping) else name
    if not isinstance(name, str | int) or not isinstance(text, str | int | float):
        raise DataError(f"{table} has {record!r:.200}, where it needs a file_name and a text.")
    return str(name).strip(), str(text)


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(' "\t').lower())
