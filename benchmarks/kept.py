"""Calibrations and the peers' models, kept between runs under a digest of all that made them."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import calib
from benchmarks import peers
from benchmarks.peers import Feed
from calib.files import atomic_write

_PEER_PACKAGES = ("nncf", "onnx", "onnxruntime")
_CALIB_PACKAGES = ("numpy", "onnx", "onnx-ir", "onnxruntime")


def calibration(source: Path, feeds: list[Feed]) -> calib.Calibration:
    """With default settings."""
    recipe = (_calibrating_code(), *map(version, _CALIB_PACKAGES))
    path = kept(source, ".calib", feeds, recipe, lambda to: calib.calibrate(source, feeds).save(to))
    return calib.Calibration.load(path)


def peer_model(source: Path, feeds: list[Feed], peer: str, transformer: bool) -> Path:
    quantize = peers.peers(transformer)[peer]
    recipe = (_digest([Path(peers.__file__).read_bytes()]), *map(version, _PEER_PACKAGES))
    return kept(source, f".{peer}.onnx", feeds, recipe, lambda to: quantize(source, feeds, to))


def kept(
    source: Path, suffix: str, feeds: list[Feed], recipe: object, write: Callable[[Path], object]
) -> Path:
    """The file that `write` makes of a model and its data. It replaces any from other causes."""
    status, folder = source.stat(), source.with_suffix("")
    causes = repr((recipe, status.st_size, status.st_mtime_ns)).encode()
    data = (x.tobytes() for feed in feeds for x in feed.values())
    path = folder / f"{_digest([causes, *data])}{suffix}"
    if not path.exists():
        folder.mkdir(exist_ok=True)
        for stale in folder.glob(f"*{suffix}"):
            stale.unlink()
        with atomic_write(path) as scratch:
            write(scratch)
    return path


@cache
def _calibrating_code() -> str:
    """A digest of calib, less the two compilers, which take no part in calibrating."""
    package = Path(calib.__file__).parent
    compilers = {package / "backends" / name for name in ("tvm", "relay")}
    files = (file for file in sorted(package.rglob("*.py")) if compilers.isdisjoint(file.parents))
    return _digest(file.read_bytes() for file in files)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
