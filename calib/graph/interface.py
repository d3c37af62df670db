"""Which inputs a model has and what sizes they take, where its file leaves room for doubt."""

from collections.abc import Collection, Iterator

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from calib.graph.external import in_memory

_SMALL_BYTES = 1024
_WIDELY_READ_IR_VERSION = 10


def default_inputs(model: ir.Model) -> list[str]:
    """The inputs that have a default value. Older exporters list every weight among them."""
    return [value.name for value in model.graph.inputs if value.name and value.is_initializer()]


def settle_interface(source: ir.Model, fed: Collection[str]) -> ir.Model:
    """A copy with the same nodes, in which a default is a weight unless its input is `fed`."""
    model = source.clone()
    for name in set(default_inputs(model)).intersection(fed):
        model.graph.initializers.pop(name).const_value = None
    passes.RemoveInitializersFromInputsPass()(model)
    # Before version 4 weights had to be inputs, and runtimes refuse a version newer than they are.
    model.ir_version = min(max(model.ir_version, 4), _newest_needed_ir_version(model))
    _load_small_weights(model)
    _free_unknown_dimensions(model)
    if _has_stale_shapes(model):
        _forget_shapes(model)
    return model


def _newest_needed_ir_version(model: ir.Model) -> int:
    opset = onnx.helper.make_opsetid("", model.opset_imports.get("", 1))
    needed = onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True)
    return max(needed, _WIDELY_READ_IR_VERSION)


def _load_small_weights(model: ir.Model) -> None:
    """Load small external tensors, which shape inference and opset conversion need in memory."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes <= _SMALL_BYTES:
                value.const_value = in_memory(tensor)


def _free_unknown_dimensions(model: ir.Model) -> None:
    """Turn sizes of -1 or 0, as some exporters write for dynamic axes, into unknown sizes."""
    zero_is_free = any(0 in (value.shape or ()) for value in model.graph.inputs)
    smallest = 1 if zero_is_free else 0
    for value in (*model.graph.inputs, *_results(model)):
        sizes = list(value.shape or ())
        unknown = [isinstance(size, int) and size < smallest for size in sizes]
        if any(unknown):
            pairs = zip(sizes, unknown, strict=True)
            value.shape = ir.Shape(None if is_unknown else size for size, is_unknown in pairs)


def _has_stale_shapes(model: ir.Model) -> bool:
    """Whether the input shapes were edited after export, leaving the inner shapes stale.

    Constant folding would treat the old sizes as true.
    """
    if not any(value.shape for value in _results(model)):
        return False
    inferred = model.clone()
    _forget_shapes(inferred)
    free: set[ir.SymbolicDim] = set()
    for number, value in enumerate(inferred.graph.inputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                size if isinstance(size, int) else size.value or f"free_{number}_{axis}"
                for axis, size in enumerate(value.shape)
            )
            free.update(size for size in value.shape if not isinstance(size, int))
    passes.ShapeInferencePass(strict_mode=False, data_prop=False)(inferred)
    return any(
        isinstance(declared, int) and declared != size and (isinstance(size, int) or size in free)
        for old, new in zip(_results(model), _results(inferred), strict=True)
        for declared, size in zip(old.shape or (), new.shape or (), strict=False)
    )


def _forget_shapes(model: ir.Model) -> None:
    for value in _results(model):
        keeps_rank = value.is_graph_output() and value.shape is not None
        value.shape = ir.Shape([None] * len(value.shape or ())) if keeps_rank else None


def _results(model: ir.Model) -> Iterator[ir.Value]:
    return (value for node in model.graph.all_nodes() for value in node.outputs)
