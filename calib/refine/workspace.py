"""The model, its data and the changes so far, as each refinement pass finds them."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np
import onnx_ir as ir

from calib import progress
from calib.calibrators import Calibrator, Range, choose_ranges
from calib.data import Batch, Recording
from calib.data.rebatch import fit_batch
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
from calib.refine.origins import Origins
from calib.refine.streams import Stream, find_gate
from calib.refine.survey import Survey, survey_layers
from calib.stats import TensorStatistics
from calib.stats.collect import collect
from calib.stats.padding import Padding, find_padding, may_be_padded

SURVEYED_SAMPLES = 64
_GOLDEN = 0.6180339887  # Its multiples fall in step with no pattern, such as prompt, step, prompt.

# Statistics of one model on the same data, by a digest of how the model was rescaled.
Measurements = dict[str, dict[str, TensorStatistics]]
NOT_RESCALED = hashlib.sha256().hexdigest()


class Batches(Protocol):
    """A recording, or a part of one."""

    num_batches: int
    num_samples: int

    def __iter__(self) -> Iterator[Batch]: ...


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
        # Statistics come from all the data, and `run` from these.
        self._fitted = fitted or recording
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
        return self._fitted.num_batches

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
        """Those of each tensor of `graph`."""
        every = self._measured[0] | self._measured[1]
        return {name: each for name, each in every.items() if name not in self._absorbed}

    @property
    def source_statistics(self) -> dict[str, TensorStatistics]:
        return self._measured[0]

    @property
    def adjustments(self) -> Adjustments:
        roundings = {format: dict(each) for format, each in self._roundings.items() if each}
        return Adjustments(tuple(self._rescalings), roundings, self._origins.clip_gains)

    def roundings_of(self, layer: Layer) -> Iterator[tuple[Format, dict[str, Rounding]]]:
        """Each format that a backend may give the layer's weights, and where its rounding goes."""
        rows = (row for each in self._placements for row in each.kernels_for(layer).values())
        usual = (row.weight_format for row in rows if not row.format.on_request)
        formats = (format.signed() for format in usual if format)
        for format in dict.fromkeys([INT8_WEIGHTS, *formats]):
            yield format, self.roundings_in(format)

    def roundings_in(self, format: Format) -> dict[str, Rounding]:
        return self._roundings.setdefault(format, {})

    def weight_formats(self, layer: Layer) -> list[Format]:
        """Those in which backends store the weights of one of the `rangeless` layers."""
        name = self.rangeless[name_of(layer.node)].name
        rows = (each.kernels_for(layer).get(name) for each in self._placements)
        return list(dict.fromkeys(x.signed() for row in rows if row and (x := row.weight_format)))

    def run(
        self, tensors: Sequence[str], activity: str, samples: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """The named tensors of `graph` without padding, by batch, over about `samples` or all."""
        stride = max(self._fitted.num_samples // samples, 1) if samples else 1
        return self._run(tensors, activity, range(0, self.batches, stride))

    def run_share(
        self, tensors: Sequence[str], activity: str, share: float
    ) -> Iterator[dict[str, np.ndarray]]:
        """The same over a share of the batches."""
        return self._run(tensors, activity, self.spread(share))

    def spread(self, share: float) -> set[int]:
        """The numbers of about that share of the batches, from all over the data."""
        return {number for number in range(self.batches) if number * _GOLDEN % 1 < share}

    def pieces(self, numbers: Collection[int], activity: str) -> Iterator[Batch]:
        """Those batches, in the size that the model takes."""
        with progress.task(activity, len(numbers)) as task:
            for batch in (x for number, x in enumerate(self._fitted) if number in numbers):
                yield from fit_batch(batch, self._source.inputs)
                task.advance()

    def runnable(self) -> ir.Model:
        """A copy of the rescaled model that computes what the source does."""
        self.graph.sort()  # A Mul is added at the end.
        exact = self._rescaled.clone()
        self.adjustments.raise_bounds(exact.graph)
        return exact

    def unpadded(self, piece: Batch, tensor: str, values: np.ndarray) -> np.ndarray:
        return self.padding.drop_from(piece, self._origins.source_of(tensor), values)

    def _run(
        self, tensors: Sequence[str], activity: str, numbers: Collection[int]
    ) -> Iterator[dict[str, np.ndarray]]:
        if not (names := list(dict.fromkeys(tensors))):
            return
        _ = self.padding  # Found before the session opens, since that takes a session too.
        with Session(self.runnable(), names) as session:
            for piece in self.pieces(numbers, activity):
                results = zip(names, session(piece.inputs), strict=True)
                real = {name: self.unpadded(piece, name, x) for name, x in results}
                if any(x.size for x in real.values()):
                    yield real

    @cached_property
    def padding(self) -> Padding:
        if self._needed is None:
            return find_padding(self._source, self._recording)
        # Finding it takes a dozen runs of what may be a large model.
        if any(may_be_padded(self._source, batch) for batch in self._recording):
            return find_padding(self._source, self._recording, self._needed)
        return Padding()

    @cached_property
    def _needed(self) -> list[str] | None:
        """Where no layer has a fixed range, the only tensors worth measuring are their inputs."""
        layers = list(filter(None, map(as_any_layer, self._source.onnx.graph)))
        rest = {name_of(layer.node) for layer in layers} - self.rangeless.keys() - self.excluded
        if rest or not self.rangeless:
            return None
        return [name_of(layer.input) for layer in layers]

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
        return survey_layers(layers, runs, min(SURVEYED_SAMPLES, self._fitted.num_samples))

    @cached_property
    def _measured(self) -> tuple[dict[str, TensorStatistics], dict[str, TensorStatistics]]:
        """Statistics of the source's tensors and of the rescaled ones, from one run of the data."""
        probed = self._source.onnx.clone()
        probes = self._origins.add_probes(probed.graph)
        if (key := self._origins.digest) not in self._measurements:
            sources = {probe: self._origins.source_of(name) for name, probe in probes.items()}
            model, padding = replace(self._source, onnx=probed), self.padding.extended(sources)
            only = self._needed and [*probes.values(), *self._needed]
            self._measurements[key] = collect(model, self._recording, padding, only)
        statistics = dict(self._measurements[key])
        rescaled = {name: statistics.pop(probe) for name, probe in probes.items()}
        return statistics, self._origins.completed(rescaled)


def _input_name(node: ir.Node, index: int) -> str:
    value = node.inputs[index]
    assert value is not None
    return name_of(value)
