"""Writing files so that no input is harmed, and a failure never leaves half of an output."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calib.errors import BackendUnavailableError, CalibError, OptionError
from calib.files import streams
from calib.files.contents import models_that_read, source_in
from calib.files.inputs import input_at, note_output
from calib.files.paths import SCRATCH_PREFIX, PathLike, data_file
from calib.files.switch import destination, flush, move_in


def check_writable(path: PathLike, kind: str | None = None) -> None:
    """Refuse an output path now, rather than after the work that would fill it."""
    if streams.is_stream(path):
        return
    target = destination(path)
    folder = target.parent if os.path.islink(path) else Path(path).parent  # noqa: PTH114
    with _explained(path):
        if not target.parent.is_dir():
            raise CalibError(f"cannot write {path}: there is no folder {folder}")
        _check_replaceable(target, path, kind)
        if not os.access(target.parent, os.W_OK):
            raise CalibError(f"cannot write {path}: the folder {folder} is read-only")


def check_result_path(path: PathLike) -> None:
    """Like `check_writable`, for a result, which must also never replace a model or data."""
    check_writable(path)
    _check_content(destination(path), path, [])


@contextmanager
def atomic_write(path: PathLike, kind: str = "output") -> Iterator[Path]:
    """Give a scratch path to write to, which replaces `path` only if the block succeeds.

    Files written beside the scratch path, such as a model's weights, are checked like it and move
    with it as one set. `kind` says what is saved: a save may replace its own earlier output, even
    after that was read.
    """
    check_writable(path, kind)
    is_stream = streams.is_stream(path)
    target = Path(path) if is_stream else destination(path)
    beside = None if is_stream else target.parent
    with _explained(path), tempfile.TemporaryDirectory(None, SCRATCH_PREFIX, beside) as folder:
        scratch = Path(folder, target.name)
        with _blamed_on(path, scratch):
            yield scratch
        files = [*sorted(set(scratch.parent.iterdir()) - {scratch}), scratch]
        if not is_stream:
            _replace(files, target, path, kind)
        elif len(files) == 1:
            streams.pour(scratch, path)
        else:
            raise CalibError(f"cannot write {path}: it is no file, so {files[0].name} has no place")


def _replace(files: list[Path], target: Path, path: PathLike, kind: str) -> None:
    for file in files:
        old = target.with_name(file.name)
        shown = path if old == target else f"{path} with its {file.name}"
        _check_replaceable(old, shown, kind)
        _check_content(old, shown, files)
        _check_weights_are_its_own(old, file, files)
    for file in files:
        flush(file)  # A full disk may show only now, so nothing has moved yet.
        _inherit_access(file, target.with_name(file.name), target)
    move_in(files, target.parent)
    for file in files:
        note_output(target.with_name(file.name), kind)


def _check_replaceable(old: Path, shown: PathLike, kind: str | None) -> None:
    if old.is_dir():
        raise CalibError(f"cannot write {shown}: it is a folder")
    if old.exists() and not old.is_file():
        raise CalibError(f"cannot write {shown}: {old.name} is not a regular file")
    if read := input_at(old, kind):
        alias = "" if Path(read).name == old.name else f" ({read})"
        raise OptionError(f"cannot write {shown}: it is also an input{alias}; choose another name")


def _check_content(old: Path, shown: PathLike, files: list[Path]) -> None:
    """Refuse to replace a model, weights or data with something else, even if never read here."""
    new = {file.name: file for file in files}
    held = source_in(old)
    if held and old.name in new and source_in(new[old.name]) == held:
        return
    if models := [model.name for model in models_that_read(old) if model.name not in new]:
        held = f"the weights of {models[0]}"
    if held:
        raise OptionError(
            f"cannot write {shown}: it holds {held}; choose another name, or delete it first"
        )


def _check_weights_are_its_own(old: Path, file: Path, files: list[Path]) -> None:
    """Refuse to replace a lone data file, which a renamed model may still read."""
    weights = data_file(old)
    if data_file(file) in files and weights.exists() and not old.exists():
        raise CalibError(
            f"cannot write {old}: {weights.name} exists and may hold another model's weights; "
            "choose another name, or delete it"
        )


def _inherit_access(file: Path, old: Path, main: Path) -> None:
    """Keep the mode and owner. A new side file is as private as the file that it belongs to."""
    if earlier := next((each.stat() for each in (old, main) if each.exists()), None):
        for owner in (-1, earlier.st_uid):  # Only root may give a file away.
            with suppress(OSError):
                os.chown(file, owner, earlier.st_gid)
        with suppress(PermissionError):  # FAT has no modes.
            file.chmod(stat.S_IMODE(earlier.st_mode))


@contextmanager
def _explained(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CalibError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _blamed_on(path: PathLike, scratch: Path) -> Iterator[None]:
    """Make a writer's errors name the user's file, not the scratch file."""
    try:
        yield
    except CalibError as error:
        message = str(error).replace(str(scratch), str(path))
        is_about_settings = isinstance(error, OptionError | BackendUnavailableError)
        if not is_about_settings and not message.startswith(f"cannot write {path}"):
            message = f"cannot write {path}: {message}"
        error.args = (message,)
        raise
    except RuntimeError as error:  # Native code reports a failed write this way.
        cause = str(error).strip().replace(str(scratch), str(path))
        raise CalibError(f"cannot write {path} (is the disk full?): {cause}") from error
