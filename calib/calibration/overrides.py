"""Another calibrator, or a fixed range, for the tensors that the user names."""

from collections.abc import Mapping
from numbers import Real

import onnx_ir as ir

from calib.calibrators import Calibrator, Global, Range, as_calibrator
from calib.errors import OptionError
from calib.graph.editing import name_of, sole_reader
from calib.graph.operators import Role, role
from calib.graph.selection import select_tensors

Override = Calibrator | str | Range


def calibrators_by_tensor(
    graph: ir.Graph, overrides: Mapping[str, Override]
) -> dict[str, Calibrator]:
    """Resolve names and globs. Where two match one tensor, the later wins."""
    if not isinstance(overrides, Mapping):
        raise OptionError(f"overrides is a dict from tensor names, not {overrides!r}")
    chosen: dict[ir.Value, Calibrator] = {}
    for pattern, override in overrides.items():
        chosen |= dict.fromkeys(select_tensors(graph, pattern), _calibrator(pattern, override))
    # A tensor that is only pooled or reshaped shares the result's scale, so the override must reach
    # the result too.
    for node in graph:
        if role(node) in (Role.MOVE, Role.SELECT):
            source = node.inputs[0]
            if source is not None and source in chosen and sole_reader(source) is node:
                chosen.setdefault(node.outputs[0], chosen[source])
    return {name_of(value): calibrator for value, calibrator in chosen.items()}


def _calibrator(pattern: str, override: Override) -> Calibrator:
    try:
        if isinstance(override, Calibrator | str):
            return as_calibrator(override)
        if hasattr(override, "__len__") and [isinstance(x, Real) for x in override] == [True] * 2:
            return Global(*map(float, override))
        raise OptionError(f"{override!r} is neither a calibrator nor a pair (low, high)")
    except OptionError as error:
        raise OptionError(f"the override of {pattern!r}: {error}") from None
