"""From a calibration to a TensorRT cache."""

import onnx_ir as ir

from calib.backends.tensorrt.cache import ALGORITHMS, check_version, format_cache
from calib.backends.tensorrt.library import installed_version
from calib.backends.tensorrt.pairing import check_pair
from calib.calibration import Calibration
from calib.errors import OptionError
from calib.files import PathLike, atomic_write
from calib.graph import ModelSource
from calib.plan.fragile import fragile_tensors


def cache_scales(calibration: Calibration, graph: ir.Graph | None = None) -> dict[str, float]:
    """The symmetric scale of every tensor that may be quantized. TensorRT keeps the rest float.

    `graph` is the one that TensorRT parses, where refinement may have given layers new inputs.
    """
    calibration = calibration.in_8_bits()
    infinite = (name for name, tensor in calibration.statistics.items() if tensor.has_infinity)
    withheld = {*calibration.float_only, *infinite}
    if graph is not None:
        withheld.update(fragile_tensors(graph, calibration.excluded))
    return {
        name: calibration.qparams(name, "symmetric").scale
        for name in calibration.ranges
        if name not in withheld
    }


def write_cache(
    calibration: Calibration,
    path: PathLike,
    *,
    model: ModelSource | None = None,
    version: str | None = None,
    algorithm: str = ALGORITHMS[0],
) -> None:
    """Write the calibration's scales for `trtexec --calib`, or for any INT8 calibrator.

    Args:
        calibration: The source of the scales.
        path: The file to write.
        model: The model that TensorRT will parse. A calibration that rescaled tensors needs it,
            and it must then be what `write_model` writes.
        version: The TensorRT that will read it, such as "10.3.0"; by default the installed one.
            TensorRT ignores a cache from another version.
        algorithm: What the header claims; it must be the reading calibrator's.
    """
    version = _header_version(version)
    graph = check_pair(calibration, model, version)
    content = format_cache(cache_scales(calibration, graph), version, algorithm)
    with atomic_write(path, "cache") as scratch:
        scratch.write_bytes(content)


def _header_version(version: str | None) -> str:
    """The version for the header. It is never guessed, as `trtexec` ignores a cache of another."""
    version = version or installed_version()
    if version is None:
        raise OptionError(
            "a cache names the TensorRT that will read it, and none with calibrators is "
            "installed here; give its version, such as 10.3.0"
        )
    check_version(version)
    return version
