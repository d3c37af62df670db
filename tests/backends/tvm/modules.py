"""Relax modules written by hand, and what TVM by itself makes of them."""

import numpy as np
import tvm
from tvm import relax

import calib
from tests.backends.tvm.graphs import on_plain_vm
from tests.graphs import normal


def module_of(body, *inputs):
    """`body` takes a variable for each array, and gives the outputs. It gets no dataflow block."""
    builder = relax.BlockBuilder()
    parameters = [relax.Var("x", relax.TensorType(x.shape, x.dtype.name)) for x in inputs]
    with builder.function("main", parameters):
        builder.emit_func_output(relax.Tuple(list(body(*parameters))))
    return builder.finalize()


def weights(*shape, seed=0):
    return relax.const(normal(*shape, seed=seed, scale=0.3))


def rounded(x, scale=0.05, zero_point=120, dtype="uint8"):
    parameters = relax.const(scale, "float32"), relax.const(zero_point, dtype)
    return relax.op.dequantize(relax.op.quantize(x, *parameters, out_dtype=dtype), *parameters)


def int8_weights(*shape, axis=0, dtype="int8", zero_point=0):
    levels = np.random.default_rng(0).integers(-127, 128, shape) + zero_point
    scales = relax.const(np.linspace(0.002, 0.003, shape[axis], dtype=np.float32))
    zero_points = relax.const(np.full(shape[axis], zero_point, dtype))
    return relax.op.dequantize(relax.const(levels.astype(dtype)), scales, zero_points, axis)


def by_tvm(module, *inputs):
    quickly = tvm.target.Target({"kind": "llvm", "opt-level": 0})
    target = (module.attrs or {}).get("calib.target", quickly)
    return on_plain_vm(relax.build(module, target))(inputs)


def by_calib(module, *inputs, **options):
    return on_plain_vm(calib.relax.build(module, **options))(inputs)


def assert_same(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-4, strict=True)
