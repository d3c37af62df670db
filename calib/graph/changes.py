"""Checking that a rewritten graph computes what it did before.

Tensors keep their names, so the two graphs can be compared at every tensor that they share. Each
rewritten section is run on the original graph's values for its inputs. So rounding errors do not
add up or change a later TopK, and a difference points at the few nodes that caused it.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from calib.errors import ModelError
from calib.graph.editing import Editor, constant, name_of, operator, read_by
from calib.graph.operators import Role, role
from calib.graph.opsets import defined_in, opset_of
from calib.graph.probe import Arrays, is_numpy_tensor, loads, made_up_inputs, run_part
from calib.graph.rules import is_random

_TOLERANCE = 5e-3  # Far above float32's rounding, and below one step of an 8-bit scale.
_HALF_TOLERANCE = 5e-2
_LARGE_MATRIX = 2**16  # In values.
_THIN_RANK = 8


class Changes:
    """What differs between a model and a rewritten copy of it."""

    def __init__(self, before: ir.Model, after: ir.Model) -> None:
        self._before, self._after = before, after
        self._old, self._new = _computed(before.graph), _computed(after.graph)
        self._shared = {
            name
            for name, value in self._new.items()
            if name in self._old and is_numpy_tensor(value)
        }
        self._checked = [*self._rewritten_results(), *self._folded_constants()]

    def wrong_on_made_up_inputs(self) -> list[str]:
        """The tensors that differ on synthetic inputs, or that can no longer be computed."""
        if not self._checked:
            return []
        wrong = self._wrong(self._thinned(), made_up_inputs(self._before))
        if wrong is None and not loads(self._after) and loads(self._before):
            return self._failing(self._checked, None)
        return wrong or []

    def wrong_on(self, attempts: Iterable[Arrays]) -> list[str]:
        """The tensors that differ, on the first of these inputs that the original model accepts."""
        return (self._checked and self._wrong(self._before, attempts)) or []

    def causes(self, tensors: Iterable[str]) -> list[ir.Node]:
        """The nodes of the first model that were rewritten on the way to these tensors."""
        nodes = self._stretch(self._old[name] for name in tensors)
        return [node for node in nodes if operator(node) != "Constant"]

    def culprits(self, tensor: str) -> str:
        """The first few rewritten nodes before a tensor, as text for an error message."""
        return ", ".join(f"{node.op_type} {node.name!r}" for node in self.causes([tensor])[:3])

    def _wrong(self, reference: ir.Model, attempts: Iterable[Arrays]) -> list[str] | None:
        needed = dict.fromkeys([*self._checked, *self._cuts(self._checked)])
        for inputs in attempts:
            try:
                expected = run_part(reference, list(needed), inputs)
            except ModelError:
                continue
            return self._failing(self._checked, {**expected, **inputs})
        return None

    def _failing(self, names: Sequence[str], expected: Arrays | None) -> list[str]:
        try:
            results = run_part(self._after, names, expected, self._cuts(names))
        except ModelError:
            if not (half := len(names) // 2):
                return list(names)
            return self._failing(names[:half], expected) + self._failing(names[half:], expected)
        return [name for name in names if expected and not agree(expected[name], results[name])]

    def _cuts(self, names: Iterable[str]) -> list[str]:
        """The shared tensors from which the rewritten model computes these."""
        nodes = self._stretch(self._new[name] for name in names if name in self._new)
        read = (value.name for node in nodes for value in read_by(node))
        return [name for name in dict.fromkeys(read) if name in self._shared]

    def _stretch(self, results: Iterable[ir.Value]) -> list[ir.Node]:
        """The nodes that lead to the results from the nearest shared tensors, with their bodies."""
        found: dict[ir.Node, None] = {}
        waiting = list(results)
        while waiting:
            node = waiting.pop().producer()
            if node is not None and node not in found:
                found[node] = None
                waiting += [value for value in read_by(node) if value.name not in self._shared]
        return list(found)

    def _rewritten_results(self) -> Iterator[str]:
        unchecked: set[ir.Value] = set()  # Changed tensors that can be checked only further on.
        for node in self._after.graph:
            if self._is_unchanged(node) and unchecked.isdisjoint(node.inputs):
                continue
            unchecked.update(value for value in node.outputs if value.name not in self._shared)
            if not any(map(is_random, self._stretch(node.outputs))):
                yield from (name_of(value) for value in node.outputs if value.name in self._shared)

    def _folded_constants(self) -> Iterator[str]:
        """The tensors that became constants, except weights, which BatchNorm folding alters."""
        for name, value in self._after.graph.initializers.items():
            was_computed = name in self._old and _known(self._old[name]) is None
            is_weight = any(role(reader) is Role.LAYER for reader in value.consumers())
            if was_computed and not is_weight and is_numpy_tensor(value):
                yield name

    def _is_unchanged(self, node: ir.Node) -> bool:
        result = self._old.get(node.outputs[0].name or "") if node.outputs else None
        old = None if result is None else result.producer()
        return (
            old is not None
            and _form(old, opset_of(self._before)) == _form(node, opset_of(self._after))
            and all(
                _same(old.attributes[key].value, node.attributes[key].value) for key in _set(old)
            )
            and all(
                _same(_known(a), _known(b)) for a, b in zip(old.inputs, node.inputs, strict=True)
            )
        )

    def _thinned(self) -> ir.Model:
        """The original model with its large, unchanged MatMuls made low-rank, to run faster.

        They are most of a transformer's work. Their results need only the right shape, since both
        models are given the same values.
        """
        model = self._before.clone()
        editor, checked = Editor(model.graph), set(self._checked)
        for node in [each for each in model.graph if operator(each) == "MatMul"]:
            (data, matrix), name = node.inputs, name_of(node.outputs[0])
            weights = constant(matrix) if name in self._shared and name not in checked else None
            if data and weights is not None and weights.ndim == 2 and weights.size > _LARGE_MATRIX:
                rank = min(_THIN_RANK, *weights.shape)
                columns = editor.constant(f"{name}_columns", weights[:, :rank].copy())
                node.replace_input_with(0, editor.node("MatMul", f"{name}_thin", [data, columns]))
                node.replace_input_with(1, editor.constant(f"{name}_rows", weights[:rank]))
        model.graph.sort()
        return model


def agree(expected: np.ndarray, result: np.ndarray) -> bool:
    """Whether two results are equal up to rounding, wherever a finite number is expected."""
    if expected.shape != result.shape or expected.dtype != result.dtype:
        return False
    if np.array_equal(expected, result):
        return True
    if expected.dtype.kind != "f":
        return False
    finite = np.isfinite(expected)
    wanted, got = expected[finite].astype(np.float64), result[finite]
    tolerance = _HALF_TOLERANCE if expected.dtype == np.float16 else _TOLERANCE
    typical = np.linalg.norm(wanted) / max(wanted.size, 1) ** 0.5
    return bool(np.all(np.abs(got - wanted) <= tolerance * (np.abs(wanted) + typical) + 1e-6))


def _computed(graph: ir.Graph) -> dict[str, ir.Value]:
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return {value.name: value for value in values if value.name}


def _known(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _form(node: ir.Node, opset: int) -> tuple[object, ...]:
    wiring = [value and value.name for value in (*node.inputs, None, *node.outputs)]
    version = None if node.domain else defined_in(node.op_type, opset)
    return operator(node), version, wiring, _set(node)


def _set(node: ir.Node) -> list[str]:
    """The node's attributes, but for a Gemm's factors of 1, which simplifying always drops."""
    factors = ("alpha", "beta") if operator(node) == "Gemm" else ()
    return sorted(key for key, x in node.attributes.items() if key not in factors or x.value != 1)


def _same(first: object, second: object) -> bool:
    """Whether two attributes or constants are equal. Subgraphs never are, so they always run."""
    if first is second:
        return True
    if isinstance(first, ir.TensorProtocol) and isinstance(second, ir.TensorProtocol):
        return first.dtype == second.dtype and np.array_equal(first.numpy(), second.numpy())
    return first == second
