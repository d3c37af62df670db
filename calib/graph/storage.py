"""Reading and writing ONNX models."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from calib.errors import CalibError, ModelError
from calib.files import data_file, read_bytes
from calib.graph.external import map_weights
from calib.graph.limits import check_nesting, too_deep

_FILE_MIB = 2048  # Protocol buffers end here, so larger weights lie in external data.
_LARGE_WEIGHT = 2**16  # In values.
_INLINE_BYTES = 1900 * 2**20  # The margin is for the graph itself.


def read_onnx(path: Path) -> ir.Model:
    """Open a model. External data is mapped, not read."""
    try:
        proto = onnx.load_model_from_string(read_bytes(path, "model", _FILE_MIB, ModelError))
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep(str(path)) from error
        raise ModelError(f"{path} is not an ONNX model, or is cut off") from error
    weights = _take_weights(proto.graph)
    # Clearing a field frees nothing until the whole message goes, so a copy takes its place.
    proto = onnx.load_model_from_string(proto.SerializeToString()) if weights else proto
    model = from_proto(proto, str(path), path)
    for name, array in weights.items():
        model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
    return model


def _take_weights(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Move large weights out of the message, which would copy them whenever they are read."""
    arrays = {}
    for tensor in graph.initializer:
        size, is_float = math.prod(tensor.dims), tensor.data_type == onnx.TensorProto.FLOAT
        is_whole = is_float and size >= _LARGE_WEIGHT and len(data := tensor.raw_data) == 4 * size
        if is_whole and tensor.name and min(tensor.dims) > 0:
            arrays[tensor.name] = np.frombuffer(data, "<f4").reshape(tensor.dims)
            tensor.ClearField("raw_data")
    return arrays


def from_proto(proto: onnx.ModelProto, name: str, path: Path) -> ir.Model:
    """Take a proto whose external data, if any, lies beside `path`."""
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{name} is not a whole ONNX model: it has no outputs or no opset")
    _check_tensors_only(proto.graph, name)
    check_nesting(proto, name)
    try:
        model = ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"{name} is not a valid ONNX model: {root_cause(error)}") from error
    map_weights(model, path, name)
    return model


def write_onnx(model: ir.Model, path: Path, *, split: bool = False) -> None:
    """Write one file, or `path` and `path.data` if the weights are too large for one.

    With `split` it is always two, which are quicker to write.
    """
    weights = _weights(model)
    try:
        if split or weight_bytes(model) > _INLINE_BYTES:
            data = data_file(path).name
            ir.save(model, path, format="protobuf", external_data=data, size_threshold_bytes=4096)
        elif any(isinstance(tensor, ir.ExternalTensor) for tensor in weights):
            ir.save(ir.external_data.load_to_model(model.clone()), path, format="protobuf")
        else:
            ir.save(model, path, format="protobuf")
    except OSError as error:
        raise CalibError(f"cannot write {path}: {error.strerror or error}") from error


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _weights(model))


def root_cause(error: BaseException) -> str:
    """The innermost message of a chain of exceptions, which is the one that names the cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().split("\n")[0] or type(error).__name__


def _check_tensors_only(graph: onnx.GraphProto, name: str) -> None:
    for role, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            if value.type.WhichOneof("value") not in ("tensor_type", None):
                raise ModelError(
                    f"{role} {value.name!r} of {name} is not a tensor, and calib takes only "
                    "tensors. If it comes from a ZipMap, export the model without one "
                    "(in skl2onnx: zipmap=False)"
                )


def _weights(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]
