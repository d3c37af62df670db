"""What calibrating a model gives."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from calib.calibration import file, fit, graphs, planning
from calib.calibration.goal import AUTO, Findings, Goal, Mix, mix_key
from calib.calibration.mixes import kept_float
from calib.calibration.native import NativeModel
from calib.calibration.scales import describe_scales, float_only_tensors
from calib.calibrators import Calibrator, Range, as_calibrator, choose_ranges
from calib.errors import CalibrationError, OptionError, nearest
from calib.files import PathLike
from calib.formats import Encoding, QParams
from calib.formats.format import FLOAT, INT8, INT8_WEIGHTS, W8A8
from calib.graph import Model, ModelSource
from calib.graph.editing import name_of
from calib.graph.identity import fingerprint
from calib.graph.torch_export import ExportedInput
from calib.interface.base import Backend
from calib.plan.plan import Plan, summarise
from calib.refine.adjustments import Adjustments
from calib.signature import ShapeRange, TensorSpec
from calib.stats import TensorStatistics
from calib.text import counted

# Metadata keys of an adjusted model: its calibration's stamp, and its fingerprint when it was made.
_STAMP, _STAMPED_MODEL = "calib.adjusted", "calib.adjusted.fingerprint"


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibration:
    """All that `quantize` needs besides the model. Get one from `calibrate` or `load`."""

    method: str
    samples: int
    refinements: tuple[str, ...] = ()
    adjustments: Adjustments = field(default_factory=Adjustments, repr=False)
    ranges: Mapping[str, Range] = field(repr=False)  # For each float tensor of the adjusted model.
    statistics: Mapping[str, TensorStatistics] = field(repr=False)  # Before rescaling.
    # The unclipped range of each layer's input, for formats with more precision than `w8a8`.
    extremes: Mapping[str, Range] = field(default_factory=dict, repr=False)
    overridden: tuple[str, ...] = field(default=(), repr=False)  # Ranges that the user chose.
    excluded: tuple[str, ...] = field(repr=False)  # Nodes that are kept in float.
    exclusion_reasons: Mapping[str, str] = field(default_factory=dict, repr=False)  # By node name.
    # Tensors to leave without a scale, for backends that place quantization on their own.
    float_only: tuple[str, ...] = field(default=(), repr=False)
    fingerprint: str = field(repr=False)
    inputs: tuple[TensorSpec, ...] = field(repr=False)
    shapes: Mapping[str, ShapeRange] = field(repr=False)  # What each input was fed.
    # Each node's first output, which identifies the node if a file renames it.
    node_outputs: Mapping[str, str] = field(default_factory=dict, repr=False)
    exported_inputs: tuple[ExportedInput, ...] = field(default=(), repr=False)  # For torch modules.
    graph: str = field(default="", repr=False)  # Which graph of a Hugging Face model it is for.
    goal: Goal | None = field(default=None, repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def sqnr_db(self) -> float | None:
        """The worst output's SQNR with ONNX Runtime's plan, on the held-out samples.

        It is TVM's for a format that only TVM has, and `None` if nothing was measured.
        """
        return next((mix.sqnr_db for mix in self.findings.mixes.values()), None)

    @property
    def exclusions(self) -> dict[str, str]:
        """Each excluded node, with the reason that `float_ops` gives for it."""
        return {name: self.exclusion_reasons.get(name, "it was excluded") for name in self.excluded}

    @property
    def stamp(self) -> str:
        """A hash that identifies the model as this calibration rescales it."""
        digest = hashlib.sha256(self.fingerprint.encode())
        for rescaling in self.adjustments.rescalings:
            digest.update(rescaling.factors.tobytes())
        return digest.hexdigest()

    def qparams(self, tensor: str, scheme: str = "asymmetric") -> QParams:
        """A tensor's scale, zero-point and integer type under a scheme."""
        if tensor not in self.ranges:
            raise OptionError(
                f"no range for a tensor {tensor!r}; the nearest are {nearest(tensor, self.ranges)}"
            )
        encoding = Encoding.covering(INT8.under(scheme), *self.ranges[tensor])
        return QParams(encoding.scale, encoding.zero_point, encoding.dtype)

    def plan(
        self,
        model: ModelSource,
        backend: str | Backend = "onnxruntime",
        *,
        scheme: str | None = None,
        target: str | None = None,
    ) -> Plan:
        """Decide each layer's format on a backend, which need not be installed.

        `scheme` and `target` are as for `quantize`, which takes the result.
        """
        chosen = planning.choose_backend(backend, None, target)
        return planning.plan_for(self, self.onnx_model(model), chosen, scheme, target)

    def following(self, plan: Plan, model: Model) -> Calibration:
        """A calibration that excludes the plan's float nodes, and chooses no formats itself."""
        return self._excluding(kept_float(plan)).with_float_only(model)

    def tuned_to(self, plan: Plan, model: Model) -> Calibration:
        """A calibration that gives this plan for the plan's backend and scheme.

        What the plan was told to keep float is excluded on every backend.
        """
        reasons = {name: x for name, x in kept_float(plan).items() if plan.choices[name].asked}
        # If the exclusions changed, the SQNRs measured earlier no longer apply.
        mixes = dict(self.findings.mixes) if reasons == self.exclusions else self._unmeasured_mixes
        mixes[mix_key(plan.backend, plan.scheme)] = Mix(plan.choices, shares=plan.shares)
        findings = replace(self.findings, mixes=mixes)
        tuned = replace(self, excluded=tuple(reasons), exclusion_reasons=reasons, findings=findings)
        return tuned.with_float_only(model)

    def in_8_bits(self) -> Calibration:
        """A calibration for tools that take only one 8-bit scale per tensor.

        Layers that need more precision are excluded. They are those that TensorRT's plan keeps
        float, since its symmetric scales are the coarsest.
        """
        for pattern, format in self.goal.formats if self.goal else ():
            if format not in (AUTO, W8A8.name, FLOAT.name):
                raise OptionError(
                    f"the format {format!r} was asked for, by {pattern!r}, and a list of 8-bit "
                    f"scales cannot say that; choose from {AUTO}, {W8A8}, {FLOAT}"
                )
        return self._excluding(self._float_in_8_bits | self.exclusions)

    def with_float_only(self, model: Model) -> Calibration:
        """The calibration with `float_only` recomputed."""
        nodes = {*self.excluded, *self._float_in_8_bits}
        return replace(self, float_only=float_only_tensors(model.onnx.graph, self.ranges, nodes))

    @property
    def _unmeasured_mixes(self) -> dict[str, Mix]:
        return {name: replace(mix, sqnr_db=None) for name, mix in self.findings.mixes.items()}

    @property
    def _float_in_8_bits(self) -> dict[str, str]:
        mix = self.findings.mixes.get(mix_key("tensorrt", "symmetric"), Mix({}))
        return {
            name: each.reason for name, each in mix.choices.items() if each.format == FLOAT.name
        }

    def _excluding(self, reasons: Mapping[str, str]) -> Calibration:
        return replace(
            self, excluded=tuple(reasons), exclusion_reasons=reasons, goal=None, findings=Findings()
        )

    def scales(self, model: ModelSource, scheme: str = "asymmetric") -> dict[str, Any]:
        """The scales and zero-points of activations and weights, as plain data for `json.dump`.

        They fit `adjusted(model, rounded=True)`, not the original model.
        """
        return describe_scales(self.in_8_bits(), self.adjusted(model, rounded=True), scheme)

    def with_calibrator(self, calibrator: Calibrator | str) -> Calibration:
        """Another method's ranges, unrefined and unchecked, from the same statistics."""
        if not self.statistics:
            raise CalibrationError(f"a calibration by {self.method} has no statistics to reuse")
        calibrator = as_calibrator(calibrator)
        ranges = choose_ranges(self.statistics, calibrator)
        ranges |= {name: self.ranges[name] for name in self.overridden}
        extremes = {name: (x.low, x.high) for name, x in self.statistics.items()}
        return replace(
            self,
            method=repr(calibrator),
            ranges=ranges,
            refinements=(),
            adjustments=Adjustments(),
            extremes={name: extremes[name] for name in self.extremes if name in extremes},
            findings=replace(self.findings, mixes=self._unmeasured_mixes, noise={}),
        )

    def adjusted(self, model: ModelSource, *, rounded: bool = False) -> Model:
        """The float model that `ranges` describe: the same function, with tensors rescaled.

        With `rounded`, every layer that is not excluded also has its refined weights and bias.
        That is the model for a tool that rounds weights by itself.
        """
        loaded = self.onnx_model(model)
        if not self.adjustments.rescalings and not (rounded and self.adjustments.roundings):
            return loaded
        copy = graphs.rescaled(self, loaded)
        if rounded:
            excluded = {*self.excluded, *self._float_in_8_bits}
            names = (name_of(node) for node in copy.graph if node.name not in excluded)
            self.adjustments.round(copy.graph, dict.fromkeys(names, INT8_WEIGHTS))
        mark_adjusted(copy, self)
        return Model(loaded.name, copy.metadata_props[_STAMPED_MODEL], copy, copy)

    def model_for(self, source: ModelSource) -> Model | NativeModel:
        """Load a model, and refuse it unless it is the one that was calibrated."""
        return fit.model_for(self, source)

    def onnx_model(self, source: ModelSource) -> Model:
        """Like `model_for`, but refuses a model that has no ONNX graph."""
        model = self.model_for(source)
        if isinstance(model, NativeModel):
            raise OptionError(f"{model.name} has no ONNX graph to plan, adjust, inspect or tune")
        return model

    def save(self, path: PathLike) -> None:
        """Write the calibration. An existing file is replaced only once the new one is complete."""
        file.write(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Calibration:
        """Read a calibration that this release or any earlier one saved."""
        from calib.calibration import joint  # It extends this class.

        return joint.read(path) or cls(**file.read(path))

    def __str__(self) -> str:
        data = f" from {counted(self.samples, 'sample')}" if self.samples else ""
        refined = f", refined by {', '.join(self.refinements)}" if self.refinements else ""
        made = f"{counted(len(self.ranges), 'range')} by {self.method}{data}{refined}"
        if self.sqnr_db is None:
            return made
        (key, mix), findings = next(iter(self.findings.mixes.items())), self.findings
        checked = f"{key.split()[0]}, on {counted(findings.samples, 'sample')}"
        return f"{made}\n{checked}: {summarise(mix.sqnr_db, findings.optimistic, mix.shares)}"


def mark_adjusted(model: ir.Model, calibration: Calibration) -> None:
    """Note in a finished model that the calibration's scales describe it."""
    model.metadata_props[_STAMP] = calibration.stamp
    model.metadata_props[_STAMPED_MODEL] = fingerprint(model)


def is_adjusted(model: Model, calibration: Calibration) -> bool:
    """Whether the model came from `calibration.adjusted`, and was not edited since."""
    marks = model.source.metadata_props
    is_unchanged = marks.get(_STAMPED_MODEL, model.fingerprint) == model.fingerprint
    return is_unchanged and marks.get(_STAMP) == calibration.stamp
