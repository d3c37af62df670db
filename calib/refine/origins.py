"""Tracing rescaled tensors back to the source model, so that one run measures both graphs."""

import hashlib
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calib.calibrators import Range
from calib.graph.editing import Editor, name_of, operator, sole_reader
from calib.refine import clips
from calib.stats import TensorStatistics


class Origins:
    """Records each rescaled tensor as a tensor of the source model times per-channel factors."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._amplified: dict[str, tuple[str, np.ndarray]] = {}
        self._offsets: dict[str, np.ndarray] = {}  # Added after the factors, for centred tensors.

    def note(self, name: str, source: str, gains: np.ndarray) -> None:
        if source in self._offsets:
            self._offsets[name] = self._offsets[source] * gains
        source, earlier = self._amplified.get(source, (source, np.float32(1)))
        self._amplified[name] = (source, earlier * gains)

    def note_offsets(self, name: str, source: str, offsets: np.ndarray) -> None:
        self.note(name, source, np.ones_like(offsets))
        self._offsets[name] = self._offsets.get(name, 0) + offsets

    def source_of(self, name: str) -> str:
        return self._amplified[name][0] if name in self._amplified else name

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, (source, gains) in self._amplified.items():
            digest.update(repr((name, source, gains.shape)).encode() + gains.tobytes())
        for offsets in self._offsets.values():
            digest.update(offsets.tobytes())
        return digest.hexdigest()

    @property
    def clip_gains(self) -> dict[str, np.ndarray]:
        return {name_of(x): self._amplified[name_of(x.outputs[0])][1] for x in self._made("Clip")}

    def add_probes(self, source: ir.Graph) -> dict[str, str]:
        """Give the source's graph an output for each tensor to measure, and return their names."""
        values = ir.convenience.create_value_mapping(source, include_subgraphs=False)
        editor, implied, probes = Editor(source), self._rectified() | self._clipped(), {}
        for name, (origin, gains) in self._amplified.items():
            if name not in implied:
                factors = editor.constant(f"{name}_gains", gains)
                probe = editor.node("Mul", f"{name}_probe", [values[origin], factors])
                if name in self._offsets:
                    offsets = editor.constant(f"{name}_offsets", self._offsets[name])
                    probe = editor.node("Add", f"{name}_probe", [probe, offsets])
                probe.type, probe.shape = ir.TensorType(ir.DataType.FLOAT), values[origin].shape
                source.outputs.append(probe)
                probes[name] = name_of(probe)
        return probes

    def completed(self, probed: Mapping[str, TensorStatistics]) -> dict[str, TensorStatistics]:
        """The statistics of all rescaled tensors, derived from those that were measured."""
        every = {**probed, **{name: probed[result] for name, result in self._clipped().items()}}
        for name, before in self._rectified().items():
            every[name] = every[before].rectified()
        return every

    def within_clips(self, ranges: dict[str, Range]) -> dict[str, Range]:
        """The ranges, capped at each rescaled Clip's bound so that it can keep a scalar bound."""
        for clip in self._made("Clip"):
            low, high = ranges[name := name_of(clip.outputs[0])]
            ranges[name] = (low, min(high, clips.upper_bound(clip) or high))
        return ranges | {name: ranges[result] for name, result in self._clipped().items()}

    def _made(self, kind: str) -> list[ir.Node]:
        """The nodes of one operator type whose results are rescaled."""
        nodes = (node for node in self._graph if operator(node) == kind)
        return [node for node in nodes if node.outputs[0].name in self._amplified]

    def _clipped(self) -> dict[str, str]:
        """Maps each tensor that feeds only a rescaled Clip to that Clip's result."""
        clipped = {}
        for node in self._made("Clip"):
            result, source = name_of(node.outputs[0]), node.inputs[0]
            clipped[clips.unbounded_name(result)] = result
            if source and sole_reader(source):
                clipped[name_of(source)] = result
        return clipped

    def _rectified(self) -> dict[str, str]:
        """Maps each rescaled Relu's output to its input, from which its statistics follow."""
        pairs = ((node.outputs[0], node.inputs[0]) for node in self._made("Relu"))
        return {name_of(y): name_of(x) for y, x in pairs if x}
