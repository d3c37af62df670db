"""The gates of an LSTM, GRU or RNN, on vectors of hidden units."""

from functools import reduce
from typing import NamedTuple

from numpy.polynomial import Polynomial
from tvm import tirx

from calib.backends.tvm.kernels.functions import number
from calib.backends.tvm.kernels.program import Expr, Program, lanes_of

_TANH_REACH = 8.0  # Beyond this, tanh is 1 in float32, or nearly so.


class Units(NamedTuple):
    """One vector of hidden units, of one sequence at one step. Gates are in ONNX's order."""

    program: Program
    place: Expr  # Its offset in the states.
    driven: list[Expr]  # What the input adds to each gate.
    recalled: list[Expr]  # What the hidden state adds to each gate.
    states: list[Expr]

    def next_states(self, operator: str, resets_last: bool) -> list[Expr]:
        program = self.program
        if operator == "RNN":
            return [_tanh(program, self._sum(0))]
        if operator == "LSTM":
            admit, show, keep = map(self._gate, range(3))
            cell = program.let(keep * self.states[1] + admit * _tanh(program, self._sum(3)))
            return [program.let(show * _tanh(program, cell)), cell]
        recalled = self.recalled[2] * self._gate(1) if resets_last else self.recalled[2]
        fresh = _tanh(program, self.driven[2] + recalled)
        return [program.let(fresh + self._gate(0) * (self.states[0] - fresh))]

    def reset_state(self) -> Expr:
        """What a GRU multiplies by its last weights, unless it resets after that product."""
        return self._gate(1) * self.states[0]

    def _sum(self, gate: int) -> Expr:
        return self.driven[gate] + self.recalled[gate]

    def _gate(self, gate: int) -> Expr:
        """A gate's value: the sigmoid of its sum."""
        half = number(0.5, lanes_of(self.states[0]))
        return _tanh(self.program, self._sum(gate) * half) * half + half


def _tanh(program: Program, x: Expr) -> Expr:
    """tanh to within 1e-6, with a small relative error near zero too."""
    lanes = lanes_of(x)
    x = program.let(tirx.Max(number(-_TANH_REACH, lanes), tirx.Min(number(_TANH_REACH, lanes), x)))
    square = program.let(x * x)
    above, below = (
        reduce(lambda sum, term: sum * square + term, [number(x, lanes) for x in reversed(terms)])
        for terms in _TANH_TERMS
    )
    return program.let(x * above / below)


def _lambert_fraction(last: int) -> list[list[float]]:
    """`tanh(x) / x = 1 / (1 + x² / (3 + x² / (5 + ...)))`, as two polynomials in `x²`."""
    above, below = Polynomial([1]), Polynomial([last])
    for odd in range(last - 2, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return [(each.coef / below.coef[0]).tolist() for each in (above, below)]


_TANH_TERMS = _lambert_fraction(21)
