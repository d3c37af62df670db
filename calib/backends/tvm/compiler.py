"""From an ONNX model to an executable for the Relax VM."""

from collections.abc import Mapping

import onnx_ir as ir
import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.graph.fusion import fuse
from calib.backends.tvm.graph.importer import import_graph
from calib.errors import BackendError, CalibError
from calib.signature import Shape


def relax_module(model: ir.Model, shapes: Mapping[str, Shape], cpu: Cpu) -> tvm.IRModule:
    """The model as calls of fused, scheduled functions, for inputs of exactly these shapes."""
    return fuse(import_graph(model, shapes, cpu), cpu.target)


def compile_model(model: ir.Model, shapes: Mapping[str, Shape], cpu: Cpu) -> relax.VMExecutable:
    # These passes plan the memory statically, so that tensors share a few buffers.
    lowering = pipeline.dataflow_lower_passes(cpu.target) + pipeline.finalize_passes(cpu.target)
    try:
        module = relax_module(model, shapes, cpu)
        return relax.build(module, cpu.target, relax_pipeline=tvm.transform.Sequential(lowering))
    except CalibError:
        raise
    except Exception as error:  # TVM's passes raise every kind.
        raise BackendError(f"TVM cannot compile the model: {error}") from error
