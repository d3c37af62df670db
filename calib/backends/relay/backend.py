"""The backend for TVM's Relay. TVM itself is imported only when a model is built."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.backends import kernel_rows
from calib.backends.export import Export
from calib.backends.process import ChildRunner, call_in_child
from calib.backends.relay.culprits import source_of
from calib.backends.relay.interpreter import other_interpreter
from calib.backends.relay.library import TARGETS, RelayError, has_relay, is_llvm, runs_here
from calib.calibration import Calibration
from calib.calibration.native import NativeModel
from calib.errors import BackendUnavailableError, OptionError
from calib.graph import Model
from calib.graph.storage import write_onnx
from calib.interface.base import Backend, Program, Runner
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
    targets = TARGETS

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
        # `relay.quantize` starts from the float model, and knows nothing of tables.
        return kernel_rows.relay(rounds_tables=self.route == "qnn")

    def knows(self, target: str) -> bool:
        return super().knows(target) or is_llvm(target)

    def respell(self, model: ir.Model, excluded: Collection[str]) -> None:
        from calib.backends.relay.preparation import respell_early

        respell_early(model)

    def follows_graph(self, program: Program) -> bool:
        return self.route == "qnn" or program.precision != "int8"

    def finish_export(self, export: Export, model: Model, calibration: Calibration) -> Export:
        """Report what the Relay module really holds, and not what was asked of it."""
        program, float_ops = export.program, dict(export.float_ops)
        if program.precision != "int8":
            return export
        if self.route == "quantize":
            adjusted = calibration.adjusted(model, rounded=True).onnx.clone()
            self.respell(adjusted, calibration.excluded)
            write_onnx(adjusted, program.graph)
            ranges = {name: list(map(float, ends)) for name, ends in calibration.ranges.items()}
            plan = {"ranges": ranges, "kept_float": list(float_ops)}
            _plan_file(program).write_text(json.dumps(plan), encoding="utf-8")
        found, nodes = self.census(program), {node.name for node in model.onnx.graph}
        for name in found["float_nodes"]:
            float_ops.setdefault(source_of(name, nodes) or name, "Relay left it float")
        # The census sees only Relay's products, while the plan counts every operator.
        shares: list[Any] = [export.integer_share, found["integer_share"]]
        share = None if None in shares else min(shares)
        return replace(export, float_ops=float_ops, integer_share=share)

    def open(self, program: Program, threads: int | None) -> Runner:
        if program.target == "avx-vnni" and not runs_here(program.target):
            program = replace(program, target="avx2")  # Its results are the same.
        _require_cpu(program)
        if self.interpreter():
            return ChildRunner(self, program, threads, timeout=None)
        from calib.backends.relay.compiler import executor
        from calib.backends.relay.runner import RelayRunner

        return RelayRunner(program, lambda fixed: self._compile(fixed, executor), threads)

    def save(self, program: Program, path: Path) -> None:
        """Write a shared library for the graph executor, for the opt shapes."""
        from calib.backends.relay.compiler import save_library

        self._compile(program, partial(save_library, path=path))

    def open_saved(self, program: Program, path: Path) -> Runner:
        from calib.backends.relay.compiler import saved_executor
        from calib.backends.relay.runner import RelayRunner

        _require_cpu(program)
        return RelayRunner(program, lambda fixed: saved_executor(path), None)

    def native_model(self, mod: Any, params: Mapping[str, Any] | None) -> NativeModel:
        """A user's own `(mod, params)`, as a model that can be calibrated and compared."""
        from calib.backends.relay.module.model import RelayModel

        return RelayModel(mod, params)

    def census(self, program: Program) -> dict[str, Any]:
        """The module's `float_nodes`, its `integer_share`, and its activations' `scales`."""
        if self.interpreter():
            return call_in_child(self, "census", program)
        from calib.backends.relay.census import take_census

        return take_census(self.relay_module(program)[0])

    def relay_module(self, program: Program) -> tuple[Any, dict[str, Any]]:
        """The `(mod, params)` for the opt shapes. This needs Relay in this interpreter."""
        from calib.backends.relay.frontend import import_onnx
        from calib.backends.relay.library import explained, host_target
        from calib.backends.relay.qnn import to_integer
        from calib.backends.relay.threads import use_threads

        use_threads(None)  # Folding constants would start a pool that can never use every CPU.
        shapes, target = _usual_shapes(program), host_target(program.target)
        with explained("convert the model"):
            if program.graph.suffix == ".relay":
                from calib.backends.relay.module import load_program

                return load_program(program, target)
            if program.precision != "int8":
                return import_onnx(program.graph, shapes), {}
            if self.route == "quantize":
                from calib.backends.relay.module import quantize_onnx

                plan = json.loads(_plan_file(program).read_text(encoding="utf-8"))
                return quantize_onnx(program.graph, shapes, target=target, **plan), {}
            return to_integer(import_onnx(program.graph, shapes)), {}

    def _compile(self, program: Program, compiler: Callable[..., Any]) -> Any:
        from calib.backends.relay.frontend import raise_for_unbuildable_node

        mod, params = self.relay_module(program)
        try:
            return compiler(mod, params, program.target)
        except RelayError:
            if program.graph.suffix != ".relay":
                raise_for_unbuildable_node(program.graph, _usual_shapes(program), program.target)
            raise


def _require_cpu(program: Program) -> None:
    if not runs_here(program.target):
        raise BackendUnavailableError(
            f"this CPU lacks the instructions of target {program.target!r}; "
            "leave the target out, or save the model and run it elsewhere"
        )


def _usual_shapes(program: Program) -> dict[str, tuple[int, ...]]:
    return {name: shapes.opt for name, shapes in program.shapes.items()}


def _plan_file(program: Program) -> Path:
    return program.graph.with_suffix(".plan.json")
