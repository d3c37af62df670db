"""The routes by which scales reach TensorRT, and the files that each of them needs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.backends.base import Backend, Program, Runner
from calib.backends.export import Export, export
from calib.backends.tensorrt import builder, calibrator, device, library
from calib.backends.tensorrt.cache import check_version, format_cache, read_cache
from calib.backends.tensorrt.feed import EvenBatches, SavedBatches
from calib.backends.tensorrt.graph import PLACEMENT
from calib.backends.tensorrt.misreads import check_for_version, respell
from calib.backends.tensorrt.pairing import model_for_scales
from calib.backends.tensorrt.precision import allow_half, flag_exceptions
from calib.backends.tensorrt.profiles import engine_shapes
from calib.backends.tensorrt.runner import TensorRTRunner
from calib.backends.tensorrt.scales import cache_scales, header_version
from calib.backends.tensorrt.simulation import Simulation
from calib.calibration import Calibration
from calib.data import record
from calib.errors import OptionError
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.rules import as_layer
from calib.graph.storage import read_onnx, write_onnx
from calib.plan.placement import Placement

ROUTES = ("explicit", "calibrator", *calibrator.ALGORITHMS)

# What lies beside the Q/DQ graph on the routes that use a calibrator.
_FLOAT_GRAPH = "float.onnx"
_CACHE = "scales.cache"
_BATCHES = "batches"
_ANY_VERSION = "10.0"  # For a cache that is only served, under the header of the build's TensorRT.


class TensorRTBackend(Backend):
    """TensorRT, on an NVIDIA GPU.

    Args:
        route: `"explicit"` (Q/DQ) and `"calibrator"` (a cache) carry the calibration's scales; by
            default the installed version picks one. With `"entropy"` and `"minmax"` TensorRT
            finds its own.
        data: What TensorRT calibrates on, for the last two routes.
        fp16: Whether what is not INT8 may be FP16.
        transfers: Whether timings include the copies to and from the GPU.
        version: The TensorRT that will read the saved cache of the route `"calibrator"`, such as
            `"10.3.0"`; by default the installed one.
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
        version: str | None = None,
    ) -> None:
        super().__init__(label=label)
        if route not in (None, *ROUTES):
            raise OptionError(f"unknown route {route!r}; choose from {', '.join(ROUTES)}")
        self._calibrates_itself = route in calibrator.ALGORITHMS
        if data is not None and not self._calibrates_itself:
            raise OptionError('data is only for the routes "entropy" and "minmax"')
        if version is not None:
            check_version(version)
            if route != "calibrator":
                raise OptionError('version is only for the route "calibrator"')
        self._version = version
        self._route, self._data, self._fp16, self._transfers = route, data, fp16, transfers
        self.can_be_simulated = not self._calibrates_itself

    @property
    def options(self) -> dict[str, Any]:
        # The data reaches another process as files, beside the program.
        own = {"route": self._route, "fp16": self._fp16, "transfers": self._transfers}
        return {**super().options, **own} | ({"version": self._version} if self._version else {})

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

    def stand_in(self) -> Backend:
        return Simulation()

    def finish_export(self, export: Export, model: Model, calibration: Calibration) -> Export:
        if self._uses_calibrator(export.program):
            add_files = self._add_data if self._calibrates_itself else self._add_scales
            export = add_files(export, model, calibration)
        graph = ir.external_data.load_to_model(read_onnx(export.program.graph))
        if respell(graph) or "fp16" in self._allowed(export.program):
            self._write(graph, export.program.graph, export.program, calibration)
        else:
            self._check(graph)
        return export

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
            graph = graph.with_name(_FLOAT_GRAPH)
        if float32 := flag_exceptions(graph):
            raise OptionError(
                f"FP16 would spoil nodes such as {float32[:3]}, and a file for TensorRT 8.6 or for "
                "a calibrator cannot mark them. Use calib.tensorrt.build_engine, or save with "
                "fp16=False and build without FP16"
            )
        if self._uses_calibrator(program):
            path.with_name(f"{path.name}.cache").write_bytes(self._cache(program))
        write_onnx(read_onnx(graph), path)

    def _add_scales(self, exported: Export, model: Model, calibration: Calibration) -> Export:
        program, graph = exported.program, calibration.adjusted(model).onnx.graph
        scales = cache_scales(calibration, graph)
        unscaled = {
            name_of(layer.node): f"its input {layer.input.name!r} is kept out of the cache"
            for layer in map(as_layer, graph)
            if layer
            and layer.input.name not in scales
            and layer.node.name not in exported.float_ops
        }
        if unscaled:  # Such as the layers that share their input with an excluded one.
            reasons = calibration.exclusions | unscaled
            exported = export(
                TensorRTBackend("explicit"),
                model,
                replace(calibration, excluded=tuple(reasons), exclusion_reasons=reasons),
                program.graph.parent,
                precision="int8",
                shapes=program.shapes,
            )
        adjusted = model_for_scales(calibration, model, tuple(exported.float_ops))
        self._write(adjusted, program.graph.with_name(_FLOAT_GRAPH), program, calibration)
        program.graph.with_name(_CACHE).write_bytes(format_cache(scales, _ANY_VERSION))
        return exported

    def _add_data(self, exported: Export, model: Model, calibration: Calibration) -> Export:
        if self._data is None:
            raise OptionError(f"the route {self.route!r} needs data for TensorRT to calibrate on")
        if calibration.excluded:
            raise OptionError(
                f"the route {self.route!r} cannot keep the excluded nodes in float, since TensorRT "
                'finds a scale for every tensor; use the route "explicit" or "calibrator"'
            )
        program, original = exported.program, model.onnx.clone()
        respell(original)
        self._write(original, program.graph.with_name(_FLOAT_GRAPH), program, calibration)
        with record(self._data, model.inputs) as recording:
            saved = SavedBatches(program.graph.with_name(_BATCHES))
            saved.write(EvenBatches(recording, model.inputs))
        return Export(program, exported.scheme)  # Our placement says nothing of TensorRT's own.

    def _write(
        self, graph: ir.Model, path: Path, program: Program, calibration: Calibration
    ) -> None:
        self._check(graph)
        if "fp16" in self._allowed(program):
            allow_half(graph, path, calibration, calibrated=self._uses_calibrator(program))
        write_onnx(graph, path)

    def _check(self, graph: ir.Model) -> None:
        for version in filter(None, (self._version, library.installed_version())):
            check_for_version(graph, version, "use TensorRT 10 or later")

    def _cache(self, program: Program) -> bytes:
        path = program.graph.with_name(_CACHE)
        if not self._calibrates_itself:
            version = header_version(self._version)
            return format_cache(read_cache(path).scales, version)
        if not path.exists():  # TensorRT has yet to calibrate.
            self.require()
            self.build(program)
        return path.read_bytes()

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
