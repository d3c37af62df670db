"""Engines and execution contexts, computing on ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.graphs import run

EXECUTE_MS = 5


def numpy_type(value):
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def tensors(seen, values):
    """ONNX inputs or outputs as TensorRT sees them."""

    def tensor(value):
        dtype = numpy_type(value)
        if dtype == np.int64 and seen.major < 10:
            dtype = np.dtype(np.int32)
        [kind] = [kind for kind in seen.trt.DataType if np.dtype(kind.value) == dtype]
        shape = tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)
        return SimpleNamespace(name=value.name, dtype=kind, shape=shape, is_shape_tensor=False)

    return [tensor(value) for value in values]


class ReduceMean(OpRun):
    """Unlike the reference's, these two keep their sums in the type of their input."""

    def _run(self, x, axes=None, **attributes):
        total = x.sum(tuple(axes), x.dtype, keepdims=bool(attributes["keepdims"]))
        return (total / x.dtype.type(x.size / total.size),)


class ReduceL2(OpRun):
    def _run(self, x, axes=None, **attributes):
        return (np.sqrt((x * x).sum(tuple(axes), x.dtype, keepdims=bool(attributes["keepdims"]))),)


def run_in_its_types(model, *inputs):
    """ONNX Runtime would compute FP16 nodes in float32. NumPy does not."""
    if not any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer):
        return run(model, *inputs)
    names = [value.name for value in model.graph.input]
    evaluator = ReferenceEvaluator(model, new_ops=[ReduceMean, ReduceL2])
    with np.errstate(all="ignore"):
        return evaluator.run(None, dict(zip(names, inputs, strict=True)))


def evaluate(model, feed):
    outputs = run_in_its_types(
        model, *(feed[x.name].astype(numpy_type(x)) for x in model.graph.input)
    )
    return {value.name: array for value, array in zip(model.graph.output, outputs, strict=True)}


class Runtime:
    def __init__(self, seen, logger):
        self._seen = seen

    def deserialize_cuda_engine(self, plan):
        if "deserialize_cuda_engine" in self._seen.failing:
            return None
        return Engine(self._seen, self._seen.builds[int(bytes(plan).split()[1])])


class Engine:
    def __init__(self, seen, build):
        self._seen, self._build = seen, build
        graph = build.model.graph
        both = tensors(seen, [*graph.input, *graph.output])
        self._tensors = {tensor.name: tensor for tensor in reversed(both)}  # No order is promised.
        self.num_io_tensors = len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return self._tensors[name].dtype

    def create_execution_context(self):
        if "create_execution_context" in self._seen.failing:
            return None
        return Context(self._seen, self._build, self._tensors)


class Context:
    def __init__(self, seen, build, tensors):
        self._seen, self._model, self._profile = seen, build.model, build.profile
        self._tensors = tensors
        self._inputs = [value.name for value in build.model.graph.input]
        self._shapes = {n: tensors[n].shape for n in self._inputs if -1 not in tensors[n].shape}
        self._addresses, self._allocators = {}, {}
        nodes = build.model.graph.node
        self._late = {node.output[0] for node in nodes if node.op_type == "NonZero"}

    def set_input_shape(self, name, shape):
        low, _, high = self._profile.get(name) or [self._tensors[name].shape] * 3
        fits = all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))
        if fits:
            self._shapes[name] = tuple(shape)
        return fits and "set_input_shape" not in self._seen.failing

    def get_tensor_shape(self, name):
        if name in self._late or len(self._shapes) < len(self._inputs):
            return self._tensors[name].shape
        zeros = {name: np.zeros(shape) for name, shape in self._shapes.items()}
        return evaluate(self._model, zeros)[name].shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        usable = address and address % 256 == 0 and name in self._tensors
        return bool(usable) and "set_tensor_address" not in self._seen.failing

    def set_output_allocator(self, name, allocator):
        self._seen.gpu.demand(hasattr(allocator, "initialised"), "the base was not initialised")
        self._allocators[name] = allocator
        return True

    def execute_async_v3(self, stream):
        bound = {*self._addresses, *self._allocators} == set(self._tensors)
        if not bound or "execute_async_v3" in self._seen.failing:
            return False
        self._seen.gpu.enqueue(stream, self._compute, EXECUTE_MS)
        if self._late:  # TensorRT has to wait for the values before it knows the shape.
            self._seen.gpu.cudaStreamSynchronize(SimpleNamespace(address=stream))
        return True

    def _compute(self):
        feed = {name: self._view(name, self._shapes[name]) for name in self._inputs}
        for name, array in evaluate(self._model, feed).items():
            if allocator := self._allocators.get(name):
                size = array.size * np.dtype(self._tensors[name].dtype.value).itemsize
                self._addresses[name] = allocator.reallocate_output(name, 0, size, 256)
                allocator.notify_shape(name, array.shape)
            self._view(name, array.shape)[...] = array

    def _view(self, name, shape):
        return self._seen.gpu.view(self._addresses[name], shape, self._tensors[name].dtype.value)
