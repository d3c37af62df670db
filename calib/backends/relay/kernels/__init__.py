"""The operator `calib.layer`: an 8-bit convolution or dense layer, with what is fused behind it.

Only modules that calib has lowered hold it, so no other build in the process changes.
"""

import ast
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relay, te

from calib.backends.relay.kernels import depthwise, direct, winograd
from calib.backends.relay.kernels.epilogue import Epilogue
from calib.backends.relay.kernels.layer import Layer
from calib.backends.relay.kernels.program import Buffer, Program
from calib.backends.relay.operators import register_operator

_METHODS: dict[str, Any] = {"direct": direct, "depthwise": depthwise}
_METHODS |= dict.fromkeys(winograd.TRANSFORMS, winograd)


def call_kernel(
    layer: Layer,
    image: relay.Expr,
    weights: np.ndarray,
    constants: np.ndarray,
    tensors: Sequence[relay.Expr],
) -> relay.Call:
    """The layer with these OIHW weights, by the method that is likely to be fastest."""
    method = "depthwise" if depthwise.suits(layer) else winograd.choose(layer, weights) or "direct"
    layer = replace(layer, method=method)
    packed = (
        relay.const(np.ascontiguousarray(each)) for each in _METHODS[method].pack(layer, weights)
    )
    operands = relay.Tuple([image, relay.const(constants), *tensors, *packed])
    return relay.Call(_LAYER, [operands], tvm.ir.make_node("DictAttrs", layer=repr(vars(layer))))


def layer_of(attributes: Any) -> Layer:
    return _parsed(str(attributes["layer"]))


@functools.lru_cache(1024)  # Every pass of Relay asks for every layer's type.
def _parsed(text: str) -> Layer:
    return Layer(**ast.literal_eval(text))


def _result_type(_: Any, attributes: Any) -> relay.TensorType:
    layer = layer_of(attributes)
    return relay.TensorType(layer.result_shape, layer.epilogue[-1][1])


def _kernel(attributes: Any, operands: list[te.Tensor], result: Any) -> list[te.Tensor]:
    layer = layer_of(attributes)

    def body(sources: list[Buffer], results: list[Buffer]) -> tvm.tir.Stmt:
        image, constants, *others = sources
        count = sum(step[0] == "tensor" for step in layer.epilogue)
        tensors, weights = others[:count], others[count:]
        program, epilogue = Program(), Epilogue(layer, constants, tensors, results[0])
        _METHODS[layer.method].write(program, layer, image, weights, epilogue)
        return program.get()

    return [te.extern(layer.result_shape, list(operands), body, dtype=result.dtype, name="layer")]


_LAYER = register_operator("calib.layer", _kernel, _result_type)
