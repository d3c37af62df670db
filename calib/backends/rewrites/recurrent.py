"""LSTM, GRU and RNN, written out step by step."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import UnsupportedError, attribute, length, operand
from calib.graph.editing import input_at

Activation = Callable[[ir.Value], ir.Value]

_ACTIVATIONS = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}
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
_WEIGHTS, _RECURRENCE, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(1, 8)


@rewrites(*_ACTIVATIONS)
def unroll(node: ir.Node, build: Builder) -> list[ir.Value]:
    is_batch_first = attribute(node, "layout", 0)
    x = build.Transpose(operand(node), perm=[1, 0, 2]) if is_batch_first else operand(node)
    direction = attribute(node, "direction", "forward")
    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = _activations(node, build, len(ways))
    runs = [
        _Direction(node, build, index, activations[index]).run(x, backwards)
        for index, backwards in enumerate(ways)
    ]
    sequences, *states = zip(*runs, strict=True)
    y = build.stack(sequences, 1)
    y = build.Transpose(y, perm=[2, 0, 1, 3]) if is_batch_first else y
    return [y, *(build.stack(each, is_batch_first) for each in states)]


class _Direction:
    """One pass over the sequence, with its share of the node's inputs."""

    def __init__(
        self, node: ir.Node, build: Builder, index: int, activations: list[Activation]
    ) -> None:
        self._node, self._build, self._index, self._activations = node, build, index, activations
        self._width = length(operand(node, _RECURRENCE), 2)
        self._recurrence = build.Transpose(self._input(_RECURRENCE), perm=[1, 0])
        self._gates = length(self._recurrence, 1) // self._width
        self._biases = self._input(_BIAS)
        self._peepholes = self._input(_PEEPHOLES)
        self._parts: dict[tuple[ir.Value, int, int], ir.Value] = {}

    def run(self, x: ir.Value, backwards: bool) -> list[ir.Value]:
        """The hidden states of all steps, and then each last state."""
        build, lengths = self._build, input_at(self._node, _LENGTHS)
        driven = build.MatMul(x, build.Transpose(self._input(_WEIGHTS), perm=[1, 0]))
        if self._biases is not None:
            driven = build.Add(driven, self._part(self._biases, 0, self._gates))
        states, outputs = self._first_states(x), []
        step = getattr(self, f"_{self._node.op_type.lower()}")
        order = -1 if backwards else 1
        for time in range(length(x, 0))[::order]:
            new = step(build.Gather(driven, np.int64(time)), *states)
            output = new[0]
            if lengths is not None:
                is_due = build.Unsqueeze(build.Greater(lengths, time), [1])
                new = [build.Where(is_due, *pair) for pair in zip(new, states, strict=True)]
                output = build.Where(is_due, output, 0)
            states = new
            outputs.append(output)
        return [build.stack(outputs[::order], 0), *states]

    def _first_states(self, x: ir.Value) -> list[ir.Value]:
        build, axis = self._build, attribute(self._node, "layout", 0)
        shape = build.Concat(build.Unsqueeze(build.size(x, 1), [0]), [self._width], axis=0)
        zeros = build.Expand(build.constant(0, like=x), shape)
        wanted = (_HIDDEN, _CELL) if self._node.op_type == "LSTM" else (_HIDDEN,)
        return [self._input(each, axis) or zeros for each in wanted]

    def _rnn(self, driven: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        return [self._activate(0, self._build.Add(driven, self._recur(hidden, 0, 1)))]

    def _gru(self, driven: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        build = self._build
        gates = self._activate(0, build.Add(self._part(driven, 0, 2), self._recur(hidden, 0, 2)))
        update, reset = self._part(gates, 0), self._part(gates, 1)
        if attribute(self._node, "linear_before_reset"):
            recalled = build.Mul(reset, self._recur(hidden, 2, 1))
        else:
            recalled = self._recur(build.Mul(reset, hidden), 2, 1)
        fresh = self._activate(1, build.Add(self._part(driven, 2), recalled))
        return [build.Add(build.Mul(build.Sub(1, update), fresh), build.Mul(update, hidden))]

    def _lstm(self, driven: ir.Value, hidden: ir.Value, cell: ir.Value) -> list[ir.Value]:
        build = self._build
        sums = build.Add(driven, self._recur(hidden, 0, 4))

        def gate(index: int, seen: ir.Value) -> ir.Value:
            total = self._part(sums, index)
            if self._peepholes is not None:
                total = build.Add(total, build.Mul(self._part(self._peepholes, index), seen))
            return self._activate(0, total)

        admit = gate(0, cell)
        keep = build.Sub(1, admit) if attribute(self._node, "input_forget") else gate(2, cell)
        fresh = self._activate(1, self._part(sums, 3))
        cell = build.Add(build.Mul(keep, cell), build.Mul(admit, fresh))
        return [build.Mul(gate(1, cell), self._activations[2](cell)), cell]

    def _recur(self, hidden: ir.Value, first: int, gates: int) -> ir.Value:
        """What the last step's hidden state adds to some gates."""
        added = self._build.MatMul(hidden, self._part(self._recurrence, first, gates))
        if self._biases is None:
            return added
        return self._build.Add(added, self._part(self._biases, self._gates + first, gates))

    def _activate(self, index: int, x: ir.Value) -> ir.Value:
        bound = attribute(self._node, "clip")
        return self._activations[index](x if bound is None else self._build.Clip(x, -bound, bound))

    def _part(self, tensor: ir.Value, first: int, gates: int = 1) -> ir.Value:
        """The columns of some gates. Weights are cut once, and not at every step."""
        key = (tensor, first, gates)
        if key not in self._parts:
            start, stop = first * self._width, (first + gates) * self._width
            self._parts[key] = self._build.slice(tensor, -1, start, stop)
        return self._parts[key]

    def _input(self, position: int, axis: int = 0) -> ir.Value | None:
        given = input_at(self._node, position)
        return given and self._build.Gather(given, np.int64(self._index), axis=axis)


def _activations(node: ir.Node, build: Builder, directions: int) -> list[list[Activation]]:
    usual = _ACTIVATIONS[node.op_type]
    pools = {name: iter(attribute(node, f"activation_{name}", [])) for name in ("alpha", "beta")}
    spellings = {name.lower(): name for name in _PARAMETERS}
    functions: list[Activation] = []
    for given in attribute(node, "activations", usual * directions):
        if (name := spellings.get(given.lower())) is None:
            raise UnsupportedError(f"the activation {given!r} is not supported")
        values = {key: next(pools[key], default) for key, default in _PARAMETERS[name].items()}
        functions.append(partial(_apply, build, name, values))
    return [functions[way * len(usual) :][: len(usual)] for way in range(directions)]


def _apply(build: Builder, name: str, values: dict[str, float], x: ir.Value) -> ir.Value:
    if name == "Affine":
        return build.Add(build.Mul(x, values["alpha"]), values["beta"])
    if name == "ScaledTanh":
        return build.Mul(build.Tanh(build.Mul(x, values["beta"])), values["alpha"])
    return build.op(name, x, **values)
