"""A model in the form that calib works on."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from calib.errors import ModelError
from calib.files import PathLike, atomic_write
from calib.graph import storage, torch_export, torch_program
from calib.graph.editing import name_of
from calib.graph.identity import fingerprint
from calib.graph.interface import default_inputs, settle_interface
from calib.graph.normalise import normalise
from calib.graph.relax import is_relax
from calib.graph.relax.convention import Convention
from calib.graph.torch_export import ExportedInput
from calib.graph.torch_state import state_of
from calib.signature import TensorSpec

# A path, an `onnx.ModelProto`, a torch module or `ExportedProgram`, a Relax module or a `Model`.
ModelSource = Any

_QUANTIZED_OPERATORS = (
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantize",
    "QLinear",
    "ConvInteger",
    "MatMulInteger",
)


@dataclass(frozen=True, eq=False)
class Model:
    """A float model, simplified to the form that calib works on. Make one with `load_model`."""

    name: str
    fingerprint: str  # Of the source, so that a newer optimizer does not change it.
    onnx: ir.Model = field(repr=False)
    source: ir.Model = field(repr=False)
    module: Any = field(default=None, repr=False)
    exported_inputs: tuple[ExportedInput, ...] = field(default=(), repr=False)  # Of the module.
    convention: Convention | None = field(default=None, repr=False)  # Of a Relax module.
    # Of a Hugging Face model's graph: makes batches of texts or clips, given the most to take.
    feeds: Callable[[Any, int | None], Any] | None = field(default=None, repr=False)
    card: Any = field(default=None, repr=False)  # Of the same: its class and its tokenizer.

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each input. A dynamic axis is a string."""
        return tuple(map(_spec, self.onnx.graph.inputs))

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each output."""
        return tuple(map(_spec, self.onnx.graph.outputs))

    @property
    def fixed_inputs(self) -> list[str]:
        """The inputs that are held at their default values, and so are not among `inputs`."""
        fed = {spec.name for spec in self.inputs}
        return [name for name in default_inputs(self.source) if name not in fed]

    def with_inputs(self, names: Iterable[str]) -> "Model":
        """The model in which, of the inputs that have a default value, just these can be fed."""
        defaults = set(default_inputs(self.source))
        fed = defaults.intersection(names)
        if fed == defaults.difference(self.fixed_inputs):
            return self
        return replace(self, onnx=normalise(self.source, fed))

    def original(self) -> ir.Model:
        """The model's original nodes, not simplified, in a graph that takes the same `inputs`."""
        return settle_interface(self.source, [spec.name for spec in self.inputs])

    def save(self, path: PathLike) -> None:
        """Write the simplified model as ONNX."""
        # With the name, a model that was read from an earlier save cannot replace it.
        with atomic_write(path, f"model {self.name}") as scratch:
            storage.write_onnx(self.onnx, scratch)


def load_model(
    source: ModelSource, example_inputs: Any = None, input_names: Sequence[str] | None = None
) -> Model:
    """Load and simplify an ONNX path or proto, a torch model or a Relax module.

    A `torch.nn.Module` needs `example_inputs`: an array, a sequence of them or a dict by name.
    It is exported in eval mode and left unchanged.
    """
    if isinstance(source, Model):
        return source
    if torch_export.is_module(source):
        examples = torch_export.name_examples(source, example_inputs, input_names)
        return load_module(source, torch_export.signature(examples, {}), examples)
    if torch_program.is_program(source):
        name = "ExportedProgram"
        return _exported_once(source, (), lambda: normalised(name, torch_program.convert(source)))
    if is_relax(source):
        from calib.graph.relax.translate import translate

        graph, convention = translate(source)
        return replace(normalised("Relax module", graph), convention=convention)
    if isinstance(source, onnx.ModelProto):
        name = source.graph.name or "model"
        graph = storage.from_proto(source, name, Path("model.onnx").absolute())
    elif isinstance(source, (str, os.PathLike)):
        name, graph = Path(source).name, storage.read_onnx(Path(source))
    else:
        raise ModelError(
            "a model is an ONNX path, an onnx.ModelProto, a torch.nn.Module, an ExportedProgram "
            f"or a Relax IRModule, not {type(source).__name__}"
        )
    return normalised(name, graph)


def load_module(
    module: Any,
    inputs: Sequence[TensorSpec],
    examples: torch_export.Examples,
    *,
    any_values: bool = False,
    as_version_1: bool = False,
) -> Model:
    """Export a module with the given signature. With `any_values`, only examples' shapes count."""

    def export() -> Model:
        graph = torch_export.export(module, inputs, examples, as_version_1=as_version_1)
        return normalised(type(module).__name__, graph)

    exported = tuple(ExportedInput(spec, examples[spec.name].shape) for spec in inputs)
    last = _EXPORTS.get(module)
    if last and torch_export.was_traced(last.model.source) and not any_values:
        del _EXPORTS[module]  # These examples may take another path through the module's code.
    model = _exported_once(module, (exported, as_version_1), export)
    return replace(model, module=module, exported_inputs=exported)


class _Export(NamedTuple):
    settings: object
    state: object
    model: Model  # Without the module, which it would keep alive.


# The last export of each torch module or program, for as long as the user holds that.
_EXPORTS: weakref.WeakKeyDictionary[Any, _Export] = weakref.WeakKeyDictionary()


def _exported_once(source: Any, settings: object, export: Callable[[], Model]) -> Model:
    last = _EXPORTS.get(source)
    if last is None or last.settings != settings or last.state != state_of(source):
        model = export()  # Before `state_of`, since running a module may fill its caches.
        last = _EXPORTS[source] = _Export(settings, state_of(source), model)
    return last.model


def normalised(name: str, source: ir.Model) -> Model:
    """Wrap a float graph as a `Model`, refusing one that is already quantized."""
    for node in source.graph.all_nodes():
        if node.op_type.startswith(_QUANTIZED_OPERATORS):
            raise ModelError(
                f"{name} is already quantized (it has a {node.op_type}); give the float model"
            )
    return Model(name, fingerprint(source), normalise(source), source)


def _spec(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType):
        raise ModelError(f"{value.name!r} is not a tensor; inputs and outputs must be tensors")
    shape = None
    if value.shape is not None:
        shape = tuple(d if isinstance(d, int) else d.value or "?" for d in value.shape)
    return TensorSpec(name_of(value), value.type.dtype.numpy(), shape)
