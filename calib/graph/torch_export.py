"""Exporting a `torch.nn.Module` to ONNX."""

import contextlib
import inspect
import io
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from calib.errors import CalibWarning, ModelError
from calib.graph import torch_outputs
from calib.graph.storage import root_cause
from calib.logs import silenced
from calib.signature import Shape, ShapeRange, TensorSpec

Examples = Mapping[str, np.ndarray]

OPSET = 18  # The oldest that torch's current exporter writes.
_TRACED = "calib.traced"  # A key in the metadata of what the TorchScript exporter made.


class ExportedInput(NamedTuple):
    """One input as given to the exporter, kept so that the same graph can be exported again."""

    spec: TensorSpec
    example_shape: Shape


def is_module(source: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever holds a module has imported torch.
    return torch is not None and isinstance(source, torch.nn.Module)


def parameters(module: Any) -> dict[str, bool]:
    """The named arguments of `forward`, and whether each is required."""
    if hasattr(module.forward, "schema"):  # TorchScript has no Python signature.
        return {a.name: not a.has_default_value() for a in module.forward.schema.arguments[1:]}
    return {
        name: parameter.default is parameter.empty
        for name, parameter in inspect.signature(module.forward).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def name_examples(module: Any, examples: Any, names: Sequence[str] | None) -> Examples:
    """One array per input, under the name that the input will have."""
    if examples is None:
        raise ModelError("a torch module needs example_inputs to be exported")
    if isinstance(examples, Mapping):
        names, examples = names or list(examples), [examples[n] for n in names or examples]
    elif not isinstance(examples, (list, tuple)):
        examples = [examples]
    if names is None:
        known = list(parameters(module))
        names = [known[i] if i < len(known) else f"input_{i}" for i in range(len(examples))]
    if len(names) != len(examples):
        raise ModelError(f"{len(names)} input_names were given for {len(examples)} example_inputs")
    arrays = (x.detach().cpu().numpy() if hasattr(x, "detach") else np.asarray(x) for x in examples)
    # NumPy data is often float64, which the module's weights are not.
    weights = next(module.parameters(), None)
    floats = np.float32 if weights is None else weights.detach().new_zeros(0).cpu().numpy().dtype
    return {
        name: array.astype(floats) if array.dtype.kind == "f" else array
        for name, array in zip(names, arrays, strict=True)
    }


def signature(examples: Examples, seen: Mapping[str, ShapeRange]) -> list[TensorSpec]:
    """The input specs. The batch, token inputs' lengths, and axes seen to vary are dynamic."""
    specs = []
    for name, array in examples.items():
        always_free = 2 if array.dtype.kind in "ib" else 1
        smallest, _, largest = seen.get(name, [array.shape] * 3)
        shape = tuple(
            low if low == high and axis >= always_free else "?"
            for axis, (low, high) in enumerate(zip(smallest, largest, strict=True))
        )
        specs.append(TensorSpec(name, array.dtype, shape))
    return specs


def export(
    module: Any,
    inputs: Sequence[TensorSpec],
    examples: Examples,
    *,
    only_trace: bool = False,
    as_version_1: bool = False,
) -> ir.Model:
    """Export with torch's current exporter, or else with its TorchScript one.

    `as_version_1` gives tensors the names that calibration files of that version know them by.
    """
    exporters = [_with_torchscript] if only_trace else [_with_dynamo, _with_torchscript]
    if _has_free_recurrence(module, inputs) and not as_version_1:
        exporters.reverse()
    model, returned = _export(module, inputs, examples, exporters)
    if not as_version_1:
        torch_outputs.name_outputs(model, returned.names)
    if returned.has_cache and not only_trace:
        warnings.warn(
            f"{type(module).__name__} returns a KV cache, which an export from tensors leaves out, "
            "so each new token would cost a whole prompt. To keep it, calibrate on texts, or on "
            "calib.huggingface.load(model). If you need none, set model.config.use_cache = False",
            CalibWarning,
            stacklevel=2,
        )
    return model


def _has_free_recurrence(module: Any, inputs: Sequence[TensorSpec]) -> bool:
    """Whether an RNN has a dynamic length, which torch.export would silently make fixed."""
    import torch

    has_free_length = any(isinstance(x, str) for spec in inputs for x in (spec.shape or ())[1:])
    recurrent = (each for each in module.modules() if isinstance(each, torch.nn.RNNBase))
    return any(has_free_length or not each.batch_first for each in recurrent)


class _Returned:
    """What the module was last seen to return."""

    names: Sequence[str] = ()
    has_cache = False

    def note(self, result: Any) -> tuple[Any, ...]:
        """Record the result's names, and return its tensors."""
        named = list(torch_outputs.named_tensors(result))
        self.names, self.has_cache = [name for name, _ in named], torch_outputs.holds_cache(result)
        return tuple(tensor for _, tensor in named)


def _export(
    module: Any, inputs: Sequence[TensorSpec], examples: Examples, exporters: Sequence[Any]
) -> tuple[ir.Model, _Returned]:
    import torch

    device = next((p.device for p in module.parameters()), "cpu")
    free = [
        [axis for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]
        for spec in inputs
    ]
    names = [spec.name for spec in inputs]
    arrays = [examples[name] for name in names]
    failures, returned = [], _Returned()
    with evaluating(module), quiet(), torch.no_grad():
        # The exporter takes a size of 1 for a constant, so first try with more.
        for attempt in (list(map(_doubled, arrays, free)), arrays):
            tensors = tuple(torch.tensor(array, device=device) for array in attempt)
            for exporter in exporters:
                try:
                    model = exporter(_positional(module, names, returned), tensors, names, free)
                    if isinstance(module, torch.jit.ScriptModule):
                        returned.note(module(*tensors))
                    return model, returned
                except Exception as error:  # The user's code runs in there, and may raise anything.
                    failures.append(error)
    raise ModelError(
        f"cannot export {type(module).__name__} to ONNX: {root_cause(failures[-1])}"
    ) from failures[0]


def was_traced(model: ir.Model) -> bool:
    """Whether the export holds only the path that its examples took through the module's code."""
    return _TRACED in model.metadata_props


def call(module: Any, names: Sequence[str], tensors: Sequence[Any]) -> Any:
    """Run the module on inputs given in the exported model's order."""
    known = list(parameters(module))
    if list(names) != known[: len(names)] and set(names) <= set(known):
        return module(**dict(zip(names, tensors, strict=True)))
    return module(*tensors)


def _positional(module: Any, names: Sequence[str], returned: _Returned) -> Any:
    """A module that takes its inputs in order and returns only tensors."""
    import torch

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module
            self.training = False

        def forward(self, *tensors: Any) -> Any:
            return returned.note(call(self.model, names, tensors))

    return module if isinstance(module, torch.jit.ScriptModule) else Positional()


def _with_dynamo(module: Any, tensors: tuple, names: list[str], free: list[list[int]]) -> ir.Model:
    import torch

    dynamic = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free)
    return torch.onnx.export(
        module,
        tensors,
        input_names=names,
        dynamic_shapes=(dynamic,),
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    ).model


def _with_torchscript(
    module: Any, tensors: tuple, names: list[str], free: list[list[int]]
) -> ir.Model:
    import torch

    if isinstance(module, torch.jit.ScriptModule):
        # The exporter edits a scripted module's code, so the next export would get other names.
        module = torch.jit.load(io.BytesIO(module.save_to_buffer()))
    file = io.BytesIO()
    axes = dict(zip(names, free, strict=True))
    torch.onnx.export(
        module, tensors, file, input_names=names, dynamic_axes=axes, opset_version=17, dynamo=False
    )
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    model.metadata_props[_TRACED] = "true"
    return model


def _doubled(array: np.ndarray, axes: list[int]) -> np.ndarray:
    for axis in axes:
        if array.shape[axis] == 1:
            array = array.repeat(2, axis)
    return array


@contextlib.contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Eval mode, after which every part gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporters, whose warnings are about calls that the user did not make."""
    with silenced("torch.onnx"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
