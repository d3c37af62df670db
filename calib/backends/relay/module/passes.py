"""The steps of `relay.quantize.quantize`, with our ranges in place of its calibration."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.relay import quantize
from tvm.relay.quantize._partition_conversions import partition_conversions

from calib.backends.relay.expressions import attributes, op_name, rewrite, shape_of
from calib.backends.relay.lowering import without_overflow
from calib.backends.relay.module import boundaries, expressions
from calib.backends.relay.module.expressions import name_of
from calib.calibrators import Range
from calib.errors import ModelError, nearest
from calib.formats import Encoding
from calib.formats.format import INT8

_SITE = "relay.op.annotation.simulated_quantize"
_ANNOTATIONS = (_SITE, "annotation.cast_hint", "annotation.stop_fusion")


class Annotated:
    """A float function with named tensors, and the sites at which Relay would quantize them."""

    def __init__(
        self,
        function: relay.Function,
        config: Any,
        target: Any = None,
        float_layers: Collection[str | None] = (),
    ) -> None:
        self._config = config
        self._target = target
        passes = [quantize.annotate()]
        if config.partition_conversions == "fully_integral":
            passes.insert(0, quantize.partition())
        else:
            equalize = config.weight_scale == "max"  # Rescaling would spoil `"power2"` scales.
            function = boundaries.end_integers_after_layers(function, equalize=equalize)
        context = quantize.quantize_context()
        with expressions.running_passes("annotate the module", target), config, context:
            try:
                annotated = tvm.transform.Sequential(passes)(expressions.typed(function))
            finally:
                context.qnode_map.clear()  # A global, which would hold the weights for ever.
        self._function = _without_rounding(annotated["main"], float_layers)
        self._sites = [n for n in expressions.nodes(self._function) if op_name(n) == _SITE]
        if not self._sites:
            raise ModelError(
                "the module has nothing to quantize: it has no convolution, dense layer or "
                "batch_matmul that the qconfig does not skip"
            )

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that need a range."""
        names = (_tensor_name(site) for site in self._sites if not _holds_constant(site))
        return list(dict.fromkeys(names))

    def realize(self, ranges: Mapping[str, Range], *, saturates: bool = False) -> tvm.IRModule:
        """The module in integers. With `saturates`, it suits a CPU that sums in 16 bits."""
        config, values = self._config, {}
        for site in self._sites:
            _, scale, low, high = site.args
            # Relay's own calibration divides a threshold by 128, and then clips at 127.
            steps = 2 ** (config.get_nbit_by_kind(site.attrs.kind) - 1) - 1
            values[scale] = relay.const(self._scale(site, ranges, steps), "float32")
            values[low] = relay.const(-steps, "float32")
            values[high] = relay.const(steps, "float32")
        with expressions.running_passes("quantize the module", self._target), config:
            module = expressions.typed(relay.bind(self._function, values))
            if not config.do_simulation:
                module = quantize.realize()(module)
            module = expressions.typed(boundaries.drop_copies(module["main"]))
            module = expressions.typed(expressions.rewrite_calls(module["main"], _buildable))
            module = relay.transform.InferType()(relay.transform.FoldConstant()(module))
            if saturates:
                module = rewrite(module, without_overflow)
            return _split_conversions(module, config)

    def _scale(self, site: relay.Call, ranges: Mapping[str, Range], steps: int) -> float:
        if _holds_constant(site):
            largest = float(np.abs(site.args[0].data.numpy()).max()) or 1.0
            if self._config.weight_scale == "power2":
                return 2.0 ** math.ceil(math.log2(largest)) / (steps + 1)
            return largest / steps
        name = _tensor_name(site)
        if name not in ranges:
            raise ModelError(
                f"Relay quantizes the tensor {name!r}, which has no range; "
                f"the nearest are {nearest(name, ranges)}"
            )
        return threshold(ranges[name]) / steps


def threshold(limits: Range) -> float:
    """The largest magnitude of the symmetric INT8 encoding that covers a range."""
    return Encoding.covering(INT8, *limits).limits[1]


def _without_rounding(function: relay.Function, layers: Collection[str | None]) -> relay.Function:
    """Remove the quantization before these layers. Relay can skip dense ones only all at once."""

    def rule(call: relay.Call, operands: list[Any]) -> relay.Call:
        if op_name(call) in expressions.LAYERS and name_of(call) in layers:
            operands = [each.args[0] if op_name(each) == _SITE else each for each in operands]
        return expressions.call_again(call, operands)

    if not layers:
        return function
    body = expressions.rewrite_calls(function, rule).body
    used = set(relay.analysis.free_vars(body))
    params = [each for each in function.params if each in used]
    return relay.Function(params, body, attrs=function.attrs)


def _buildable(call: relay.Call, operands: list[Any]) -> relay.Call:
    """Adjust a layer for Relay's AVX-512 rules, which need `kernel_size` and no `units`."""
    layer = call
    if op_name(call) == "nn.dense":
        layer = relay.nn.dense(*operands, out_dtype=call.attrs.out_dtype)
    elif op_name(call) == "nn.conv2d":
        weights, layout = shape_of(call.args[1]), call.attrs.kernel_layout
        window = [weights[layout.index(axis)] for axis in "HW"] if layout.isalpha() else None
        options = attributes(call) | {"kernel_size": call.attrs.kernel_size or window}
        layer = relay.nn.conv2d(*operands, **options)
    return relay.Call(layer.op, operands, layer.attrs, span=call.span)


def _holds_constant(site: relay.Call) -> bool:
    return isinstance(site.args[0], relay.Constant)


def _tensor_name(site: relay.Call) -> str:
    tensor = site
    while op_name(tensor) in _ANNOTATIONS or (op_name(tensor) == "copy" and not name_of(tensor)):
        tensor = tensor.args[0]
    if (name := name_of(tensor)) is None:
        raise ModelError(f"cannot tell which tensor a {op_name(tensor) or 'node'} of Relay gives")
    return name


def _split_conversions(module: tvm.IRModule, config: Any) -> tvm.IRModule:
    if config.partition_conversions == "disabled":
        return module
    # Scales that are no powers of two are applied in int64, and int16 avoids an overflow.
    integers = {config.dtype_input, config.dtype_weight, config.dtype_activation, "int16", "int64"}
    try:
        return partition_conversions(
            module, integers, config.partition_conversions == "fully_integral"
        )
    except AssertionError as error:
        raise ModelError("the module is not fully integral: some operators stay float") from error
