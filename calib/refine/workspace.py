"""The model, its data and the changes so far, as each refinement pass finds them."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calib.calibrators import Calibrator, Range, choose_ranges
from calib.data import Batch, Recording
from calib.errors import OptionError
from calib.formats import Format, LayerFormat
from calib.formats.format import INT8_WEIGHTS
from calib.graph import Model
from calib.graph.editing import Editor, name_of
from calib.graph.recurrent import as_any_layer
from calib.graph.rules import Layer, as_layer
from calib.graph.session import Session
from calib.plan.placement import Placement
from calib.refine import matrices
from calib.refine.absorption import Absorption
from calib.refine.adjustments import Adjustments, Multiplier, Rescaling, Rounding, Scaling
from calib.refine.centring import Centring
from calib.refine.origins import Origins
from calib.refine.sampler import Batches, Sampler
from calib.refine.streams import Stream, find_gate
from calib.refine.survey import Survey, survey_layers
from calib.stats import TensorStatistics
from calib.stats.collect import collect
from calib.stats.runs import BYTES_PER_RUN, BYTES_PER_SMALL_RUN

SURVEYED_SAMPLES = 64

# Statistics of one model on the same data, by a digest of how the model was rescaled.
Measurements = dict[str, dict[str, TensorStatistics]]
NOT_RESCALED = hashlib.sha256().hexdigest()


class Workspace:
    """What a `Refinement` works on. Nothing is measured until a pass asks for it.

    Attributes:
        graph: The model's graph, rescaled as far as passes have come. Only read it.
        roundings: How each layer is to be rounded, by node name.
        overridden: The tensors whose ranges the user chose, which must be left alone.
        excluded: The nodes that the user keeps in float.
        rangeless: The format of each dense layer, by node name, whose input is to stay float or be
            scaled token by token. The passes for fixed ranges leave those alone.
    """

    def __init__(
        self,
        model: Model,
        recording: Recording,
        calibrator: Calibrator,
        overrides: Mapping[str, Calibrator],
        placements: Sequence[Placement],
        measurements: Measurements | None = None,
        fitted: Batches | None = None,
        excluded: Collection[str] = (),
        rangeless: Mapping[str, LayerFormat] | None = None,
    ) -> None:
        self.rangeless = dict(rangeless or {})
        self._measurements = {} if measurements is None else measurements
        self._source, self._recording = model, recording
        # Statistics come from all the data, and `run` from the fitted part.
        only = _worth_measuring(model, self.rangeless.keys(), excluded, overrides)
        self.sampler = Sampler(model, recording, fitted or recording, only)
        self._calibrator, self._overrides = calibrator, overrides
        self._rescaled = model.onnx.clone()
        self.graph = self._rescaled.graph
        self.roundings: dict[str, Rounding] = {}
        self._roundings = {INT8_WEIGHTS: self.roundings}
        self._placements = placements
        self.overridden, self.excluded = frozenset(overrides), frozenset(excluded)
        self._nodes, self._editor = {name_of(node): node for node in self.graph}, Editor(self.graph)
        self._rescalings: list[Rescaling] = []
        self._absorbed: set[str | None] = set()  # Tensors that `graph` no longer has.
        self._origins = Origins(self.graph)

    @property
    def batches(self) -> int:
        return self.sampler.batches

    @property
    def layers(self) -> list[Layer]:
        """The convolutions and dense layers with finite inputs, as they are now."""
        return list(filter(None, map(as_layer, self._surveys)))

    def layer(self, node: ir.Node) -> Layer:
        """One of `layers`, with the weights and the input that it has by now."""
        layer = as_layer(node)
        assert layer is not None
        return layer

    def is_surveyed(self, layer: Layer) -> bool:
        return layer.node in self._surveys

    def survey(self, layer: Layer) -> Survey:
        return self._surveys[layer.node]

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """The range of each tensor of `graph`. A pass may change them."""
        ranges = choose_ranges(self.statistics, self._calibrator, self._overrides)
        return self._origins.within_clips(ranges)

    @cached_property
    def statistics(self) -> dict[str, TensorStatistics]:
        """The statistics of each tensor of `graph`."""
        every = self._measured[0] | self._measured[1]
        return {name: each for name, each in every.items() if name not in self._absorbed}

    @property
    def source_statistics(self) -> dict[str, TensorStatistics]:
        measured = self._measured[0]
        if not self.sampler.only or not measured:
            return measured
        rest, known = self.sampler.glimpse(), next(iter(measured))
        more = measured[known].size / max(rest[known].size, 1)  # Scale up to all the data.
        return {name: replace(x, size=x.size * more) for name, x in rest.items()} | measured

    @property
    def adjustments(self) -> Adjustments:
        roundings = {format: dict(each) for format, each in self._roundings.items() if each}
        return Adjustments(tuple(self._rescalings), roundings, self._origins.clip_gains)

    def roundings_of(self, layer: Layer) -> Iterator[tuple[Format, dict[str, Rounding]]]:
        """Each format that a backend may give the layer's weights, with its dict of roundings."""
        rows = (row for each in self._placements for row in each.kernels_for(layer).values())
        usual = (row.weight_format for row in rows if not row.format.on_request)
        formats = (format.signed() for format in usual if format)
        for format in dict.fromkeys([INT8_WEIGHTS, *formats]):
            yield format, self.roundings_in(format)

    def roundings_in(self, format: Format) -> dict[str, Rounding]:
        return self._roundings.setdefault(format, {})

    def weight_formats(self, layer: Layer) -> list[Format]:
        """The weight formats that backends use for one of the `rangeless` layers."""
        name = self.rangeless[name_of(layer.node)].name
        rows = (each.kernels_for(layer).get(name) for each in self._placements)
        return list(dict.fromkeys(x.signed() for row in rows if row and (x := row.weight_format)))

    def run(
        self, tensors: Sequence[str], activity: str, samples: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """The named tensors of `graph` without padding, by batch, over about `samples` or all."""
        stride = max(self.sampler.samples // samples, 1) if samples else 1
        return self.run_batches(tensors, activity, range(0, self.batches, stride))

    def runnable(self) -> ir.Model:
        """A copy of the rescaled model that computes what the source does."""
        self.graph.sort()  # A Mul is added at the end.
        exact = self._rescaled.clone()
        self.adjustments.raise_bounds(exact.graph)
        return exact

    def unpadded(self, piece: Batch, tensor: str, values: np.ndarray) -> np.ndarray:
        return self.sampler.padding.drop_from(piece, self._origins.source_of(tensor), values)

    def run_batches(
        self, tensors: Sequence[str], activity: str, numbers: Collection[int]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Like `run`, over the batches with these indices."""
        if not (names := list(dict.fromkeys(tensors))):
            return
        _ = self.sampler.padding  # First, or two sessions would be in memory at once.
        with Session(self.runnable(), names) as session:
            for piece in self.sampler.pieces(numbers, activity):
                results = zip(names, session(piece.inputs), strict=True)
                real = {name: self.unpadded(piece, name, x) for name, x in results}
                if any(x.size for x in real.values()):
                    yield real
                del results, real  # So that the next run can reuse their memory.

    def absorb(self, absorption: Absorption) -> None:
        """Let a layer do the work of the node after it."""
        self._absorbed.update(x.name for x in self._nodes[absorption.node].inputs if x)
        self._rescale([absorption])

    def amplify_stream(self, stream: Stream, gains: np.ndarray) -> None:
        """Multiply a stream's channels where they are written, and divide where they are read."""
        for layer in filter(self.is_surveyed, stream.readers):
            self.survey(layer).amplify(layer, gains)
        self._rescale(list(stream.scalings(gains)))
        for value, axes in stream.tensors.items():
            self._origins.note(name_of(value), name_of(value), gains.reshape(-1, *[1] * axes))

    def amplify_input(self, layers: Sequence[Layer], gains: np.ndarray) -> None:
        """Multiply the channels that layers share in a Mul, and divide their weights."""
        factors = gains.reshape(matrices.channel_shape(layers[0]))
        nodes, index = [layer.node for layer in layers], 0
        if gate := find_gate(layers):
            nodes, index = [gate[0]], gate[1]
        source = _input_name(nodes[0], index)
        edits: list[Rescaling] = [
            Scaling(name_of(layer.node), 1, matrices.along_inputs(layer, 1 / gains))
            for layer in layers
        ]
        multiplier = Multiplier(tuple(map(name_of, nodes)), f"{source}_smoothed", factors, index)
        for layer in filter(self.is_surveyed, layers):
            self.survey(layer).amplify(layer, gains)
        self._rescale([*edits, multiplier])
        self._origins.note(_input_name(nodes[0], index), source, factors)
        if gate:
            self._origins.note(name_of(layers[0].input), name_of(layers[0].input), factors)

    def centre_input(self, layers: Sequence[Layer], mean: np.ndarray) -> None:
        """Subtract a per-channel mean from the input that some `rangeless` layers share."""
        nodes, source = [layer.node for layer in layers], _input_name(layers[0].node, 0)
        self._rescale([Centring(tuple(map(name_of, nodes)), f"{source}_centred", -mean)])
        self._origins.note_offsets(_input_name(nodes[0], 0), source, -mean)

    def _rescale(self, edits: list[Rescaling]) -> None:
        if any(self._roundings.values()) or "_measured" in vars(self):
            raise OptionError("refine: the passes that rescale tensors must come before the others")
        for edit in edits:
            edit.apply(self._nodes, self._editor)
        self._rescalings += edits
        self._nodes = {name_of(node): node for node in self.graph}

    @cached_property
    def _surveys(self) -> dict[ir.Node, Survey]:
        nodes = (node for node in self.graph if node.name not in self.rangeless)
        layers = [x for x in map(as_layer, nodes) if x and matrices.is_product(x)]
        layers = [layer for layer in layers if not layer.input.is_initializer()]
        inputs = [name_of(layer.input) for layer in layers]
        runs = self.run(inputs, "Surveying channels", SURVEYED_SAMPLES) if layers else ()
        return survey_layers(layers, runs, min(SURVEYED_SAMPLES, self.sampler.samples))

    @cached_property
    def _measured(self) -> tuple[dict[str, TensorStatistics], dict[str, TensorStatistics]]:
        """Statistics of the source's tensors and of the rescaled ones, from one run of the data."""
        probed = self._source.onnx.clone()
        probes = self._origins.add_probes(probed.graph)
        if (key := self._origins.digest) not in self._measurements:
            sources = {probe: self._origins.source_of(name) for name, probe in probes.items()}
            model, padding = (
                replace(self._source, onnx=probed),
                self.sampler.padding.extended(sources),
            )
            only = self.sampler.only and [*probes.values(), *self.sampler.only]
            most = BYTES_PER_SMALL_RUN if self.rangeless else BYTES_PER_RUN
            self._measurements[key] = collect(model, self._recording, padding, only, most)
        statistics = dict(self._measurements[key])
        rescaled = {name: statistics.pop(probe) for name, probe in probes.items()}
        return statistics, self._origins.completed(rescaled)


def _worth_measuring(
    model: Model, rangeless: Collection[str], excluded: Collection[str], overridden: Collection[str]
) -> list[str] | None:
    """The tensors to measure: only layer inputs if none needs a range, else `None` for all."""
    layers = list(filter(None, map(as_any_layer, model.onnx.graph)))
    if rangeless and {*rangeless, *excluded}.issuperset(name_of(x.node) for x in layers):
        return [*overridden, *(name_of(layer.input) for layer in layers)]
    return None


def _input_name(node: ir.Node, index: int) -> str:
    value = node.inputs[index]
    assert value is not None
    return name_of(value)
