"""Putting several files in place as one.

A rename replaces a single file, so a kill between two renames would leave a model beside another's
weights. Here every step leaves the names on the old set or on the new one.
"""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from secrets import token_hex

from calib.files.contents import redirected, refers_to
from calib.files.paths import SCRATCH_PREFIX, PathLike, data_file

_PREFIX = f"{SCRATCH_PREFIX}switch-"


def move_in(files: list[Path], folder: Path) -> None:
    """Move finished files from one scratch folder into `folder`. The main one comes last."""
    for graph in files:
        weights = data_file(graph)
        if weights in files and refers_to(graph, weights.name):
            _move_in_with_weights(graph, [each for each in files if each != weights], folder)
            return
    _switch(files, folder)


def destination(path: PathLike) -> Path:
    """Where a write to `path` lands: the user's links are followed, a killed switch's are not."""
    real = Path(os.path.realpath(path))
    return real.parents[2] / real.name if real.parent.parent.name.startswith(_PREFIX) else real


def flush(file: Path) -> None:
    with file.open("rb") as written:
        os.fsync(written.fileno())


def _move_in_with_weights(graph: Path, files: list[Path], folder: Path) -> None:
    """Replace an ONNX model and its external data, so that a valid pair exists at every step.

    ONNX's readers refuse weights behind a link. So while the old weights are replaced, a temporary
    graph reads a spare copy of the new ones.
    """
    weights = data_file(graph)
    if not os.path.lexists(folder / weights.name):
        _move(weights, folder)
        _switch(files, folder)
        return
    aside = Path(tempfile.mkdtemp(dir=graph.parent))
    spare, stand_in = aside / _spare_name(weights, folder), aside / graph.name
    shutil.copyfile(weights, spare)
    stand_in.write_bytes(redirected(graph, weights.name, spare.name))
    for original, copy in ((weights, spare), (graph, stand_in)):
        flush(copy)
        shutil.copymode(original, copy)
    try:
        _move(spare, folder)
        _switch([stand_in if each == graph else each for each in files], folder)
        _move(weights, folder)
        _move(graph, folder)
    finally:
        if not refers_to(folder / graph.name, spare.name):
            (folder / spare.name).unlink(missing_ok=True)


def _spare_name(weights: Path, folder: Path) -> str:
    """A free name as long as that of the weights: `m.onnx.3fa9` for `m.onnx.data`."""
    while os.path.lexists(folder / (name := f"{weights.stem}.{token_hex(2)}")):
        pass
    return name


def _switch(files: list[Path], folder: Path) -> None:
    """Replace several files at once: route each through one symlink, flip it, then unroute."""
    targets = [folder / file.name for file in files]
    if len(files) == 1 or not any(map(os.path.lexists, targets)):
        for file in files:
            _move(file, folder)
        return
    hub = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
    try:
        if not _link_old_set(targets, hub):
            # FAT has no links. There a kill can leave the set without its main file, never mixed.
            targets[-1].unlink(missing_ok=True)
            for file in files:
                _move(file, folder)
            return
        for file in files:
            _move(file, hub / "new")
        for target in targets:
            _point(target, _detour(target, hub), hub)
        _point(hub / "current", Path("new"), hub)
    finally:
        _remove_detours(targets, hub)


def _link_old_set(targets: list[Path], hub: Path) -> bool:
    """Make `hub/current` show the files as they are now. False if the disk takes no links."""
    for name in ("old", "new"):
        (hub / name).mkdir()
    try:
        (hub / "current").symlink_to("old")
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP):
            return False
        raise
    hub.chmod(0o755)  # Whoever may read the files must be able to follow the links.
    for target in filter(Path.exists, targets):
        try:
            os.link(target.resolve(), hub / "old" / target.name)
        except OSError:  # It is another user's, or on another disk.
            shutil.copy2(target, hub / "old" / target.name)
    return True


def _remove_detours(targets: list[Path], hub: Path) -> None:
    """Replace each link by what it shows. If that fails the hub stays, since it holds the files."""
    for target in targets:
        if target.is_symlink() and target.readlink() == _detour(target, hub):
            if target.exists():
                _move(hub / "current" / target.name, target.parent)
            else:
                target.unlink()
    shutil.rmtree(hub, ignore_errors=True)


def _detour(target: Path, hub: Path) -> Path:
    return Path(hub.name, "current", target.name)


def _point(link: Path, to: Path, hub: Path) -> None:
    (hub / "link").symlink_to(to)
    (hub / "link").replace(link)


def _move(file: Path, folder: Path) -> None:
    file.replace(folder / file.name)
