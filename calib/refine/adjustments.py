"""What refinement changes in a model, as plain data that a file can hold and any backend apply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from calib.formats import Encoding, Format, Stored
from calib.formats.format import INT8_WEIGHTS, PAIRED_WEIGHTS
from calib.graph.editing import Editor, constant, input_at, name_of
from calib.graph.rules import Layer, as_layer
from calib.refine import clips
from calib.refine.absorption import Absorption, undo_multiplier
from calib.refine.centring import Centring
from calib.refine.constants import bias_slot, find_node, misfit, on_demand, set_constant


@dataclass(frozen=True, eq=False)
class Scaling:
    """Multiplies one constant input of a node."""

    node: str
    input: int
    factors: np.ndarray

    def apply(self, nodes: Mapping[str, ir.Node], editor: Editor) -> None:
        node = find_node(nodes, self.node)
        old = value.const_value if (value := input_at(node, self.input)) else None
        if old is None or not _broadcasts(self.factors.shape, tuple(old.shape.numpy())):
            raise misfit(self.node)
        set_constant(editor, node, self.input, on_demand(lambda: old.numpy() * self.factors, old))


@dataclass(frozen=True, eq=False)
class Multiplier:
    """Inserts a per-channel Mul before some layers, or before the Mul that gates their input."""

    layers: tuple[str, ...]
    output: str
    factors: np.ndarray
    input: int = 0

    def apply(self, nodes: Mapping[str, ir.Node], editor: Editor) -> None:
        readers = [find_node(nodes, name) for name in self.layers]
        source = input_at(readers[0], self.input)
        if source is None or any(input_at(node, self.input) is not source for node in readers):
            raise misfit(self.layers[0])
        factors = editor.constant(f"{self.output}_factors", self.factors)
        product = editor.node("Mul", self.output, [source, factors])
        product.type, product.shape = source.type, source.shape
        for node in readers:
            node.replace_input_with(self.input, product)


Rescaling = Scaling | Multiplier | Absorption | Centring


@dataclass(frozen=True, eq=False)
class Rounding:
    """A layer's refined integer weights (`None` for round-to-nearest) and its bias correction.

    In 8 bits, unless pairs are limited, each channel's largest magnitude is 127. So any tool that
    quantizes the dequantized weights gets the same integers. Block weights come with `scales`.
    """

    integers: np.ndarray | None = None
    bias_shift: np.ndarray | None = None
    scales: np.ndarray | None = None

    def stored(self, layer: Layer, format: Format) -> Stored | None:
        if self.integers is None:
            return None
        shape = list(layer.shape)
        if self.integers.shape != tuple(shape):
            raise misfit(name_of(layer.node))
        if not format.block_size:
            return Stored(layer.encoding(format.signed()), self.integers)
        axis = 1 - layer.channel_axis
        shape[axis] = -(-shape[axis] // format.block_size)
        if self.scales is None or self.scales.shape != tuple(shape):
            raise misfit(name_of(layer.node))
        return Stored(Encoding(format, self.scales, 0, axis), self.integers)

    def apply(self, layer: Layer, editor: Editor, format: Format) -> None:
        """Give the float layer the values that these integers stand for, and shift its bias."""
        if stored := self.stored(layer, format):
            restore = partial(stored.encoding.restore, stored.integers)
            set_constant(editor, layer.node, 1, on_demand(restore, layer.tensor))
        self._shift_bias(layer, editor)

    def prepare(self, layer: Layer, editor: Editor, format: Format) -> dict[str, Stored]:
        """Like `apply`, before writing Q/DQ, but block weights are returned by node name instead.

        Their scales were searched for, so quantizing float weights would not recover them.
        """
        if format.block_size and (stored := self.stored(layer, format)):
            self._shift_bias(layer, editor)
            return {name_of(layer.node): stored}
        self.apply(layer, editor, format)
        return {}

    def _shift_bias(self, layer: Layer, editor: Editor) -> None:
        if self.bias_shift is not None:
            slot = bias_slot(layer)
            if slot is None or len(self.bias_shift) != layer.channels:
                raise misfit(name_of(layer.node))
            bias = constant(input_at(*slot))
            set_constant(editor, *slot, self.bias_shift + (0 if bias is None else bias))


@dataclass(frozen=True, eq=False)
class Adjustments:
    """Everything that refinement changed in a model.

    `rescalings` leave the float outputs unchanged. A Clip whose channels they scale needs a bound
    per channel: `clip_gains` has the factors, by node name. `roundings` is keyed by the signed
    weight format, and then by layer name.
    """

    rescalings: tuple[Rescaling, ...] = ()
    roundings: Mapping[Format, Mapping[str, Rounding]] = field(default_factory=dict)
    clip_gains: Mapping[str, np.ndarray] = field(default_factory=dict)

    def rescale(self, graph: ir.Graph) -> None:
        """Apply the rescalings. The outputs are as before once `raise_bounds` has run too."""
        if self.rescalings:
            nodes, editor = {name_of(node): node for node in graph}, Editor(graph)
            for rescaling in self.rescalings:
                rescaling.apply(nodes, editor)
                nodes[name_of(graph[-1])] = graph[-1]  # A later one may change a Mul just added.
            graph.sort()

    def raise_bounds(self, graph: ir.Graph) -> None:
        """Give each rescaled Clip per-channel bounds, unless quantization clips as much anyway."""
        if self.clip_gains:
            nodes, editor = {name_of(node): node for node in graph}, Editor(graph)
            for name, gains in self.clip_gains.items():
                if (top := clips.upper_bound(clip := find_node(nodes, name))) is None:
                    raise misfit(name)
                if not clips.is_rounded_within(clip.outputs[0], top):
                    clips.bound_by_channel(editor, clip, top * gains)
            graph.sort()

    def drop_idle_multipliers(self, graph: ir.Graph) -> None:
        """Remove the smoothing Muls before layers whose inputs turned out to stay float."""
        values, editor = {value.name: value for x in graph for value in x.outputs}, Editor(graph)
        for each in reversed(self.rescalings):
            if isinstance(each, Multiplier) and each.output in values:
                undo_multiplier(editor, values[each.output])

    @property
    def lacks_paired(self) -> bool:
        """Whether only full-range weights were refined, not pair-limited ones, as in version 1."""
        return bool(self.rounded(INT8_WEIGHTS)) and not self.rounded(PAIRED_WEIGHTS)

    def rounded(self, format: Format) -> Mapping[str, Rounding]:
        """The roundings made for this format, by layer. Those for other scales would add error."""
        return self.roundings.get(format.signed(), {})

    def round(self, graph: ir.Graph, formats: Mapping[str, Format]) -> dict[str, Stored]:
        """Apply each named layer's rounding to a rescaled graph. Returns those in blocks."""
        editor, in_blocks = Editor(graph), dict[str, Stored]()
        for layer in [x for x in map(as_layer, graph) if x and x.node.name in formats]:
            name = name_of(layer.node)
            if rounding := self.rounded(formats[name]).get(name):
                in_blocks |= rounding.prepare(layer, editor, formats[name])
        return in_blocks


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)
