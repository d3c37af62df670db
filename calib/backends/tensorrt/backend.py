"""The routes by which scales reach TensorRT, and the files that each of them needs."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.backends import kernel_rows
from calib.backends.export import Export
from calib.backends.tensorrt import builder, calibrator, device, library
from calib.backends.tensorrt.cache import check_version, format_cache, read_cache
from calib.backends.tensorrt.feed import SavedBatches
from calib.backends.tensorrt.float_export import BATCHES, CACHE, FLOAT_GRAPH, add_data, add_scales
from calib.backends.tensorrt.misreads import check_for_version, respell
from calib.backends.tensorrt.precision import allow_half, flag_exceptions
from calib.backends.tensorrt.profiles import engine_shapes
from calib.backends.tensorrt.runner import TensorRTRunner
from calib.backends.tensorrt.simulation import Simulation
from calib.calibration import Calibration
from calib.errors import CalibWarning, OptionError
from calib.graph import Model
from calib.graph.storage import read_onnx, write_onnx
from calib.interface.base import Backend, Program, Runner
from calib.plan.placement import Placement
from calib.plan.plan import Plan

ROUTES = ("explicit", "calibrator", *calibrator.ALGORITHMS)


class TensorRTBackend(Backend):
    """TensorRT, on an NVIDIA GPU.

    Args:
        route: `"explicit"` (Q/DQ) and `"calibrator"` (a cache) carry the calibration's scales; by
            default the installed version picks one. With `"entropy"` and `"minmax"` TensorRT
            finds its own.
        data: What TensorRT calibrates on, for the last two routes.
        fp16: Whether what is not INT8 may be FP16, unless its values need float32.
        transfers: Whether timings include the copies to and from the GPU.
        version: The TensorRT that will read the saved cache of the route `"calibrator"`, such as
            `"10.3.0"`; by default the installed one.
    """

    name = "tensorrt"
    module = "tensorrt"
    extra = "tensorrt"
    schemes = ("symmetric",)
    precisions = ("fp32", "fp16", "int8")
    targets = ()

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
        return kernel_rows.tensorrt()

    def stand_in(self) -> Backend:
        return Simulation()

    def follows_graph(self, program: Program) -> bool:
        return not self._uses_calibrator(program)

    def respell(self, model: ir.Model, excluded: Collection[str]) -> None:
        respell(model)
        for version in filter(None, (self._version, library.installed_version())):
            check_for_version(model, version, "use TensorRT 10 or later")

    def finish_export(self, export: Export, model: Model, calibration: Calibration) -> Export:
        program = export.program
        if self._uses_calibrator(program) and export.plan:
            _refuse_named_formats(export.plan, self.route)
        if self._uses_calibrator(program) and self._calibrates_itself:
            export = add_data(export, model, calibration, self.route, self._data)
        elif self._uses_calibrator(program):
            export = add_scales(export, model, calibration, TensorRTBackend("explicit"))
        if "fp16" in self._allowed(program):
            for path in {program.graph, self._parsed(program)}:
                graph = ir.external_data.load_to_model(read_onnx(path))
                allow_half(graph, calibration, calibrated=self._uses_calibrator(program))
                write_onnx(graph, path)
        return export

    def build(self, program: Program) -> bytes:
        """The serialized engine. TensorRT-RTX needs no GPU for this."""
        cache = None if self._calibrates_itself else program.graph.with_name(CACHE)
        return self._build(program, self._parsed(program), cache)

    def open(self, program: Program, threads: int | None) -> Runner:
        return TensorRTRunner(library.load(), self.build(program), program, self._transfers)

    def open_saved(self, program: Program, path: Path) -> Runner:
        plan = self._build(program, path, _cache_of(path))
        return TensorRTRunner(library.load(), plan, program, self._transfers)

    def save(self, program: Program, path: Path) -> None:
        graph = read_onnx(self._parsed(program))
        if float32 := flag_exceptions(graph):
            raise OptionError(
                f"FP16 would spoil nodes such as {sorted(float32)[:3]}, and a file cannot tell "
                "that to TensorRT 8.6 or to a calibrator. Use calib.tensorrt.build_engine, or save "
                "with fp16=False and build without FP16"
            )
        if self._uses_calibrator(program):
            _cache_of(path).write_bytes(self._cache(program))
        write_onnx(graph, path)

    def _cache(self, program: Program) -> bytes:
        path = program.graph.with_name(CACHE)
        if not self._calibrates_itself:
            version = self._version or library.installed_version() or _newest_with_calibrators()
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

    def _parsed(self, program: Program) -> Path:
        uses_float = self._uses_calibrator(program)
        return program.graph.with_name(FLOAT_GRAPH) if uses_float else program.graph

    def _build(self, program: Program, graph: Path, cache: Path | None) -> bytes:
        """Build an engine.

        A calibrator serves the scales in `cache`, or else TensorRT finds its own.
        """
        installed, inputs, int8 = library.load(), program.inputs, None
        if self._uses_calibrator(program) and cache is not None:
            int8 = calibrator.serving(installed, "entropy", inputs, read_cache(cache).scales)
        elif self._uses_calibrator(program):
            batches = SavedBatches(program.graph.with_name(BATCHES))
            found = program.graph.with_name(CACHE)
            int8 = calibrator.streaming(installed, self.route, inputs, batches, found)
        allowed = self._allowed(program)
        if int8 is None and "int8" in allowed and not _has_scales(graph):
            # TensorRT refuses its INT8 flag for a plan in which every layer is float.
            allowed = allowed - {"int8"} or {"fp32"}
        return builder.build(installed, graph, engine_shapes(program), allowed, int8)


def _refuse_named_formats(plan: Plan, route: str) -> None:
    for layer in plan.layers.values():
        if layer.kernel and layer.kernel.format.on_request:
            raise OptionError(
                f"layer {layer.name!r} is to be {layer.format}, and the route {route!r} knows only "
                'INT8; use the route "explicit", with TensorRT 10 or later'
            )


def _has_scales(graph: Path) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in read_onnx(graph).graph)


def _cache_of(saved: Path) -> Path:
    return saved.with_name(f"{saved.name}.cache")


def _newest_with_calibrators() -> str:
    warnings.warn(
        "no TensorRT with calibrators is installed, so the cache is written for TensorRT 10; "
        'for 8.6, give the backend version="8.6.1"',
        CalibWarning,
        stacklevel=2,
    )
    return "10.16.1"
