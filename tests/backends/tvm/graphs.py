"""Small ONNX graphs built by hand, and what ONNX Runtime and TVM make of them."""

import numpy as np
import onnx
import onnxruntime
import tvm
from onnx import helper, numpy_helper
from tvm import relax

import calib
from calib.backends.tvm import TvmBackend
from calib.backends.tvm.expressions import operator_of
from calib.interface.base import Program
from calib.signature import ShapeRange, TensorSpec

SCALE = 1 / 32


def on_plain_vm(executable):
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return lambda inputs: [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


def built(module):
    """A function that runs the module, built as anyone would build it."""
    return on_plain_vm(relax.build(module, module.attrs["calib.target"]))


def values(module, function="main"):
    return [each.value for block in module[function].body.blocks for each in block.bindings]


def operators(module, function="main"):
    """What a function calls: operators and PrimFuncs by name, and "group" for a Relax function."""

    def name(call):
        if not isinstance(call.op, tvm.ir.Op):
            return "group"
        is_prim_func = call.op.name.startswith("relax.call_tir")
        return call.args[0].name_hint.rstrip("0123456789") if is_prim_func else call.op.name[6:]

    return [name(each) for each in values(module, function) if isinstance(each, relax.Call)]


def calls(module):
    """Each PrimFunc that `main` calls, as (the layer's precision or None, output type)."""
    return [
        (module[call.args[0]].attrs.get("calib.layer"), str(call.ty.dtype))
        for call in values(module)
        if operator_of(call) == "call_tir"
    ]


def kernels(module):
    """The kind of each of calib's kernels that the passes give a module."""
    lowered = tvm.transform.Sequential(calib.relax.pipeline()[:-1])(module)
    found = (each for each in values(lowered) if operator_of(each) == "call_tir")
    return list(filter(None, (lowered[call.args[0]].attrs.get("calib.layer") for call in found)))


class Graph:
    """Each call adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, folder, quantized=False, opset=17):
        self.path = folder / "model.onnx"
        self.quantized = quantized
        self.opset = opset
        self.random = np.random.default_rng(0)
        self.nodes, self.initializers, self.specs, self.feeds = [], [], [], {}

    def normal(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def input(self, *shape, name="x", values=None, free_batch=False):
        self.feeds[name] = self.normal(*shape) if values is None else values
        shape = self.feeds[name].shape
        declared = ("batch", *shape[1:]) if free_batch else shape
        self.specs.append(TensorSpec(name, self.feeds[name].dtype, declared))
        return name

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"{op_type}:{len(self.nodes)}/{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, map(self._name, inputs), names, **attributes))
        return names[0] if outputs == 1 else names

    def grid(self, x, scale=SCALE, zero_point=120):
        """A Q/DQ pair, if the graph is a quantized one."""
        if not self.quantized:
            return x
        parameters = np.float32(scale), np.uint8(zero_point)
        return self("DequantizeLinear", self("QuantizeLinear", x, *parameters), *parameters)

    def wide_grid(self, x, scale=SCALE / 128):
        """A Q/DQ pair to 16 bits."""
        parameters = np.float32(scale), np.int16(0)
        integers = self("QuantizeLinear", x, *parameters, domain="com.microsoft")
        return self("DequantizeLinear", integers, *parameters, domain="com.microsoft")

    def weights(self, *shape, axis=0):
        values = self.normal(*shape) / np.float32(np.sqrt(np.prod(shape) / shape[axis]))
        if not self.quantized:
            return values
        others = tuple(other for other in range(len(shape)) if other != axis)
        scales = np.abs(values).max(others, keepdims=True) / np.float32(127)
        levels = np.round(values / scales).astype(np.int8)
        zeros = np.zeros(shape[axis], np.int8)
        return self("DequantizeLinear", levels, scales.ravel(), zeros, axis=axis)

    def conv(self, x, *shape, **attributes):
        return self("Conv", x, self.weights(*shape), self.normal(shape[0]), **attributes)

    def linear(self, x, inputs, outputs):
        product = self("MatMul", x, self.weights(inputs, outputs, axis=1))
        return self("Add", self.normal(outputs), product)

    def program(self, *outputs, target=None, **save_options):
        inputs = [
            helper.make_tensor_value_info(s.name, helper.np_dtype_to_tensor_dtype(s.dtype), s.shape)
            for s in self.specs
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        onnx.save(model, self.path, **save_options)
        shapes = {name: ShapeRange(*[array.shape] * 3) for name, array in self.feeds.items()}
        precision = "int8" if self.quantized else "fp32"
        return Program(self.path, precision, tuple(self.specs), shapes, target)

    def expected(self, feeds=None):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self.path, options).run(None, feeds or self.feeds)

    def check(self, *outputs, **options):
        """Assert that TVM computes what ONNX Runtime does."""
        with TvmBackend().open(self.program(*outputs, **options), threads=2) as run:
            self.assert_close(run(list(self.feeds.values())), self.expected())

    def check_both_modules(self, *outputs):
        """The same, for each Relax module under TVM's default passes."""
        program = self.program(*outputs)
        for stage in ("before", "after"):
            run = built(TvmBackend().relax_module(program, stage))
            self.assert_close(run(list(self.feeds.values())), self.expected())

    def assert_close(self, outputs, expected):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            if self.quantized:
                # Sums in another order may round a tie the other way, once in a while.
                np.testing.assert_allclose(actual, wanted, atol=1.01 * SCALE)
                assert np.isclose(actual, wanted, atol=1e-4).mean() > 0.95
            else:
                np.testing.assert_allclose(actual, wanted, atol=2e-5, rtol=1e-4)

    def calls(self, *outputs):
        return calls(TvmBackend().relax_module(self.program(*outputs)))

    def _name(self, item):
        if isinstance(item, str):
            return item
        array = np.array(item, np.float32) if type(item) is float else np.asarray(item)
        self.initializers.append(numpy_helper.from_array(array, f"c: {len(self.initializers)}"))
        return self.initializers[-1].name
