"""Rules, and the walk that applies them to a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.inference import evaluate, infer
from calib.backends.rewrites.values import UnsupportedError, attribute
from calib.errors import BackendError
from calib.graph.editing import Editor, bodies, name_of, operator

Shapes = Mapping[str, Sequence[int | str]]  # By input. A dynamic size is a name.
Condition = Callable[[ir.Node], object]
# The values that replace the node's outputs, or `None` if the node stays, changed or not.
Replacement = ir.Value | Sequence[ir.Value | None] | None
Rewrite = Callable[[ir.Node, Builder], Replacement]


@dataclass(frozen=True, eq=False)
class Rule:
    operators: tuple[str, ...]
    rewrite: Rewrite
    conditions: tuple[Condition, ...] = ()

    def when(self, condition: Condition) -> "Rule":
        """A copy of the rule that applies only to nodes that meet the condition."""
        return replace(self, conditions=(*self.conditions, condition))

    def on(self, *operators: str) -> "Rule":
        """A copy of the rule that applies only to these operators."""
        return replace(self, operators=operators)


def rewrites(*operators: str) -> Callable[[Rewrite], Rule]:
    """Make a rule of a function."""
    return lambda rewrite: Rule(operators, rewrite)


def refuse(*operators: str, because: str) -> Rule:
    def rewrite(node: ir.Node, build: Builder) -> None:
        raise UnsupportedError(because)

    return Rule(operators, rewrite)


def only(*operators: str, **supported: Any) -> Rule:
    """Refuse the nodes that give these attributes any other value."""

    def rewrite(node: ir.Node, build: Builder) -> None:
        for name, value in supported.items():
            if (given := attribute(node, name, value)) != value:
                raise UnsupportedError(f"{name}={given!r} is not supported")

    return Rule(operators, rewrite)


def differs(**usual: Any) -> Condition:
    """Whether a node gives any of these attributes another value."""
    return lambda node: any(attribute(node, name, value) != value for name, value in usual.items())


def apply_rules(
    model: ir.Model,
    rules: Sequence[Rule],
    backend: str,
    shapes: Shapes | None = None,
) -> bool:
    """Rewrite the model in place, subgraphs included, and return whether any rule matched.

    New nodes are rewritten in turn. Tensors keep their names. With `shapes`, the inputs get those,
    and whatever follows from them is folded into constants.
    """
    walk = _Walk(model, rules, backend, shapes)
    for node in list(model.graph):
        walk.visit(node)
    _remove_unused(model.graph)
    return walk.met_a_rule


def apply_rules_stepwise(
    model: ir.Model, rules: Sequence[Rule], backend: str, shapes: Shapes
) -> Iterator[ir.Node]:
    """Like `apply_rules`, yielding each node as soon as it is final.

    Shapes and constants that the caller then notes on its outputs are seen by later rules.
    """
    walk, waiting = _Walk(model, rules, backend, shapes), list(model.graph)
    given: set[ir.Node] = set()
    for left, node in zip(range(len(waiting))[::-1], waiting, strict=True):
        walk.visit(node)
        earlier = islice(reversed(model.graph), left, None)
        written = list(takewhile(lambda each: each not in given, earlier))
        given.update(written)
        yield from reversed(written)


class _Walk:
    def __init__(
        self, model: ir.Model, rules: Sequence[Rule], backend: str, shapes: Shapes | None
    ) -> None:
        for value in model.graph.inputs:
            if shapes and value.name in shapes:
                sizes = shapes[name_of(value)]
                value.shape = ir.Shape(x if isinstance(x, str) else int(x) for x in sizes)
        folds = shapes is not None
        self.met_a_rule = False
        self._rules, self._backend, self._folds = rules, backend, folds
        self._doubts_shapes = folds
        self._names, self._opset = Editor(model.graph), model.opset_imports[""]

    def visit(self, node: ir.Node, origin: tuple[tuple[Rule, str], ...] = ()) -> None:
        """Apply the rules to a node. `origin` has the rules that made it, which must not repeat."""
        for graph in bodies(node):
            for inner in list(graph):
                self.visit(inner, origin)
        if not origin and self._settle(node):
            return
        for rule in self._rules:
            op = operator(node)
            if op not in rule.operators or (rule, op) in origin:
                continue
            build = Builder(node, self._names, self._opset)
            try:
                if not all(condition(node) for condition in rule.conditions):
                    continue
                replacement = rule.rewrite(node, build)
            except UnsupportedError as error:
                source = f", written for a {origin[0][1]}" if origin else ""
                raise BackendError(
                    f"{self._backend} cannot build the {op} node {node.name!r}{source}: {error}"
                ) from None
            self.met_a_rule = True
            if replacement is not None:
                self._replace(node, replacement, build)
            for written in build.nodes:
                self.visit(written, (*origin, (rule, op)))
            if replacement is not None:
                return

    def _settle(self, node: ir.Node) -> bool:
        """Bring the node's shapes up to date, and say whether it turned into constants."""
        shapes = [output.shape for output in node.outputs]
        if self._doubts_shapes or None in shapes or attribute(node, "ceil_mode"):
            infer(node, self._opset)
            # ONNX may have inferred a window too many, which makes later shapes wrong too.
            if attribute(node, "ceil_mode") and node.outputs[0].shape != shapes[0]:
                self._doubts_shapes = True
        if not self._folds or any(output.is_graph_output() for output in node.outputs):
            return False
        arrays = evaluate(node, self._opset)
        if arrays is not None:
            build = Builder(node, self._names, self._opset)
            self._replace(node, [build.constant(array) for array in arrays], build)
        return arrays is not None

    def _replace(self, node: ir.Node, replacement: Replacement, build: Builder) -> None:
        graph = node.graph
        assert graph is not None and replacement is not None
        values = [replacement] if isinstance(replacement, ir.Value) else replacement
        named: list[ir.Value] = []
        for old, new in zip(node.outputs, values, strict=False):
            if new is None or not (old.uses() or old.is_graph_output()):
                continue
            if old.is_graph_output() and (new.producer() not in build.nodes or new in named):
                copy = ir.Value(name=self._names.name("copy"), type=new.type, shape=new.shape)
                name = self._names.name(f"{node.name}/Identity")
                graph.insert_before(node, ir.node("Identity", [new], outputs=[copy], name=name))
                new = copy
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            if new.is_graph_output() or (new.producer() in build.nodes and new not in named):
                new.name, new.type = old.name, new.type or old.type
                new.shape = old.shape if new.shape is None else new.shape
                named.append(new)
        graph.remove(node, safe=True)
        if named and (last := named[0].producer()) is not None:
            last.name = node.name


def _remove_unused(graph: ir.Graph) -> None:
    """Drop unused nodes and weights. onnx-ir's pass also drops optional outputs that matter."""
    for node in reversed(graph):
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            graph.remove(node, safe=True)
        for subgraph in bodies(node):
            _remove_unused(subgraph)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]
