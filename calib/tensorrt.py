"""For your own TensorRT build scripts: calibrators, calibration caches and engines."""

import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from calib.backends.export import export
from calib.backends.tensorrt import TensorRTBackend, library
from calib.backends.tensorrt.cache import read_cache
from calib.backends.tensorrt.calibrator import ALGORITHMS, Int8Calibrator, serving, streaming
from calib.backends.tensorrt.feed import EvenBatches
from calib.backends.tensorrt.importing import import_cache
from calib.backends.tensorrt.misreads import check_for_version
from calib.backends.tensorrt.pairing import check_pair, write_model
from calib.backends.tensorrt.scales import cache_scales, write_cache
from calib.calibration import Calibration
from calib.data import record
from calib.errors import OptionError
from calib.files import PathLike, atomic_write, check_writable
from calib.graph import ModelSource, load_model

__all__ = ["build_engine", "calibrator", "import_cache", "read_cache", "write_cache", "write_model"]


def calibrator(
    model: ModelSource, source: Any, *, algorithm: str = "entropy", cache: PathLike | None = None
) -> Int8Calibrator:
    """An `IInt8Calibrator` for TensorRT 8.6 or 10.

    Call its `attach(builder, network, config)`, and build inside `with calibrator:`. That raises
    what its callbacks raised, which TensorRT would swallow.

    Args:
        model: The float model that TensorRT will parse. For a calibration that rescaled tensors,
            as the default refinement may, that must be what `write_model` writes.
        source: A `Calibration`, whose scales TensorRT then uses; or anything that `as_loader`
            takes, for TensorRT to calibrate on.
        algorithm: `"entropy"` or `"minmax"`: the class to derive from, and so TensorRT's method.
        cache: Where to write the scales that TensorRT finds from data. It is never read.
    """
    if algorithm not in ALGORITHMS:
        raise OptionError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHMS)}")
    installed = library.load()
    installed.require_calibrators()
    if isinstance(source, Calibration):
        if cache is not None:
            raise OptionError("cache is for calibrating on data; write_cache writes a calibration")
        graph = check_pair(source, model, installed.version)
        return serving(installed, algorithm, source.inputs, cache_scales(source, graph))

    loaded = load_model(model)
    check_for_version(
        loaded.source, installed.version, "export it at opset 17, or use build_engine"
    )
    inputs = loaded.inputs
    recording = record(source, inputs)
    try:
        if cache is not None:
            check_writable(cache, "cache")
        batches = EvenBatches(recording, inputs)
    except BaseException:
        recording.close()
        raise
    weakref.finalize(batches, recording.close)
    return streaming(installed, algorithm, inputs, batches, None if cache is None else Path(cache))


def build_engine(
    model: ModelSource,
    calibration: Calibration,
    path: PathLike | None = None,
    *,
    precision: str = "int8",
    route: str | None = None,
    data: Any = None,
    fp16: bool = False,
    shapes: Mapping[str, Any] | None = None,
) -> bytes:
    """Build a serialized engine, and write it to `path` if one is given.

    `precision` is `"int8"`, `"fp16"` or `"fp32"`. `route`, `data` and `fp16` are as for
    `calib.backend("tensorrt")`, and `shapes` is as for `calib.quantize`.
    """
    backend = TensorRTBackend(route, data, fp16)
    if precision not in backend.precisions:
        raise OptionError(
            f"unknown precision {precision!r}; choose from {', '.join(backend.precisions)}"
        )
    loaded = calibration.model_for(model)
    if path is not None:
        check_writable(path, "engine")
    library.load()
    with tempfile.TemporaryDirectory(prefix="calib-") as folder:
        exported = export(
            backend, loaded, calibration, Path(folder), precision=precision, shapes=shapes
        )
        plan = backend.build(exported.program)
    if path is not None:
        with atomic_write(path, "engine") as scratch:
            scratch.write_bytes(plan)
    return plan
