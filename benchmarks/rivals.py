"""What TVM is timed beside, as backends: OpenVINO at its fastest, and its own roofline."""

from pathlib import Path
from typing import Any

import numpy as np

from calib.backends.openvino import import_openvino
from calib.backends.tvm.backend import TvmBackend
from calib.interface.base import Backend, Program, Runner
from calib.plan.placement import Placement


class _Call(Runner):
    def __init__(self, program: Program, call: Any) -> None:
        super().__init__(program.inputs)
        self._call = call

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return list(self._call(inputs) or ())

    def close(self) -> None:
        self._call = None


class OpenVino(Backend):
    """At fixed shapes. The program's target is the float type; by default, OpenVINO's choice."""

    name = module = "openvino"

    def placement(self, target: str | None) -> Placement:
        raise NotImplementedError

    def save(self, program: Program, path: Path) -> None:
        raise NotImplementedError

    def open(self, program: Program, threads: int | None) -> Runner:
        core = import_openvino().Core()
        model = core.read_model(program.graph)
        model.reshape({name: list(shapes.opt) for name, shapes in program.shapes.items()})
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        if program.target:
            settings["INFERENCE_PRECISION_HINT"] = program.target
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return _Call(program, lambda inputs: request.infer(inputs, share_inputs=True).to_tuple())


def openvino_floats() -> list[str | None]:
    """The targets worth timing: its own choice, and float32 where that is something else."""
    openvino = import_openvino()
    chosen = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    return [None] if chosen == openvino.Type.f32 else [None, "f32"]


class Profiled(TvmBackend):
    """TVM with its profile as a method, which `call_in_child` can call."""

    def profile(self, program: Program, threads: int, inputs: str, runs: int) -> tuple[float, str]:
        """The roofline's milliseconds, and the table, for the inputs in an `.npz` file."""
        with self.open(program, threads) as run, np.load(inputs) as arrays:
            profile = run.profile(list(arrays.values()), runs)  # type: ignore[attr-defined]
        return profile.roofline_ms, str(profile)
