"""From an ONNX model to an executable for the Relax VM."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.graph.converters import describe
from calib.backends.tvm.graph.culprit import find_culprit
from calib.backends.tvm.graph.fusion import fuse
from calib.backends.tvm.graph.importer import import_graph
from calib.backends.tvm.graph.plain import import_plain
from calib.backends.tvm.graph.preparation import prepare
from calib.errors import BackendError, CalibError
from calib.signature import TensorSpec


def plain_module(graph: Path, inputs: Sequence[TensorSpec]) -> tvm.IRModule:
    """The model in Relax's own operators, for others' passes. calib does not compile it."""
    return import_plain(prepare(graph, inputs), inputs)


def relax_module(graph: Path, inputs: Sequence[TensorSpec], cpu: Cpu) -> tvm.IRModule:
    """The model as calls of fused, scheduled functions, for inputs of static shapes."""
    return fuse(import_graph(prepare(graph, inputs), inputs, cpu), cpu.target)


def compile_model(
    graph: Path, inputs: Sequence[TensorSpec], cpu: Cpu, last_passes: Sequence[Any] = ()
) -> relax.VMExecutable:
    # These passes plan the memory statically, so that tensors share a few buffers.
    lowering = pipeline.dataflow_lower_passes(cpu.target) + pipeline.finalize_passes(cpu.target)
    model = None
    try:
        model = prepare(graph, inputs)
        module = fuse(import_graph(model, inputs, cpu), cpu.target)
        passes = tvm.transform.Sequential([*lowering, *last_passes])
        return relax.build(module, cpu.target, relax_pipeline=passes)
    except CalibError:
        raise
    except Exception as error:  # TVM's passes raise every kind.
        cause = str(error).partition("\n")[0]  # The rest is a listing of the whole module.
        culprit = None if model is None else find_culprit(model)
        subject = "the model" if culprit is None else describe(culprit)
        raise BackendError(f"TVM cannot compile {subject}: {cause}") from error
