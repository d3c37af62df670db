"""Telling a wrong build from one that only rounds differently.

Two correct runtimes differ in the last bit of a float, which now and then moves a quantized value
by a whole level. In a deep network these changes grow, until the outputs differ by as much as the
quantization error itself, so no fixed tolerance suits every model. A build that is not plainly
close is therefore compared with how far the graph's own outputs move when its scales and inputs are
perturbed slightly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from calib.backends.check.literal import Feed, Scales, rounds_nan, run_literally, scales_of
from calib.backends.per_shape import Machine
from calib.errors import ModelError
from calib.interface.base import Program

Arrays = Sequence[np.ndarray]

_PLAINLY_CLOSE = 0.03  # Error relative to an output's standard deviation: 30 dB.
_FLOAT_ERROR = 0.005  # Relative to the output's norm. FP16 alone is off by some thousandths.
_ALL_BUT_ZERO = 1e-7  # What float32 leaves of a difference such as 0.5 - 0.5.
_FAR_BEYOND = 4  # A fault is an error this many times larger than perturbing causes.
# With few output values, either difference may be small by luck. So a fault must show on several
# inputs, and against several perturbations.
_PROBES = _SHAKES = 3
_STEP_CHANGE = (1.01, 1.03)
_INPUT_CHANGE = (1.0, 1.0001)  # Magnitudes only grow, so a whole number still casts to itself.


class Trial:
    """One seeded synthetic input at the opt shapes, and the graph's outputs for it.

    Raises `ModelError` if the graph accepts no synthetic input.
    """

    def __init__(self, program: Program, seed: int = 0) -> None:
        self._program, self._random = program, np.random.default_rng(seed)
        self._shaken: list[Arrays | None] = []
        drawn = self._draw()
        try:
            self._feed, self._wanted = drawn, run_literally(program.graph, drawn)
        except ModelError:  # Zero may be the only valid index, as with one type of token.
            self._feed = {n: x if x.dtype.kind == "f" else x * False for n, x in drawn.items()}
            self._wanted = run_literally(program.graph, self._feed)

    def shake(self) -> None:
        """Run the graph once more, with scales and inputs perturbed so that values round
        differently.
        """
        scales = {
            name: np.asarray(scale * self._random.uniform(*_STEP_CHANGE), scale.dtype)
            for name, scale in self._scales.steps.items()
        }
        scales |= {name: self._nudged(scale) for name, scale in self._scales.weights.items()}
        feed = {name: self._nudged(x) for name, x in self._feed.items() if x.dtype.kind == "f"}
        try:
            self._shaken.append(run_literally(self._program.graph, {**self._feed, **feed}, scales))
        except ModelError:
            self._shaken.append(None)

    def fault(self, build: Machine, values: bool) -> str | None:
        """What is wrong with the build's outputs, or with their shapes alone, if anything."""
        outputs = build(list(self._feed.values()))
        if len(outputs) != len(self._wanted):
            return f"it has {len(outputs)} outputs instead of {len(self._wanted)}"
        for index, (wanted, got) in enumerate(zip(self._wanted, outputs, strict=True)):
            if not isinstance(wanted, np.ndarray) or wanted.dtype.kind in "OSU":
                continue
            got = np.asarray(got)
            error = _distance(wanted, got)
            if got.shape == wanted.shape and (not values or _is_plainly_close(wanted, error)):
                continue
            allowed = _FLOAT_ERROR * _size(wanted) + _ALL_BUT_ZERO * wanted.size**0.5
            if any(error <= _FAR_BEYOND * each + allowed for each in self._movements(index)):
                continue
            if rounds_nan(self._program.graph, self._feed):
                return None
            return _describe(wanted, got, error)
        return None

    def _movements(self, index: int) -> Iterator[float]:
        for number in range(_SHAKES):
            if number == len(self._shaken):
                self.shake()
            outputs = self._shaken[number]
            yield np.inf if outputs is None else _distance(self._wanted[index], outputs[index])

    def _nudged(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x * self._random.uniform(*_INPUT_CHANGE, x.shape), x.dtype)

    @cached_property
    def _scales(self) -> Scales:
        return scales_of(self._program.graph)

    def _draw(self) -> Feed:
        program = self._program
        assert program.probe is not None
        return {
            spec.name: np.asarray(
                self._random.choice(program.probe[spec.name], program.shapes[spec.name].opt),
                spec.dtype,
            )
            for spec in program.inputs
        }


def find_fault(program: Program, first: Trial, build: Machine, values: bool = True) -> str | None:
    """A description of the build's fault, if it shows on the first input and on all the others."""
    fault = first.fault(build, values)
    for seed in range(1, _PROBES):
        with suppress(ModelError):
            fault = fault and Trial(program, seed).fault(build, values) and fault
    return fault


def _distance(wanted: np.ndarray, got: np.ndarray) -> float:
    """The norm of the error where the reference is finite. Infinite if the shapes differ."""
    if got.shape != wanted.shape:
        return np.inf
    finite = np.isfinite(wanted)
    differences = got[finite].astype(np.float64) - wanted[finite]
    return _size(differences) if np.isfinite(differences).all() else np.inf


def _size(array: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array[np.isfinite(array)].astype(np.float64)))


def _is_plainly_close(wanted: np.ndarray, error: float) -> bool:
    finite = wanted[np.isfinite(wanted)].astype(np.float64)
    return error == 0 or error <= _PLAINLY_CLOSE * _size(finite - finite.mean())


def _describe(wanted: np.ndarray, got: np.ndarray, error: float) -> str:
    if got.shape != wanted.shape:
        return f"it gives the shape {list(got.shape)} instead of {list(wanted.shape)}"
    if not np.isfinite(error):
        return "it gives NaN or infinity instead of a number"
    if not _size(wanted):
        return "it gives other values where all should be zero"
    return f"its values are off by {error / _size(wanted):.0%}, far beyond rounding"
