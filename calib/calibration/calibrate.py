"""From a model and data to a `Calibration`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from calib.calibration import checks
from calib.calibration.defaults import feed_named_defaults
from calib.calibration.fitting import calibrate_recording
from calib.calibration.goal import Goal, as_goal
from calib.calibration.native import NativeModel, as_native
from calib.calibration.overrides import Override
from calib.calibration.pretrained import Settings, as_pretrained, calibrate_graphs
from calib.calibration.result import Calibration
from calib.calibrators import Calibrator, as_calibrator, choose_ranges
from calib.data import Recording, record
from calib.data.adapt import open_stream
from calib.data.peek import peek
from calib.errors import OptionError
from calib.graph import Model, ModelSource, load_model, torch_export
from calib.graph.memory import free_graphs
from calib.graph.model import load_module
from calib.graph.storage import weight_bytes
from calib.plan.plan import Formats
from calib.refine import Refine, as_passes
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
    processor: Any = None,
) -> Calibration:
    """Choose a range for each tensor and a format for each layer, and check the result on data.

    Args:
        model: An ONNX path or proto, a torch module or `ExportedProgram`, a Relax `IRModule`, a
            `Model`, a Relay `(mod, params)`, or a Hugging Face model, its folder or its name.
        data: A loader, or anything that `as_loader` takes; for a Hugging Face model, texts or
            audio clips. It is drawn once.
        calibrator: A method or its name; by default `MSE()`.
        refine: How to recover accuracy: `"none"`, `"fast"`, `"best"` or a list of passes.
        formats: `"auto"`, the default; a format for every layer that can take it; or a dict of
            either, by layer name, glob or operator type.
        min_sqnr_db: The SQNR that `"auto"` makes the worst output reach; by default 18. With
            `refine="none"` and neither of these two, every layer is `w8a8` and nothing is checked.
        exclude: Nodes to keep in float, by name, glob or operator type.
        overrides: For tensors by name or glob, another calibrator or a fixed `(low, high)`.
        limit: The most samples to draw.
        processor: A Hugging Face model's tokenizer or processor, if not the one under its name.
    """
    calibrator, passes = as_calibrator(calibrator), as_passes(refine)
    goal = as_goal(formats, min_sqnr_db, passes)
    pretrained, data = as_pretrained(model, data, processor)
    if pretrained:
        settings = Settings(calibrator, passes, exclude, overrides or {}, goal)
        return calibrate_graphs(pretrained, data, limit, settings)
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
    size = weight_bytes(model.onnx)
    del model, recording
    free_graphs(size)
    return calibration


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
    """Load the model and record its data, checking that simplifying the model changed nothing."""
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
