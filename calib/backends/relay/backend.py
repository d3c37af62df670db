"""The backend for TVM's Relay. TVM itself is imported only when a model is built."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.backends.base import Backend, Program, Runner
from calib.backends.export import Export
from calib.backends.process import ChildRunner, call_in_child
from calib.backends.relay.interpreter import other_interpreter
from calib.backends.relay.library import has_relay, runs_here, target_text
from calib.calibration import Calibration
from calib.errors import BackendUnavailableError, CalibWarning, OptionError
from calib.graph import Model
from calib.graph.storage import write_onnx
from calib.plan.placement import Placement

_ROUTES = ("qnn", "quantize")


class RelayBackend(Backend):
    """Builds a model with TVM 0.14 to 0.19, for the graph executor.

    Args:
        route: `"qnn"` turns our scales and zero-points into QNN operators. `"quantize"` hands
            our thresholds to `relay.quantize`, which is symmetric and per-tensor.
        label: The name of its rows in a report.
    """

    name = "relay"
    module = "tvm"

    def __init__(self, route: str = "qnn", label: str | None = None) -> None:
        if route not in _ROUTES:
            raise OptionError(f"unknown Relay route {route!r}; choose from {', '.join(_ROUTES)}")
        super().__init__(label=label)
        self.route = route
        if route == "quantize":
            self.schemes = ("symmetric",)

    @property
    def options(self) -> dict[str, Any]:
        return {**super().options, "route": self.route}

    def interpreter(self) -> str | None:
        return None if has_relay() else other_interpreter().path

    def require(self) -> None:
        self.interpreter()

    def versions(self) -> dict[str, str]:
        try:
            return super().versions() if has_relay() else other_interpreter().versions
        except BackendUnavailableError:
            return {}

    def placement(self, target: str | None) -> Placement:
        return Placement(fuses_residual=True)

    def finish_export(self, export: Export, model: Model, calibration: Calibration) -> Export:
        """Report what the Relay module really holds, and not what was asked of it."""
        program = export.program
        target_text(program.target)
        if program.precision != "int8":
            return export
        float_ops = dict(export.float_ops)
        if self.route == "quantize":
            if calibration.excluded:
                warnings.warn(
                    'the route "quantize" cannot keep the excluded nodes in float; "qnn" can',
                    CalibWarning,
                    stacklevel=4,
                )
                for name in calibration.excluded:
                    float_ops.pop(name, None)
            write_onnx(calibration.adjusted(model, rounded=True).onnx, program.graph)
            ranges = {name: list(map(float, ends)) for name, ends in calibration.ranges.items()}
            _ranges_file(program).write_text(json.dumps(ranges), encoding="utf-8")
        found = self.census(program)
        for name in found["float_nodes"]:
            float_ops.setdefault(name, "Relay left it float")
        return replace(export, float_ops=float_ops, integer_share=found["integer_share"])

    def open(self, program: Program, threads: int | None) -> Runner:
        if not runs_here(program.target):
            raise BackendUnavailableError(
                f"this CPU lacks the instructions of target {program.target!r}; "
                "leave the target out, or save the model and run it elsewhere"
            )
        if self.interpreter():
            return ChildRunner(self, program, threads, timeout=None)
        from calib.backends.relay.runner import RelayRunner

        return RelayRunner(program, self.relay_module, threads)

    def save(self, program: Program, path: Path | str) -> None:
        """Write a shared library for the graph executor, for the usual shapes."""
        if self.interpreter():
            return call_in_child(self, "save", program, path=path)
        from calib.backends.relay.compiler import save_library

        return save_library(*self.relay_module(program), program.target, Path(path))

    def census(self, program: Program) -> dict[str, Any]:
        """The module's `float_nodes`, its `integer_share`, and its activations' `scales`."""
        if self.interpreter():
            return call_in_child(self, "census", program)
        from calib.backends.relay.census import take_census

        return take_census(self.relay_module(program)[0])

    def relay_module(self, program: Program) -> tuple[Any, dict[str, Any]]:
        """The `(mod, params)` for the usual shapes. This one needs Relay in this interpreter."""
        from calib.backends.relay.frontend import import_onnx
        from calib.backends.relay.library import explained, host_target
        from calib.backends.relay.qnn import to_integer
        from calib.backends.relay.threads import use_threads

        use_threads(None)  # Folding constants would start a pool that can never use every CPU.
        shapes = {name: shapes.opt for name, shapes in program.shapes.items()}
        target = host_target(program.target)
        with explained("convert the model"):
            if program.graph.suffix == ".relay":
                from calib.backends.relay.module import load_program

                return load_program(program, target)
            if program.precision != "int8":
                return import_onnx(program.graph, shapes)
            if self.route == "quantize":
                from calib.backends.relay.module import quantize_onnx

                ranges = json.loads(_ranges_file(program).read_text(encoding="utf-8"))
                return quantize_onnx(program.graph, shapes, ranges, target), {}
            mod, params = import_onnx(program.graph, shapes)
            return to_integer(mod), params


def _ranges_file(program: Program) -> Path:
    return program.graph.with_suffix(".ranges.json")
