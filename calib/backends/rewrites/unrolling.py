"""Unrolling control flow and sequences, where constants and fixed shapes decide their course."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.functions import expand
from calib.backends.rewrites.rules import Shapes, apply_rules, rewrites
from calib.backends.rewrites.sequences import SEQUENCE_RULES
from calib.backends.rewrites.values import UnsupportedError, array_of, attribute, length
from calib.graph.editing import input_at

_MOST_TURNS = 1024  # Each iteration is compiled on its own.


def unroll_control_flow(model: ir.Model, backend: str, shapes: Shapes) -> None:
    """Unroll what can be. Run it before other rules, which then see the subgraphs' fixed shapes."""
    rules = (*_RULES, *SEQUENCE_RULES)
    operators = {op for rule in rules for op in rule.operators}
    # Each round can make the conditions and counts of inner nodes constant.
    while any(node.op_type in operators for node in model.graph.all_nodes()):
        if not apply_rules(model, rules, backend, shapes):
            break


@rewrites("If")
def _chosen_branch(node: ir.Node, build: Builder) -> list[ir.Value]:
    name = "then_branch" if array_of(node.inputs[0]) else "else_branch"
    return _inline(build, attribute(node, name), [])


@rewrites("Loop")
def _unrolled_loop(node: ir.Node, build: Builder) -> list[ir.Value]:
    count, condition = array_of(node.inputs[0]), input_at(node, 1)
    going, state = condition or build.constant(True), list(node.inputs[2:])
    rows: list[list[ir.Value]] = []
    for turn in itertools.count() if count is None else range(count.item()):
        if (goes_on := array_of(going)) is None:
            raise UnsupportedError("the data decides when it stops")
        if not goes_on:
            break
        _check_turns(turn + 1)
        inputs = [build.constant(np.int64(turn)), going, *state]
        going, *results = _inline(build, attribute(node, "body"), inputs)
        state, row = list(results[: len(state)]), results[len(state) :]
        rows.append(row)
    if not rows and len(node.outputs) > len(state):
        raise UnsupportedError("it runs no turn, so its outputs have no shape")
    return [*filter(None, state), *(build.stack(each, 0) for each in zip(*rows, strict=True))]


@rewrites("Scan")
def _unrolled_scan(node: ir.Node, build: Builder) -> list[ir.Value]:
    count = attribute(node, "num_scan_inputs")
    state, scanned = list(node.inputs[:-count]), node.inputs[-count:]

    def courses(side: str) -> list[tuple[int, int]]:
        """The axis of each tensor, and whether it is gone through backwards."""
        zeros = [0] * (count if side == "input" else len(node.outputs) - len(state))
        axes, backwards = (attribute(node, f"scan_{side}_{x}", zeros) for x in _COURSE)
        return list(zip(axes, backwards, strict=True))

    turns = length(scanned[0], courses("input")[0][0])
    _check_turns(turns)
    rows = []
    for turn in range(turns):
        slices = [
            build.Gather(x, np.int64(turns - 1 - turn if backwards else turn), axis=axis)
            for x, (axis, backwards) in zip(scanned, courses("input"), strict=True)
        ]
        results = _inline(build, attribute(node, "body"), [*state, *slices])
        state = list(results[: len(state)])
        rows.append(results[len(state) :])
    stacks = [
        build.stack([row[index] for row in (rows[::-1] if backwards else rows)], axis)
        for index, (axis, backwards) in enumerate(courses("output"))
    ]
    return [*filter(None, state), *stacks]


_COURSE = ("axes", "directions")


def _inline(build: Builder, graph: ir.Graph, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
    """Write a copy of the subgraph's nodes, and give its outputs."""
    copy = graph.clone(allow_outer_scope_values=True)
    written: dict[ir.Value, ir.Value] = {}

    def stand_in(old: ir.Value, new: ir.Value | None) -> None:
        assert new is not None
        for reader, index in old.uses():
            reader.replace_input_with(index, new)
        written[old] = new

    for old, new in zip(copy.inputs, inputs, strict=True):
        stand_in(old, new)
    for old in copy.initializers.values():
        stand_in(old, build.constant(array_of(old)))
    for node in copy:
        if node.domain:
            raise UnsupportedError(f"its body has an operator of the domain {node.domain}")
        outputs = build.several(len(node.outputs), node.op_type, *node.inputs, **node.attributes)
        for old, new in zip(node.outputs, outputs, strict=True):
            stand_in(old, new)
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    return [written.get(output, output) for output in copy.outputs]


def _check_turns(turns: int) -> None:
    if turns > _MOST_TURNS:
        raise UnsupportedError(f"it runs more than {_MOST_TURNS} turns")


def _is_constant(value: ir.Value | None) -> bool:
    return value is None or array_of(value) is not None


_RULES = (
    _chosen_branch.when(lambda node: _is_constant(node.inputs[0])),
    _unrolled_loop.when(lambda node: all(map(_is_constant, node.inputs[:2]))),
    _unrolled_scan,
    expand("LinearAttention"),  # ONNX defines it with a Scan.
)
