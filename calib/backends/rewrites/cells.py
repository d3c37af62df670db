"""What one direction of an LSTM, GRU or RNN computes at each step."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.values import UnsupportedError, attribute, length, operand
from calib.graph.editing import input_at
from calib.graph.recurrent import (
    BIAS,
    CELL,
    HIDDEN,
    PEEPHOLES,
    RECURRENCE,
    USUAL_ACTIVATIONS,
    WEIGHTS,
    directions,
)

Activation = Callable[[Builder, ir.Value], ir.Value]

_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
# Those that take parameters draw them, in this order, from the node's lists of alphas and betas.
_PARAMETERS: dict[str, dict[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


class Cell:
    """One direction, with its share of the node's inputs. Subclasses multiply in other ways.

    What is the same for all steps is written once, by the builder that is given here.
    """

    def __init__(self, node: ir.Node, build: Builder, index: int) -> None:
        self.node, self.build, self.index = node, build, index
        self.width, self.gates = length(operand(node, RECURRENCE), 2), _GATES[node.op_type]
        self.goes_backwards = directions(node)[index]
        self._activations = _activations(node)[index]
        self._parts: dict[tuple[int, int, int], ir.Value] = {}

    def drive(self, x: ir.Value) -> ir.Value:
        """What the input adds to the gates, at all steps."""
        driven = self.multiply_input(x)
        if input_at(self.node, BIAS) is None:
            return driven
        return self.build.Add(driven, self._share(BIAS, 0, self.gates))

    def first_states(self, x: ir.Value) -> list[ir.Value]:
        build = self.build
        shape = build.Concat(build.Unsqueeze(build.size(x, 1), [0]), [self.width], axis=0)
        zeros = build.Expand(build.constant(0, like=x), shape)
        wanted = (HIDDEN, CELL) if self.node.op_type == "LSTM" else (HIDDEN,)
        given = (input_at(self.node, position) for position in wanted)
        return [build.Gather(x, np.int64(self.index)) if x else zeros for x in given]

    def step(
        self, build: Builder, states: list[ir.Value], driven: ir.Value, is_due: ir.Value | None
    ) -> list[ir.Value]:
        """The next states, and then the output. Sequences that have ended keep their states."""
        new = getattr(self, f"_{self.node.op_type.lower()}")(build, driven, *states)
        if is_due is None:
            return [*new, new[0]]
        kept = (build.Where(is_due, *pair) for pair in zip(new, states, strict=True))
        return [*kept, build.Where(is_due, new[0], 0)]

    def multiply_input(self, x: ir.Value) -> ir.Value:
        return self.build.MatMul(x, self._share(WEIGHTS, 0, self.gates))

    def multiply_hidden(self, build: Builder, hidden: ir.Value, first: int, gates: int) -> ir.Value:
        return build.MatMul(hidden, self._share(RECURRENCE, first, gates))

    def _rnn(self, build: Builder, driven: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        return [self._activate(build, 0, build.Add(driven, self._recur(build, hidden, 0, 1)))]

    def _gru(self, build: Builder, driven: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        part, resets_last = partial(self._part, build), attribute(self.node, "linear_before_reset")
        sums = self._recur(build, hidden, 0, 3 if resets_last else 2)
        gates = self._activate(build, 0, build.Add(part(driven, 0, 2), part(sums, 0, 2)))
        update, reset = part(gates, 0), part(gates, 1)
        if resets_last:
            recalled = build.Mul(reset, part(sums, 2))
        else:
            recalled = self._recur(build, build.Mul(reset, hidden), 2, 1)
        fresh = self._activate(build, 1, build.Add(part(driven, 2), recalled))
        return [build.Add(fresh, build.Mul(update, build.Sub(hidden, fresh)))]

    def _lstm(
        self, build: Builder, driven: ir.Value, hidden: ir.Value, cell: ir.Value
    ) -> list[ir.Value]:
        sums = build.Add(driven, self._recur(build, hidden, 0, 4))

        def gate(index: int, seen: ir.Value) -> ir.Value:
            total = self._part(build, sums, index)
            if input_at(self.node, PEEPHOLES) is not None:
                total = build.Add(total, build.Mul(self._share(PEEPHOLES, index, 1), seen))
            return self._activate(build, 0, total)

        admit = gate(0, cell)
        keep = build.Sub(1, admit) if attribute(self.node, "input_forget") else gate(2, cell)
        fresh = self._activate(build, 1, self._part(build, sums, 3))
        cell = build.Add(build.Mul(keep, cell), build.Mul(admit, fresh))
        return [build.Mul(gate(1, cell), self._activations[2](build, cell)), cell]

    def _recur(self, build: Builder, hidden: ir.Value, first: int, gates: int) -> ir.Value:
        """What the last step's hidden state adds to some gates."""
        added = self.multiply_hidden(build, hidden, first, gates)
        if input_at(self.node, BIAS) is None:
            return added
        return build.Add(added, self._share(BIAS, self.gates + first, gates))

    def _activate(self, build: Builder, index: int, x: ir.Value) -> ir.Value:
        bound = attribute(self.node, "clip")
        return self._activations[index](build, x if bound is None else build.Clip(x, -bound, bound))

    def _part(self, build: Builder, x: ir.Value, first: int, gates: int = 1) -> ir.Value:
        """The columns of some gates."""
        return build.slice(x, -1, first * self.width, (first + gates) * self.width)

    def _share(self, position: int, first: int, gates: int) -> ir.Value:
        """Some gates' columns of this direction's weights, biases or peepholes."""
        key, build = (position, first, gates), self.build
        if key not in self._parts:
            own = build.Gather(operand(self.node, position), np.int64(self.index))
            columns = build.Transpose(own, perm=[1, 0]) if position < BIAS else own
            self._parts[key] = self._part(build, columns, first, gates)
        return self._parts[key]


def _activations(node: ir.Node) -> list[list[Activation]]:
    """The activation functions of each direction."""
    usual, count = USUAL_ACTIVATIONS[node.op_type], len(directions(node))
    pools = {name: iter(attribute(node, f"activation_{name}", [])) for name in ("alpha", "beta")}
    spellings = {name.lower(): name for name in _PARAMETERS}
    functions: list[Activation] = []
    for given in attribute(node, "activations", usual * count):
        if (name := spellings.get(given.lower())) is None:
            raise UnsupportedError(f"the activation {given!r} is not supported")
        values = {key: next(pools[key], default) for key, default in _PARAMETERS[name].items()}
        functions.append(partial(_apply, name, values))
    return [functions[way * len(usual) :][: len(usual)] for way in range(count)]


def _apply(name: str, values: dict[str, float], build: Builder, x: ir.Value) -> ir.Value:
    if name == "Affine":
        return build.Add(build.Mul(x, values["alpha"]), values["beta"])
    if name == "ScaledTanh":
        return build.Mul(build.Tanh(build.Mul(x, values["beta"])), values["alpha"])
    return build.op(name, x, **values)
