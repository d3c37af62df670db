"""The backend for current TVM (Relax). TVM itself is imported only when a model is built."""

import re
from collections.abc import Collection
from importlib import metadata, util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.backends.targets import CPU_TARGETS
from calib.backends.tvm.coverage import Coverage
from calib.errors import BackendUnavailableError, OptionError, how_to_install
from calib.interface.base import Backend, Program, Runner

if TYPE_CHECKING:
    import onnx_ir as ir

    from calib.backends.tvm.cpu import Cpu
    from calib.plan.placement import Placement


class TvmBackend(Backend):
    """Compiles a model into CPU kernels, integer ones wherever it is quantized."""

    name = "tvm"
    module = "tvm"
    extra = "tvm"
    targets = CPU_TARGETS
    saves_free_axes = True
    # TVM imports these if it can, which takes seconds, for tensors that calib never passes.
    unused_modules = ("torch", "ml_dtypes")

    def __init__(self, *, label: str | None = None, int8_attention: bool = False) -> None:
        super().__init__(label=label)
        self.int8_attention = int8_attention

    @property
    def options(self) -> dict[str, Any]:
        return {**super().options, "int8_attention": self.int8_attention}

    def require(self) -> None:
        super().require()
        spec = util.find_spec(self.module)
        folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
        if any((folder / "relay").is_dir() for folder in folders):
            raise BackendUnavailableError(
                "this TVM is of the Relay generation; use the relay backend, "
                f"or in another environment {how_to_install(self.extra)}"
            )
        if not any((folder / "s_tir").is_dir() for folder in folders):
            raise BackendUnavailableError(
                f"this TVM is older than calib supports; {how_to_install(self.extra)}"
            )
        if _release("apache-tvm")[:2] == (0, 27) and _release("apache-tvm-ffi") >= (0, 1, 15):
            raise BackendUnavailableError(
                f"apache-tvm 0.27 crashes with apache-tvm-ffi {metadata.version('apache-tvm-ffi')};"
                " run pip install apache-tvm-ffi==0.1.14.post1"
            )

    def placement(self, target: str | None) -> "Placement":
        from calib.backends import kernel_rows

        return kernel_rows.tvm(self.int8_attention)

    def respell(self, model: "ir.Model", excluded: Collection[str]) -> None:
        from calib.backends.rewrites.rounded_state import define_rounded_states

        define_rounded_states(model, excluded)

    def open(self, program: Program, threads: int | None) -> Runner:
        self.require()
        from calib.backends.tvm.runner import TvmRunner

        return TvmRunner(program, cpu_here(program), threads)

    def open_saved(self, program: Program, path: Path) -> Runner:
        from calib.backends.tvm.runner import LibraryRunner

        cpu_here(program)
        return LibraryRunner(path, program)

    def check_mark(self, program: Program) -> Path | None:
        self.require()
        from calib.backends.tvm.cache import Cache

        return Cache(program.graph, cpu_here(program)).check_mark(Coverage.first(program))

    def save(self, program: Program, path: Path) -> None:
        """Write a shared library that takes as many shapes as the graph allows."""
        self.require()
        from calib.backends.tvm.library import write_widest_library

        write_widest_library(program, _cpu_for(program), path)

    def relax_module(self, program: Program, stage: str = "after") -> Any:
        """The `tvm.IRModule` for the opt shapes, `"before"` or `"after"` calib's passes."""
        if stage not in ("before", "after"):
            raise OptionError(f"unknown stage {stage!r}; choose from before, after")
        self.require()
        from calib.backends.tvm.compiler import plain_module, relax_module
        from calib.backends.tvm.passes.lowering import TARGET

        cpu, inputs = _cpu_for(program), Coverage.usual(program).usual_inputs
        if stage == "before":
            module = plain_module(program.graph, inputs)
        else:
            module = relax_module(program.graph, inputs, cpu)
        return module.with_attr(TARGET, cpu.target)


def _cpu_for(program: Program) -> "Cpu":
    from calib.backends.tvm.choices import as_tuned
    from calib.backends.tvm.cpu import find_cpu

    return as_tuned(find_cpu(program.target), program.graph)


def cpu_here(program: Program) -> "Cpu":
    cpu = _cpu_for(program)
    if not cpu.runs_here:
        raise BackendUnavailableError(
            f"this CPU lacks the instructions of target {cpu.name!r}; "
            "leave the target out, or save the model and run it elsewhere"
        )
    return cpu


def _release(package: str) -> tuple[int, ...]:
    """The installed release's numbers; none for a build that pip does not know of."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:3]))
    except metadata.PackageNotFoundError:
        return ()
