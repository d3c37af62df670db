"""Which function of a module is the model, and which of its parameters are weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from calib.errors import ModelError

_MISMATCH = relax.analysis.BaseCheckResult.FAIL_L0


@dataclass(frozen=True)
class Entry:
    module: tvm.IRModule
    name: str
    inputs: list[relax.Var]
    weights: dict[relax.Var, np.ndarray]

    @property
    def function(self) -> relax.Function:
        return self.module[self.name]


def find_entry(source: Any) -> Entry:
    """Find the model's function, inputs and weights, in a module or `(module, params)`."""
    module, given = source if isinstance(source, tuple) else (source, None)
    name = _entry_name(module)
    function = module[name]
    weights = _weights(name, function, given)
    inputs = [each for each in function.params if each not in weights]
    if missing := inputs[int(function.attrs.get("num_input", len(inputs))) :]:
        raise ModelError(
            f"the Relax function {name!r} has no value for its weight {missing[0].name!r}; "
            "give the model as (module, params)"
        )
    for each in inputs:
        if not isinstance(each.ty, relax.TensorType) or each.ty.ndim < 0 or not each.ty.dtype:
            raise ModelError(
                f"the parameter {each.name!r} of the Relax function {name!r} is {each.ty}; "
                "inputs must be tensors of a known type and rank"
            )
    return Entry(module, name, inputs, weights)


def _entry_name(module: tvm.IRModule) -> str:
    functions = {
        var.name_hint: each
        for var, each in module.functions_items()
        if isinstance(each, relax.Function)
    }
    public = [name for name, each in functions.items() if "global_symbol" in each.attrs]
    names = ["main"] if "main" in functions else public or list(functions)
    if len(names) != 1:
        found = ", ".join(map(repr, sorted(names))) or "no Relax function"
        raise ModelError(
            f"the module needs one Relax function, or one named 'main'; it has {found}"
        )
    return names[0]


def _weights(name: str, function: relax.Function, given: Any) -> dict[relax.Var, np.ndarray]:
    """Match the given weights, a dict by name or a list for the last parameters, to parameters."""
    if isinstance(given, Mapping) and isinstance(given.get(name), list | tuple | tvm.ir.Array):
        given = given[name]  # As `detach_params` gives them.
    if not isinstance(given, Mapping | list | tuple | tvm.ir.Array | None):
        raise ModelError(f"params must be a list or a dict of tensors, not {type(given).__name__}")
    given, parameters = given or function.attrs.get("params", []), list(function.params)
    if isinstance(given, Mapping):
        known = {each.name: each for each in parameters}
        if unknown := [key for key in given if key not in known]:
            raise ModelError(f"the Relax function {name!r} has no parameter {unknown[0]!r}")
        pairs = [(each, given[key]) for key, each in known.items() if key in given]
    else:
        first = int(function.attrs.get("num_input", max(len(parameters) - len(given), 0)))
        if given and len(given) != len(parameters[first:]):
            raise ModelError(
                f"params has {len(given)} tensors, but the Relax function {name!r} takes "
                f"{len(parameters[first:])} weights"
            )
        pairs = list(zip(parameters[first:], given, strict=False))
    return {parameter: _fitting(parameter, value) for parameter, value in pairs}


def _fitting(parameter: relax.Var, value: Any) -> np.ndarray:
    array = value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.array(value)
    if array.dtype.kind not in "OUS":
        found = relax.TensorType(array.shape, array.dtype.name)
        if relax.analysis.type_base_check(parameter.ty, found) != _MISMATCH:
            return array
    raise ModelError(
        f"the weight {parameter.name!r} is {parameter.ty}, but params gives it "
        f"{array.dtype}{list(array.shape)}"
    )
