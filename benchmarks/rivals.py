"""What TVM is timed beside, as backends: OpenVINO at its fastest, and the CPU's own peak."""

from pathlib import Path
from typing import Any

import numpy as np

from calib.backends.openvino import import_openvino
from calib.interface.base import Backend, Program, Runner
from calib.plan.placement import Placement

PEAK_OPERATIONS = 2**33  # In one run of `Peak`.
_PEAK_STEPS = 128  # Its weights stay in the first-level cache.


class _Call(Runner):
    def __init__(self, program: Program, call: Any) -> None:
        super().__init__(program.inputs)
        self._call = call

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return list(self._call(inputs) or ())

    def close(self) -> None:
        self._call = None


class _TimedOnly(Backend):
    def placement(self, target: str | None) -> Placement:
        raise NotImplementedError

    def save(self, program: Program, path: Path) -> None:
        raise NotImplementedError


class OpenVino(_TimedOnly):
    """At fixed shapes. The program's target is the float type; by default, OpenVINO's choice."""

    name = module = "openvino"

    def open(self, program: Program, threads: int | None) -> Runner:
        core = import_openvino().Core()
        model = core.read_model(program.graph)
        model.reshape({name: list(shapes.opt) for name, shapes in program.shapes.items()})
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        if program.target:
            settings["INFERENCE_PRECISION_HINT"] = program.target
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return _Call(program, lambda inputs: request.infer(inputs, share_inputs=True).to_tuple())


class Peak(_TimedOnly):
    """Nothing but the dot products of one register tile, over and over."""

    name, module = "peak", "tvm"

    def open(self, program: Program, threads: int | None) -> Runner:
        import tvm

        from calib.backends.tvm.cpu import find_cpu
        from calib.backends.tvm.kernels import instructions, panels
        from calib.backends.tvm.kernels.program import Program as Writer
        from calib.backends.tvm.kernels.program import load
        from calib.backends.tvm_threads import use_threads

        cpu, writer = find_cpu(), Writer()
        dot = instructions.PAIRED_DOT if cpu.name == "avx2" else instructions.INTEGER_DOTS[cpu.name]
        size, rows = dot.width * dot.depth, dot.max_rows
        x = writer.constant("x", np.ones(_PEAK_STEPS * rows * dot.depth, dot.input_type))
        weights = writer.constant("weights", np.ones(_PEAK_STEPS * size, dot.weight_type))
        tasks, repeats = 64, round(PEAK_OPERATIONS / (2 * 64 * _PEAK_STEPS * rows * size))
        sums = writer.constant("sums", np.zeros(tasks * rows * dot.width, dot.sum_type))
        with writer.threads(tasks) as share, share as task:
            tile = panels.Tile(writer, dot, rows)
            with writer.loop("repeat", repeats), writer.loop("step", _PEAK_STEPS) as step:
                values = [load(x, (step * rows + r) * dot.depth, dot.depth) for r in range(rows)]
                tile.add_products(values, weights, step * size)
            for index, vector in enumerate(each for row in tile.sums for each in row):
                writer.store(sums, task * rows * dot.width + index * dot.lanes, vector)
        kernel = writer.finish()
        built = tvm.tirx.build(kernel.function.with_attr("global_symbol", "main"), cpu.target)
        main, tensors = built["main"], [tvm.runtime.tensor(each) for each in kernel.constants]
        use_threads(threads)
        return _Call(program, lambda inputs: main(*tensors))
