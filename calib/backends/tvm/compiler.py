"""The one road to an executable for the Relax VM: import, calib's passes, and TVM's lowering."""

from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic.pipeline import dataflow_lower_passes, finalize_passes

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.importer.converters import describe
from calib.backends.tvm.importer.culprit import find_culprit
from calib.backends.tvm.importer.graph import import_graph
from calib.backends.tvm.importer.preparation import prepare
from calib.backends.tvm.passes import pipeline
from calib.errors import BackendError, CalibError
from calib.signature import TensorSpec

TARGET = "calib.target"  # The attribute of a module that says what it is meant for.

Passes = Sequence[tvm.transform.Pass]


def plain_module(graph: Path, inputs: Sequence[TensorSpec]) -> tvm.IRModule:
    """The model in Relax's own operators, for inputs of static shapes."""
    return import_graph(prepare(graph, inputs), inputs)


def relax_module(graph: Path, inputs: Sequence[TensorSpec], cpu: Cpu) -> tvm.IRModule:
    """The same after calib's passes: calls of fused, scheduled functions."""
    return tvm.transform.Sequential(pipeline(cpu))(plain_module(graph, inputs))


def compile_module(module: tvm.IRModule, cpu: Cpu, last_passes: Passes = ()) -> relax.VMExecutable:
    """Build a module that has been through calib's passes."""
    # These passes plan the memory statically, so that tensors share a few buffers.
    lowering = dataflow_lower_passes(cpu.target) + finalize_passes(cpu.target)
    passes = tvm.transform.Sequential([*lowering, *last_passes])
    return relax.build(module, cpu.target, relax_pipeline=passes)


def compile_model(
    graph: Path, inputs: Sequence[TensorSpec], cpu: Cpu, last_passes: Passes = ()
) -> relax.VMExecutable:
    model = None
    try:
        model = prepare(graph, inputs)
        module = tvm.transform.Sequential(pipeline(cpu))(import_graph(model, inputs))
        return compile_module(module, cpu, last_passes)
    except CalibError:
        raise
    except Exception as error:  # TVM's passes raise every kind.
        culprit = None if model is None else find_culprit(model)
        raise failure("the model" if culprit is None else describe(culprit), error) from error


def failure(subject: str, error: Exception) -> BackendError:
    cause = str(error).partition("\n")[0]  # The rest is a listing of the whole module.
    return BackendError(f"TVM cannot compile {subject}: {cause}")
