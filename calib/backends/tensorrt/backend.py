"""The routes by which scales reach TensorRT, and the files that each of them needs."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.backends.base import Backend, Program, Runner
from calib.backends.export import Export
from calib.backends.tensorrt import builder, calibrator, device, library
from calib.backends.tensorrt.cache import read_cache
from calib.backends.tensorrt.feed import EvenBatches, SavedBatches
from calib.backends.tensorrt.graph import PLACEMENT, to_half
from calib.backends.tensorrt.profiles import engine_shapes
from calib.backends.tensorrt.runner import TensorRTRunner
from calib.backends.tensorrt.scales import write_cache
from calib.calibration import Calibration
from calib.data import record
from calib.errors import CalibWarning, OptionError
from calib.graph import Model
from calib.graph.storage import read_onnx, write_onnx
from calib.plan.placement import Placement

ROUTES = ("explicit", "calibrator", *calibrator.ALGORITHMS)

# What lies beside the Q/DQ graph on the routes that use a calibrator.
_FLOAT_GRAPH = "float.onnx"
_CACHE = "scales.cache"
_BATCHES = "batches"
_ASSUMED_VERSION = "10.16.1"  # For a cache's header, where no installed TensorRT decides.


class TensorRTBackend(Backend):
    """TensorRT, on an NVIDIA GPU.

    Args:
        route: `"explicit"` (Q/DQ) and `"calibrator"` (a cache) carry the calibration's scales; by
            default the installed version picks one. With `"entropy"` and `"minmax"` TensorRT
            finds its own.
        data: What TensorRT calibrates on, for the last two routes.
        fp16: Whether what is not INT8 may be FP16.
        transfers: Whether timings include the copies to and from the GPU.
    """

    name = "tensorrt"
    module = "tensorrt"
    extra = "tensorrt"
    schemes = ("symmetric",)
    precisions = ("fp32", "fp16", "int8")

    def __init__(
        self,
        route: str | None = None,
        data: Any = None,
        fp16: bool = False,
        transfers: bool = True,
        label: str | None = None,
    ) -> None:
        super().__init__(label=label)
        if route not in (None, *ROUTES):
            raise OptionError(f"unknown route {route!r}; choose from {', '.join(ROUTES)}")
        self._calibrates_itself = route in calibrator.ALGORITHMS
        if data is not None and not self._calibrates_itself:
            raise OptionError('data is only for the routes "entropy" and "minmax"')
        self._route, self._data, self._fp16, self._transfers = route, data, fp16, transfers
        self.can_be_simulated = not self._calibrates_itself

    @property
    def options(self) -> dict[str, Any]:
        # The data reaches another process as files, beside the program.
        own = {"route": self._route, "fp16": self._fp16, "transfers": self._transfers}
        return {**super().options, **own}

    @property
    def route(self) -> str:
        if self._route is not None:
            return self._route
        installed = library.find()
        return "calibrator" if installed and installed.before_10 else "explicit"

    def require(self) -> None:
        installed = library.load()
        device.require_gpu()
        if self.route != "explicit":
            installed.require_calibrators()

    def versions(self) -> dict[str, str]:
        installed = library.find()
        return {installed.name: installed.trt.__version__} if installed else {}

    def placement(self, target: str | None) -> Placement:
        return PLACEMENT

    def finish_export(self, export: Export, model: Model, calibration: Calibration) -> Export:
        program = export.program
        if not self._uses_calibrator(program):
            installed = library.find()
            if "fp16" in self._allowed(program) and (not installed or installed.strongly_typed):
                to_half(program.graph)
            return export
        if not self._calibrates_itself:
            # Layers that stay float keep their exact weights.
            kept = replace(calibration, excluded=(*calibration.excluded, *export.float_ops))
            adjusted = kept.adjusted(model, rounded=True)
            write_onnx(adjusted.onnx, program.graph.with_name(_FLOAT_GRAPH))
            version = library.installed_version() or _ASSUMED_VERSION
            cache = program.graph.with_name(_CACHE)
            write_cache(calibration, cache, model=adjusted, version=version)
            return export
        if self._data is None:
            raise OptionError(f"the route {self.route!r} needs data for TensorRT to calibrate on")
        if calibration.excluded:
            warnings.warn(
                f"the route {self.route!r} cannot keep the excluded nodes in float, since TensorRT "
                'finds a scale for every tensor; the routes "explicit" and "calibrator" can',
                CalibWarning,
                stacklevel=4,
            )
        write_onnx(model.onnx, program.graph.with_name(_FLOAT_GRAPH))
        with record(self._data, model.inputs) as recording:
            saved = SavedBatches(program.graph.with_name(_BATCHES))
            saved.write(EvenBatches(recording, model.inputs))
        return Export(program, export.scheme)  # Our placement says nothing of TensorRT's own.

    def build(self, program: Program) -> bytes:
        """The serialized engine. TensorRT-RTX needs no GPU for this."""
        installed = library.load()
        graph, int8 = program.graph, None
        if self._uses_calibrator(program):
            graph, int8 = graph.with_name(_FLOAT_GRAPH), self._calibrator(installed, program)
        return builder.build(installed, graph, engine_shapes(program), self._allowed(program), int8)

    def open(self, program: Program, threads: int | None) -> Runner:
        return TensorRTRunner(library.load(), self.build(program), program, self._transfers)

    def save(self, program: Program, path: Path) -> None:
        graph = program.graph
        if self._uses_calibrator(program):
            graph, cache = graph.with_name(_FLOAT_GRAPH), graph.with_name(_CACHE)
            if not cache.exists():  # TensorRT has yet to calibrate.
                self.require()
                self.build(program)
            elif library.installed_version() is None:
                warnings.warn(
                    f"no TensorRT with calibrators is installed, so the cache is marked for "
                    f"{_ASSUMED_VERSION}; calib.tensorrt.write_cache writes one for other versions",
                    CalibWarning,
                    stacklevel=3,
                )
            shutil.copyfile(cache, path.with_name(f"{path.name}.cache"))
        write_onnx(read_onnx(graph), path)

    def _uses_calibrator(self, program: Program) -> bool:
        return program.precision == "int8" and self.route != "explicit"

    def _allowed(self, program: Program) -> set[str]:
        mixed = program.precision == "int8" and self._fp16
        return {"int8", "fp16"} if mixed else {program.precision}

    def _calibrator(
        self, installed: library.Library, program: Program
    ) -> calibrator.Int8Calibrator:
        cache = program.graph.with_name(_CACHE)
        if self._calibrates_itself:
            batches = SavedBatches(program.graph.with_name(_BATCHES))
            return calibrator.streaming(installed, self.route, program.inputs, batches, cache)
        return calibrator.serving(installed, "entropy", program.inputs, read_cache(cache).scales)
