"""From a model and recorded data to a `Calibration`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from calib.calibration import fit
from calib.calibration.aside import Split, unseen_bounds
from calib.calibration.auto import choose_formats
from calib.calibration.goal import AUTO, Goal, passes_for
from calib.calibration.overrides import Override, calibrators_by_tensor
from calib.calibration.result import Calibration
from calib.calibration.scales import float_only_tensors
from calib.calibrators import Calibrator, Global, Range
from calib.data import Recording
from calib.formats import LayerFormat
from calib.formats.format import FLOAT, NAMED_FORMATS, W8, W8A8, W8A8_DYNAMIC
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.outputs import token_layers
from calib.graph.recurrent import as_any_layer
from calib.graph.selection import select, select_nodes
from calib.graph.tables import as_table
from calib.interface import lookup
from calib.refine import Refinement
from calib.refine.workspace import Measurements, Workspace


def calibrate_recording(
    model: Model,
    recording: Recording,
    calibrator: Calibrator,
    passes: Sequence[Refinement],
    exclude: str | Iterable[str] = (),
    overrides: Mapping[str, Override] | None = None,
    measurements: Measurements | None = None,
    goal: Goal | None = None,
) -> Calibration:
    """`calibrate` for recorded data. Statistics already in `measurements` are reused."""
    excluded = select_nodes(model.onnx.graph, exclude)
    methods = calibrators_by_tensor(model.onnx.graph, overrides or {})
    placements = [lookup.backend(name).placement(None) for name in lookup.BACKEND_NAMES]
    goal = goal and _fitted_to(goal, model, methods)
    passes = passes_for(goal, passes, model)
    split = Split(recording, model.inputs, goal.language) if goal else None
    rangeless = _rangeless(goal, model, excluded) if goal else {}
    workspace = Workspace(
        model, recording, calibrator, methods, placements, measurements, split, excluded, rangeless
    )
    for refinement in passes:
        refinement.refine(workspace)
    statistics = workspace.source_statistics
    calibration = Calibration(
        method=repr(calibrator),
        samples=recording.num_samples,
        refinements=tuple(map(repr, passes)),
        adjustments=workspace.adjustments,
        ranges=workspace.ranges,
        statistics=statistics,
        extremes=_extremes(workspace),
        overridden=tuple(name for name in methods if name in statistics),
        excluded=excluded,
        float_only=float_only_tensors(model.onnx.graph, workspace.ranges, excluded),
        fingerprint=model.fingerprint,
        inputs=model.inputs,
        shapes=recording.shapes,
        node_outputs=fit.node_outputs(model),
        exported_inputs=model.exported_inputs,
        goal=goal,
    )
    if goal is None or split is None:
        return calibration
    findings = choose_formats(calibration, model, goal, split, unseen_bounds(workspace, split))
    return replace(calibration, findings=findings).with_float_only(model)


def _fitted_to(goal: Goal, model: Model, overrides: Mapping[str, Calibrator]) -> Goal:
    """Complete the goal for this model, refusing early any pattern that matches no layer."""
    operators = _operators(model)
    for pattern, _ in goal.formats:
        select(pattern, operators, "layer")
    goal = replace(goal, language=bool(token_layers(model.onnx.graph)))
    fixed = {name for name, method in overrides.items() if isinstance(method, Global)}
    layers = filter(None, map(as_any_layer, model.onnx.graph))
    pinned = tuple(name_of(layer.node) for layer in layers if layer.input.name in fixed)
    return replace(goal, pinned=pinned) if goal.min_sqnr_db is None else goal


def _operators(model: Model) -> dict[str, str]:
    """The operator type of each layer and embedding table, by node name."""
    return {name_of(x): x.op_type for x in model.onnx.graph if as_any_layer(x) or as_table(x)}


def _rangeless(goal: Goal, model: Model, excluded: Iterable[str]) -> dict[str, LayerFormat]:
    """The formats of the dense layers that need no calibrated input range.

    Those are the 4-bit layers and, in a language model, the `w8` and dynamic ones. If there are
    any, float dense layers are listed too.
    """
    operators, asked = _operators(model), dict.fromkeys(goal.pinned, W8A8.name)
    for pattern, name in goal.formats:
        asked |= dict.fromkeys(select(pattern, operators, "layer"), name)
    asked |= dict.fromkeys(excluded, FLOAT.name)
    usual, found = W8A8_DYNAMIC if goal.language else W8A8, {}
    for layer in (name for name, kind in operators.items() if kind in ("Gemm", "MatMul")):
        name = asked.get(layer, AUTO)
        format = usual if name == AUTO else NAMED_FORMATS[name]
        in_blocks = format.weights is not None and format.weights.block_size
        by_token = goal.language and format in (W8A8_DYNAMIC, W8)
        if in_blocks or by_token or format == FLOAT:
            found[layer] = format
    return found if any(format.weights for format in found.values()) else {}


def _extremes(workspace: Workspace) -> dict[str, Range]:
    inputs = (name_of(layer.input) for layer in map(as_any_layer, workspace.graph) if layer)
    measured = workspace.statistics
    free = measured.keys() - workspace.overridden
    return {name: (measured[name].low, measured[name].high) for name in inputs if name in free}
