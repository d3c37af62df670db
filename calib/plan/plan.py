"""How a model runs on one backend, and why."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from calib.errors import OptionError
from calib.formats import Encoding
from calib.formats.format import FLOAT
from calib.plan import asked
from calib.plan.decisions import Choice, Decisions, PlannedLayer, decide
from calib.plan.outline import Outline
from calib.plan.tables import PlannedTable
from calib.text import aligned

Formats = str | Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each layer's format and each tensor's encoding on one backend. See `Calibration.plan`.

    It is plain data, and holds neither the model nor its weights.

    Attributes:
        backend: The name of the backend that it is for.
        scheme: How ranges became scales and zero-points.
        target: The kind of CPU that it is for, if only one.
        sqnr_db: The SQNR of the worst output, if `calibrate` measured this very plan.
    """

    backend: str
    scheme: str
    target: str | None
    sqnr_db: float | None = None
    optimistic: bool = field(default=False, repr=False)  # No samples could be held out.
    calibration_id: str = field(repr=False)
    outline: Outline = field(repr=False)
    choices: Mapping[str, Choice] = field(repr=False)  # For the nodes that differ from the default.
    # Each node's multiply-adds with weights for one sample, if they are known.
    work: Mapping[str, float] | None = field(repr=False)
    sizes: Mapping[str, float] = field(repr=False)  # The number of values in each tensor.

    @cached_property
    def decisions(self) -> Decisions:
        return decide(self.outline, self.scheme, self.choices)

    @cached_property
    def signature(self) -> str:
        """A hash that is equal for two plans of one calibration if they quantize alike."""
        layers, sites, *_ = self.decisions
        weights = [
            (name, f"{x.weights.format.signed()}") for name, x in layers.items() if x.weights
        ]
        weights += [
            (name, f"{x.format} {x.tied_to}") for name, x in self.tables.items() if x.weights
        ]
        rounded = [(x.tensor, f"{x.encoding.format}", sorted(x.readers or ())) for x in sites]
        return hashlib.sha256(repr((weights, sorted(rounded))).encode()).hexdigest()

    @property
    def layers(self) -> dict[str, PlannedLayer]:
        """Each layer's `format` and its `reason`, by the node's name."""
        return dict(self.decisions.layers)

    @property
    def tables(self) -> dict[str, PlannedTable]:
        """Each embedding table's `format` and its `reason`, by the name of its Gather node."""
        return dict(self.decisions.tables)

    @property
    def formats(self) -> dict[str, str]:
        """The name of each layer's format."""
        return {name: layer.format for name, layer in self.decisions.layers.items()}

    @property
    def encodings(self) -> dict[str, Encoding]:
        """The `Encoding` of each quantized activation, by the tensor's name."""
        return {site.tensor: site.encoding for site in self.decisions.sites}

    @property
    def float_ops(self) -> dict[str, str]:
        """For each node that stays float, layer or not, why."""
        return dict(self.decisions.float_ops)

    @property
    def is_float(self) -> bool:
        """Whether nothing is quantized."""
        formats = (*self.formats.values(), *(table.format for table in self.tables.values()))
        return all(format == FLOAT.name for format in formats)

    @property
    def integer_share(self) -> float | None:
        """The share of the multiply-adds with weights that run in integers, if it is known."""
        if self.work is None:
            return None
        layers = self.decisions.layers.items()
        integer = [name for name, x in layers if x.input and x.input.format.is_integer]
        return math.fsum(self.work[name] for name in integer) / math.fsum(self.work.values())

    def with_formats(self, formats: Formats) -> Plan:
        """The plan with other formats for some layers, such as `{"stem*": "float"}`.

        A key is a layer's name, a glob or an operator type, and later keys win. At least one layer
        that it matches must be able to take the format. A bare format stands for `{"*": format}`.

        An embedding table takes only the weight precision of a format. Under `"*"`, tables follow
        the layers.
        """
        wanted = {"*": formats} if isinstance(formats, str) else formats
        if not isinstance(wanted, Mapping):
            raise OptionError(f"formats is a name or a dict from layers to names, not {formats!r}")
        choices: dict[str, Choice | None] = {}
        for pattern, format in wanted.items():
            choices |= asked.choices_for(self.outline, self.backend, pattern, format)
        return self.with_choices(choices)

    def with_choices(self, choices: Mapping[str, Choice | None]) -> Plan:
        """The plan with these choices, by node name.

        `sqnr_db` is dropped if the arithmetic changes.
        """
        merged = {**self.choices, **choices}
        changed = replace(self, choices={name: each for name, each in merged.items() if each})
        if self.sqnr_db is None:
            return changed
        return changed if changed.signature == self.signature else replace(changed, sqnr_db=None)

    def matching(self, pattern: str) -> list[str]:
        """The layers and tables that match a name, a glob or an operator type."""
        return asked.matching(self.outline, pattern)

    @property
    def shares(self) -> dict[str, float]:
        """Each format's share of the multiply-adds with weights, or else of the layers."""
        work = self.work or dict.fromkeys(self.decisions.layers, 1.0)
        formats, total = self.formats, math.fsum(work.values())
        parts: dict[str, list[float]] = {}
        for name in (name for name in work if work[name]):
            parts.setdefault(formats.get(name, FLOAT.name), []).append(work[name])
        shares = {format: math.fsum(each) / total for format, each in parts.items()}
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def summary(self) -> str:
        """The measured SQNR, and the share of the work in each format."""
        return summarise(self.sqnr_db, self.optimistic, self.shares)

    def _share(self, layer: str) -> str:
        return f"{self.work[layer] / sum(self.work.values()):.1%}" if self.work else "-"

    def __str__(self) -> str:
        rows = [("Layer", "Operator", "Format", "Work", "Why")]
        rows += [(name, "Gather", x.format, "-", x.reason) for name, x in self.tables.items()]
        rows += [
            (name, layer.operator, layer.format, self._share(name), layer.reason)
            for name, layer in self.decisions.layers.items()
        ]
        subject = ", ".join(filter(None, (self.backend, self.target, self.scheme)))
        return "\n".join([f"{subject}: {self.summary()}", "", *aligned(rows, (0, 1, 2, 4), 1)])


def summarise(sqnr_db: float | None, optimistic: bool, shares: Mapping[str, float]) -> str:
    measured = "unverified" if sqnr_db is None else f"SQNR {sqnr_db:.1f} dB"
    if sqnr_db is not None and optimistic:
        measured += " (optimistic: too few samples to hold any out)"
    work = ", ".join(f"{share:.1%} {format}" for format, share in shares.items())
    return f"{measured}; work: {work or 'none'}"
