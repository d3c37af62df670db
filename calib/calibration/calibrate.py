"""From a model and data to a `Calibration`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from calib.calibration import checks, fit
from calib.calibration.aside import Split, unseen_bounds
from calib.calibration.auto import choose_formats
from calib.calibration.defaults import feed_named_defaults
from calib.calibration.goal import Goal, as_goal, passes_for
from calib.calibration.native import NativeModel, as_native
from calib.calibration.overrides import Override, calibrators_by_tensor
from calib.calibration.result import Calibration
from calib.calibration.scales import float_only_tensors
from calib.calibrators import Calibrator, Global, Range, as_calibrator, choose_ranges
from calib.data import Recording, record
from calib.data.adapt import open_stream
from calib.data.peek import peek
from calib.errors import OptionError
from calib.graph import Model, ModelSource, load_model, torch_export
from calib.graph.editing import name_of
from calib.graph.model import load_module
from calib.graph.rules import as_layer
from calib.graph.selection import select, select_nodes
from calib.interface import lookup
from calib.plan.plan import Formats
from calib.refine import Refine, Refinement, as_passes
from calib.refine.workspace import Measurements, Workspace
from calib.signature import TensorSpec


def calibrate(
    model: ModelSource,
    data: Any,
    *,
    calibrator: Calibrator | str | None = None,
    refine: Refine = "fast",
    formats: Formats | None = None,
    min_sqnr_db: float | None = None,
    exclude: str | Iterable[str] = (),
    overrides: Mapping[str, Override] | None = None,
    limit: int | None = None,
) -> Calibration:
    """Choose a range for each tensor and a format for each layer, and check the result on data.

    Args:
        model: An ONNX path or proto, a torch module or `ExportedProgram`, a Relax `IRModule`, a
            `Model` or a Relay `(mod, params)`.
        data: A loader, or anything that `as_loader` takes. It is drawn once.
        calibrator: A method or its name; by default `MSE()`.
        refine: How to recover accuracy: `"none"`, `"fast"`, `"best"` or a list of passes.
        formats: `"auto"`, the default; a format for every layer that can take it; or a dict of
            either, by layer name, glob or operator type.
        min_sqnr_db: The SQNR that `"auto"` makes the worst output reach; by default 18. With
            `refine="none"` and neither of these two, every layer is `w8a8` and nothing is checked.
        exclude: Nodes to keep in float, by name, glob or operator type.
        overrides: For tensors by name or glob, another calibrator or a fixed `(low, high)`.
        limit: The most samples to draw.
    """
    calibrator, passes = as_calibrator(calibrator), as_passes(refine)
    goal = as_goal(formats, min_sqnr_db, passes)
    if native := as_native(model):
        if exclude or overrides or (passes and refine != "fast") or goal not in (None, Goal()):
            raise OptionError(
                "exclude, overrides, formats, min_sqnr_db and refine need an ONNX graph; "
                f"{native.name} has none"
            )
        return _calibrate_native(native, data, calibrator, limit)
    with load_and_record(model, data, limit) as (model, recording):
        calibration = calibrate_recording(
            model, recording, calibrator, passes, exclude, overrides, goal=goal
        )
    checks.warn_of_dead_tensors(model, calibration.ranges)
    return calibration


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
    """`calibrate`, on data that is drawn already. What is in `measurements` is not run again."""
    excluded = select_nodes(model.onnx.graph, exclude)
    methods = calibrators_by_tensor(model.onnx.graph, overrides or {})
    placements = [lookup.backend(name).placement(None) for name in lookup.BACKEND_NAMES]
    goal = goal and _fitted_to(goal, model, methods)
    passes, split = (
        passes_for(goal, passes, model),
        Split(recording, model.inputs) if goal else None,
    )
    workspace = Workspace(
        model, recording, calibrator, methods, placements, measurements, split, excluded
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
    """A pattern that matches nothing is refused here, and not after all the work."""
    layers = {name_of(layer.node): layer for layer in map(as_layer, model.onnx.graph) if layer}
    for pattern, _ in goal.formats:
        select(pattern, {name: layer.node.op_type for name, layer in layers.items()}, "layer")
    fixed = {name for name, method in overrides.items() if isinstance(method, Global)}
    pinned = tuple(name for name, layer in layers.items() if layer.input.name in fixed)
    return replace(goal, pinned=pinned) if goal.min_sqnr_db is None else goal


def _extremes(workspace: Workspace) -> dict[str, Range]:
    inputs = (name_of(layer.input) for layer in map(as_layer, workspace.graph) if layer)
    measured = workspace.statistics
    free = measured.keys() - workspace.overridden
    return {name: (measured[name].low, measured[name].high) for name in inputs if name in free}


def _calibrate_native(
    model: NativeModel, data: Any, calibrator: Calibrator, limit: int | None
) -> Calibration:
    with record(data, model.inputs, limit=limit) as recording:
        statistics = model.collect(recording)
    return Calibration(
        method=repr(calibrator),
        samples=recording.num_samples,
        ranges=choose_ranges(statistics, calibrator),
        statistics=statistics,
        excluded=(),
        fingerprint=model.fingerprint,
        inputs=model.inputs,
        shapes=recording.shapes,
    )


@contextmanager
def load_and_record(
    source: ModelSource, data: Any, limit: int | None
) -> Iterator[tuple[Model, Recording]]:
    """The model, and the data drawn for it. On that data, normalising has not changed it."""
    if not torch_export.is_module(source):
        model, stream = feed_named_defaults(load_model(source), open_stream(data, limit=limit))
        with Recording(stream, model.inputs) as recording:
            checks.check_normalising(model, recording)
            yield model, recording
        return
    # A module has no signature until the data gives it one.
    first, stream = peek(open_stream(data, limit=limit), torch_export.parameters(source))
    examples = torch_export.name_examples(source, first, None)
    unshaped = [TensorSpec(name, array.dtype, None) for name, array in examples.items()]
    with Recording(stream, unshaped) as recording:
        inputs = torch_export.signature(examples, recording.shapes)
        model = load_module(source, inputs, examples)
        checks.check_trace(model, examples)
        checks.check_normalising(model, recording)
        yield model, recording
