"""The model, its data and the changes so far, as each refinement pass finds them."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Protocol

import numpy as np
import onnx_ir as ir

from calib import progress
from calib.calibrators import Calibrator, Range, choose_ranges
from calib.data import Batch, Recording
from calib.data.rebatch import fit_batch
from calib.errors import OptionError
from calib.formats import Format
from calib.formats.format import INT8_WEIGHTS
from calib.graph import Model
from calib.graph.editing import Editor, name_of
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
from calib.stats.padding import Padding, find_padding

SURVEYED_SAMPLES = 64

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
    ) -> None:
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
        formats = (format.signed() for row in rows if (format := row.weight_format))
        for format in dict.fromkeys([INT8_WEIGHTS, *formats]):
            yield format, self._roundings.setdefault(format, {})

    def run(
        self, tensors: Sequence[str], activity: str, samples: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """The named tensors of `graph` without padding, by batch, over about `samples` or all."""
        recording, names = self._fitted, list(dict.fromkeys(tensors))
        if not names:
            return
        stride = max(recording.num_samples // samples, 1) if samples else 1
        self.graph.sort()  # A Mul is added at the end.
        exact = self._rescaled.clone()
        self.adjustments.raise_bounds(exact.graph)
        with (
            Session(exact, names) as session,
            progress.task(activity, -(-self.batches // stride)) as task,
        ):
            for batch in islice(recording, 0, None, stride):
                for piece in fit_batch(batch, self._source.inputs):
                    real = {
                        name: self._padding.drop_from(piece, self._origins.source_of(name), x)
                        for name, x in zip(names, session(piece.inputs), strict=True)
                    }
                    if any(x.size for x in real.values()):
                        yield real
                task.advance()

    @cached_property
    def _padding(self) -> Padding:
        return find_padding(self._source, self._recording)

    def absorb(self, absorption: Absorption) -> None:
        """Let a layer do the work of the node after it."""
        self._absorbed.update(x.name for x in self._nodes[absorption.node].inputs if x)
        self._rescale([absorption])

    def amplify_stream(self, stream: Stream, gains: np.ndarray) -> None:
        """Multiply a stream's channels where they are written, and divide where they are read."""
        for layer in stream.readers:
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
        for layer in layers:
            self.survey(layer).amplify(layer, gains)
        self._rescale([*edits, multiplier])
        self._origins.note(_input_name(nodes[0], index), source, factors)
        if gate:
            self._origins.note(name_of(layers[0].input), name_of(layers[0].input), factors)

    def _rescale(self, edits: list[Rescaling]) -> None:
        if self.roundings or "_measured" in vars(self):
            raise OptionError("refine: the passes that rescale tensors must come before the others")
        for edit in edits:
            edit.apply(self._nodes, self._editor)
        self._rescalings += edits
        self._nodes = {name_of(node): node for node in self.graph}

    @cached_property
    def _surveys(self) -> dict[ir.Node, Survey]:
        layers = [x for x in map(as_layer, self.graph) if x and matrices.is_product(x)]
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
            model, padding = replace(self._source, onnx=probed), self._padding.extended(sources)
            self._measurements[key] = collect(model, self._recording, padding)
        statistics = dict(self._measurements[key])
        rescaled = {name: statistics.pop(probe) for name, probe in probes.items()}
        return statistics, self._origins.completed(rescaled)


def _input_name(node: ir.Node, index: int) -> str:
    value = node.inputs[index]
    assert value is not None
    return name_of(value)
