"""From a graph to an executable for the Relax VM: import, calib's passes, and TVM's lowering."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic.pipeline import dataflow_lower_passes, finalize_passes

from calib.backends.tvm.coverage import Coverage
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.entry import USUAL_SHAPE, with_entry
from calib.backends.tvm.expressions import operator_of
from calib.backends.tvm.importer.converters import describe
from calib.backends.tvm.importer.culprit import find_culprit
from calib.backends.tvm.importer.free_graph import Accepted, import_free
from calib.backends.tvm.importer.graph import import_graph
from calib.backends.tvm.importer.preparation import prepare
from calib.backends.tvm.machine_code import Compilers
from calib.backends.tvm.passes import ScheduleLoops, pipeline
from calib.backends.tvm.passes.canonical import branches_in
from calib.backends.tvm.passes.lowering import check_kernels
from calib.backends.tvm.passes.overhead import join_views, share_sizes
from calib.backends.tvm.passes.storage import round_up_storage
from calib.backends.tvm.profile.contents import with_contents
from calib.backends.tvm.tir_pipeline import TIR_PIPELINE
from calib.errors import BackendError, CalibError
from calib.signature import TensorSpec

Passes = Sequence[tvm.transform.Pass]


def plain_module(graph: Path, inputs: Sequence[TensorSpec]) -> tvm.IRModule:
    """The model in Relax's own operators, for inputs of static shapes."""
    return import_graph(prepare(graph, inputs), inputs)


def relax_module(graph: Path, inputs: Sequence[TensorSpec], cpu: Cpu) -> tvm.IRModule:
    """The model after calib's passes: calls of fused, scheduled functions."""
    return tvm.transform.Sequential(pipeline(cpu))(plain_module(graph, inputs))


def build_module(
    module: tvm.IRModule, cpu: Cpu, passes: Passes | None = None
) -> relax.VMExecutable:
    """Compile any module. Whatever custom `passes` leave gets the general schedule."""
    passes = pipeline(cpu) if passes is None else [*passes, ScheduleLoops(cpu)]
    with explained(lambda: "the module"):
        # A pass that is written in Python may change its module in place.
        return _build(_for_the_vm(_transformed(module.clone(), cpu, passes), cpu), cpu)


def lowered_module(graph: Path, coverage: Coverage, cpu: Cpu) -> tvm.IRModule:
    """The module with code for the opt shapes, for dynamic axes, or both, behind one `main`."""
    inputs, module, model = coverage.usual_inputs, None, None
    accepted = Accepted([tuple(map(int, spec.shape or ())) for spec in inputs])

    def culprit() -> str:
        node = None if coverage.free or model is None else find_culprit(model)
        return describe(node) if node else "the model"

    with explained(culprit):
        if coverage.free:
            module, accepted = import_free(graph, coverage.axes, coverage.free)
        if coverage.is_specialised:
            model = prepare(graph, inputs)
            module = import_graph(model, inputs, USUAL_SHAPE, beside=module)
        return with_entry(_transformed(module, cpu, pipeline(cpu)), inputs, accepted)


def compile_model(graph: Path, coverage: Coverage, cpu: Cpu) -> relax.VMExecutable:
    """Compile the model in memory, which needs no linker."""
    compilers = Compilers(cpu, _loaded)
    with compilers.running(), explained(lambda: "the model"):
        executable = compile_calls(graph, coverage, compilers)
        for code in compilers.results():
            executable.mod.import_module(code)
    return executable


def compile_calls(
    graph: Path, coverage: Coverage, compilers: Compilers[Any], last_passes: Passes = ()
) -> relax.VMExecutable:
    """The VM's instructions and constants. The functions that it calls are left to `compilers`."""
    module = with_contents(lowered_module(graph, coverage, compilers.cpu))
    with explained(lambda: "the model"):
        module = compilers.take_functions(_for_the_vm(module, compilers.cpu, last_passes))
        return _build(module, compilers.cpu)


def _loaded(code: tvm.runtime.Module, name: str) -> tvm.runtime.Module:
    code.get_function(name)  # The first look-up makes the machine code.
    return code


def _transformed(module: tvm.IRModule, cpu: Cpu, passes: Passes) -> tvm.IRModule:
    with cpu.target:
        for step in passes:
            module = step(module)
    return module


def _for_the_vm(module: tvm.IRModule, cpu: Cpu, last_passes: Passes = ()) -> tvm.IRModule:
    check_kernels(module, cpu)
    lowering = dataflow_lower_passes(cpu.target) + finalize_passes(cpu.target)
    names = [step.info.name for step in lowering]
    lowering.insert(names.index("LowerAllocTensor") + 1, round_up_storage)
    if any(map(_allocates, branches_in(module))):
        # TVM's plan would let one branch use memory that only the other allocates.
        lowering = [step for step in lowering if step.info.name != "StaticPlanBlockMemory"]
    return _transformed(module, cpu, [join_views, *lowering, share_sizes, *last_passes])


def _build(module: tvm.IRModule, cpu: Cpu) -> relax.VMExecutable:
    return relax.build(module, cpu.target, relax_pipeline=None, tir_pipeline=TIR_PIPELINE)


def _allocates(branch: relax.SeqExpr) -> bool:
    values = (binding.value for block in branch.blocks for binding in block.bindings)
    return any(isinstance(value, relax.If) or operator_of(value) for value in values)


@contextlib.contextmanager
def explained(subject: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except CalibError:
        raise
    except Exception as error:  # TVM's passes raise every kind.
        cause = str(error).partition("\n")[0]  # The rest is a listing of the whole module.
        raise BackendError(f"TVM cannot compile {subject()}: {cause}") from error
