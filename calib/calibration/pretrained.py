"""Calibrating each graph of a Hugging Face model on what it receives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from calib.calibration import checks
from calib.calibration.fitting import calibrate_recording
from calib.calibration.goal import Goal
from calib.calibration.joint import JointCalibration
from calib.calibration.overrides import Override
from calib.calibration.result import Calibration
from calib.calibrators import Calibrator
from calib.data import record
from calib.errors import OptionError
from calib.graph import ModelSource
from calib.graph.selection import select_nodes, select_tensors
from calib.huggingface import Pretrained, names, sources
from calib.huggingface.feeds import drawn, feeds_for
from calib.huggingface.samples import holds_texts_or_clips
from calib.huggingface.steps import is_decoder
from calib.refine import Refinement
from calib.signature import Shape, ShapeRange


class Settings(NamedTuple):
    """What `calibrate` was asked for."""

    calibrator: Calibrator
    passes: Sequence[Refinement]
    exclude: str | Iterable[str]
    overrides: Mapping[str, Override]
    goal: Goal | None


def as_pretrained(source: ModelSource, data: Any, processor: Any) -> tuple[Pretrained | None, Any]:
    """The Hugging Face model, or `None` if the source is not one, and the rewound data.

    A transformers module that is given tensors, not texts or clips, counts as a plain torch module.
    """
    is_whole = sources.is_named(source)
    if sources.is_module(source):
        is_raw, data = holds_texts_or_clips(data)
        is_whole = is_raw or processor is not None
    if not is_whole and processor is not None:
        raise OptionError(
            "processor is for a Hugging Face model: its name, its folder or its module. "
            "Give any other model tensors"
        )
    return (sources.load(source, processor) if is_whole else None), data


def calibrated_as_pretrained(
    source: ModelSource, calibration: Calibration, processor: Any
) -> Pretrained | None:
    """The Hugging Face model, if the calibration was made for one as a whole, else `None`."""
    if calibration.graph and (sources.is_named(source) or sources.is_module(source)):
        return sources.load(source, processor)
    if processor is not None:
        raise OptionError("processor is for a Hugging Face model that was calibrated with one")
    return None


def calibrations_by_graph(calibration: Calibration, **for_one: object) -> dict[str, Calibration]:
    """Each graph's calibration. The options `for_one` are refused if there are several."""
    if not isinstance(calibration, JointCalibration):
        return {calibration.graph: calibration}
    for option in (name for name, value in for_one.items() if value):
        raise calibration.choose_one(option)
    return dict(calibration.graphs)


def calibrate_graphs(
    model: Pretrained, data: Any, limit: int | None, settings: Settings
) -> Calibration:
    data = drawn(model.card, data, limit)  # Read once, so that a bad sample is refused early.
    graphs = {}
    for name, (calibrator, passes, exclude, overrides, goal) in _shared_out(
        model, settings
    ).items():
        graph = model.graphs[name]
        feeds = feeds_for(model.card, model.graphs, name, data, labelled=False)
        with record(feeds, graph.inputs) as recording:
            checks.check_normalising(graph, recording)
            made = calibrate_recording(
                graph, recording, calibrator, passes, exclude, overrides, goal=goal
            )
        checks.warn_of_dead_tensors(graph, made.ranges)
        if is_decoder(graph.inputs):
            shapes = _shapes_for_generating(made.shapes, model.card.decoder_context)
            made = replace(made, shapes=shapes, samples=len(data))
        graphs[name] = replace(made, graph=name)
    return JointCalibration.of(graphs) if len(graphs) > 1 else graphs[names.MODEL]


def _shared_out(model: Pretrained, settings: Settings) -> dict[str, Settings]:
    """Each graph's settings, with only the patterns that match it.

    A pattern that matches no graph is given to all, which then refuse it.
    """
    *_, exclude, overrides, goal = settings
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)

    def is_for(name: str, pattern: str, select: Callable[[Any, str], object]) -> bool:
        matching = []
        for each, graph in model.graphs.items():
            with suppress(OptionError):
                select(graph.onnx.graph, pattern)
                matching.append(each)
        return name in matching or not matching

    def own(name: str) -> Settings:
        formats = (x for x in goal.formats if is_for(name, x[0], select_nodes)) if goal else ()
        return settings._replace(
            exclude=[each for each in exclude if is_for(name, each, select_nodes)],
            overrides={key: x for key, x in overrides.items() if is_for(name, key, select_tensors)},
            goal=goal and replace(goal, formats=tuple(formats)),
        )

    return {name: own(name) for name in model.graphs}


def _shapes_for_generating(
    seen: Mapping[str, ShapeRange], context: int | None
) -> dict[str, ShapeRange]:
    """A consistent (min, opt, max) for a decoder's inputs, where opt is one decoding step.

    Each input's own commonest shape would not fit those of the others.
    """
    cache = next(x for name, x in seen.items() if name.startswith(names.PAST) and x.min[2] == 0)
    batch, length = seen["input_ids"].max
    past = max(cache.max[2], 1)
    longest = max(past, (context or 0) - length)
    sizes = [(1, 1, 0), (1, 1, past), (batch, length, longest)]

    def shape(name: str, own: Shape, batch: int, length: int, past: int) -> Shape:
        named = {names.BATCH: batch, names.LENGTH: length, names.PAST_LENGTH: past}
        named[names.TOTAL_LENGTH] = past + length
        axes = names.decoder_axes(name)
        return tuple(named.get(axes.get(axis, ""), size) for axis, size in enumerate(own))

    return {
        name: ShapeRange(*(shape(name, own, *x) for own, x in zip(span, sizes, strict=True)))
        for name, span in seen.items()
    }
