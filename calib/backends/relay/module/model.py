"""A user's `(mod, params)` as a model that calib can calibrate and compare."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.relay.quantize.quantize import prerequisite_optimize

from calib.backends.relay.compiler import executor
from calib.backends.relay.expressions import op_name
from calib.backends.relay.library import host_target
from calib.backends.relay.module import expressions
from calib.backends.relay.module.config import choose_config
from calib.backends.relay.module.expressions import name_of
from calib.backends.relay.module.passes import Annotated
from calib.backends.relay.module.storage import write_module
from calib.calibration.native import NativeModel
from calib.calibrators import Range
from calib.data import Recording
from calib.errors import ModelError
from calib.signature import TensorSpec
from calib.stats import TensorStatistics
from calib.stats.batches import measure_batches
from calib.stats.collect import merged


class RelayModel(NativeModel):
    """A float module with its parameters bound. The caller's module is left as it was.

    Attributes:
        function: `main`, with batch normalisation folded and every tensor named.
    """

    name = "a Relay module"
    backend = "relay"
    suffix = ".relay"

    def __init__(self, mod: tvm.IRModule, params: Mapping[str, Any] | None) -> None:
        self._source = bind(mod, params)
        main = self._source["main"]
        self.inputs = input_specs(main)
        self.outputs = tuple(
            _spec(f"output{index}", kind) for index, kind in enumerate(_leaves(main.ret_type))
        )
        names = ",".join(spec.name for spec in self.inputs)  # The hash leaves names out.
        self.fingerprint = f"relay:{tvm.ir.structural_hash(main) % 2**64:016x}:{names}"
        for layer in expressions.layers(main):
            if (dtype := layer.args[0].checked_type.dtype) != "float32":
                raise ModelError(
                    f"the module has an {op_name(layer)} in {dtype}; give the float32 module"
                )
        with expressions.running_passes("prepare the module"):
            prepared = prerequisite_optimize(self._source)
        self.function = expressions.name_calls(prepared["main"])

    def collect(self, recording: Recording) -> dict[str, TensorStatistics]:
        operands = [each for layer in expressions.layers(self.function) for each in layer.args]
        inputs = [spec.name for spec in self.inputs if spec.dtype.kind == "f"]
        return self.measure(recording, [*inputs, *filter(None, map(name_of, operands))])

    def measure(self, recording: Recording, names: Iterable[str]) -> dict[str, TensorStatistics]:
        """Statistics of the named tensors, holding only one batch of them at a time."""
        tensors = {name_of(node): node for node in expressions.nodes(self.function)}
        wanted = [name for name in dict.fromkeys(names) if name in tensors]
        body = relay.Tuple([relay.copy(tensors[name]) for name in wanted])
        graph = executor(expressions.typed(relay.Function(self.function.params, body)), {}, None)

        def run(inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
            for spec, array in zip(self.inputs, inputs, strict=True):
                if graph.get_input_index(spec.name) >= 0:  # Unused inputs are dropped.
                    graph.set_input(spec.name, array)
            graph.run()
            return {name: graph.get_output(index).numpy() for index, name in enumerate(wanted)}

        return merged(measure_batches(run, self.inputs, recording, together=True))

    def write_float(self, path: Path) -> None:
        write_module(self._source, path)

    def write_int8(
        self, path: Path, ranges: Mapping[str, Range], target: str | None
    ) -> dict[str, str]:
        config = choose_config(host_target(target), {"partition_conversions": "disabled"})
        module = Annotated(self.function, config).realize(ranges)
        write_module(module, path)
        return _float_layers(expressions.name_calls(module["main"]))


def bind(mod: tvm.IRModule, params: Mapping[str, Any] | None) -> tvm.IRModule:
    """A new module whose `main` takes only what is not among the parameters."""
    if not isinstance(mod, tvm.IRModule):
        raise ModelError(f"expected a tvm.IRModule, not {type(mod).__name__}")
    functions = {name.name_hint: function for name, function in mod.functions.items()}
    if not isinstance(main := functions.get("main"), relay.Function):
        raise ModelError("the module has no Relay function called main")
    with expressions.running_passes("bind the module's parameters"):
        return expressions.typed(relay.build_module.bind_params_by_name(main, params or {}))


def input_specs(function: relay.Function) -> tuple[TensorSpec, ...]:
    return tuple(_spec(each.name_hint, each.checked_type) for each in function.params)


def _spec(name: str, kind: Any) -> TensorSpec:
    if not isinstance(kind, relay.TensorType):
        raise ModelError(f"{name!r} is not a tensor; inputs and outputs must be tensors")
    if not all(isinstance(size, tvm.tir.IntImm) for size in kind.shape):
        raise ModelError(f"{name!r} has the shape {kind.shape}; give the module static shapes")
    return TensorSpec(name, np.dtype(kind.dtype), tuple(map(int, kind.shape)))


def _leaves(kind: Any) -> Iterator[Any]:
    if isinstance(kind, relay.TupleType):
        for field in kind.fields:
            yield from _leaves(field)
    else:
        yield kind


def _float_layers(function: relay.Function) -> dict[str, str]:
    reasons = dict.fromkeys(expressions.LAYERS, "the qconfig skips it")
    for kind in ("conv1d_transpose", "conv2d_transpose", "conv3d", "conv3d_transpose", "matmul"):
        reasons[f"nn.{kind}"] = "relay.quantize has no rule for it"
    return {
        str(name_of(node)): reasons[kind]
        for node in expressions.nodes(function)
        if (kind := op_name(node) or "") in reasons and "int" not in str(node.attrs.out_dtype)
    }
