"""From an ONNX file to a serialized engine."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

from calib import progress
from calib.backends.tensorrt.calibrator import Int8Calibrator
from calib.backends.tensorrt.callbacks import Callbacks
from calib.backends.tensorrt.library import Library
from calib.backends.tensorrt.monitor import monitoring
from calib.backends.tensorrt.narrow_types import narrow_format
from calib.backends.tensorrt.pins import pin_to_float32
from calib.backends.tensorrt.precision import flag_exceptions
from calib.backends.tensorrt.profiles import make_profile, network_inputs
from calib.errors import BackendError
from calib.graph.storage import read_onnx
from calib.signature import ShapeRange


def build(
    library: Library,
    graph: Path,
    shapes: Mapping[str, ShapeRange],
    precisions: Collection[str],
    calibrator: Int8Calibrator | None = None,
) -> bytes:
    """Build an engine. `precisions` are those allowed where the graph's types do not decide."""
    trt = library.trt
    model = None if library.strongly_typed else read_onnx(graph)
    half = model if "fp16" in precisions else None
    float32 = None if half is None else flag_exceptions(half)
    is_half_by_type = half is not None and float32 is None
    strongly_typed = model is None or is_half_by_type or bool(narrow_format(model))
    builder = library.create("Builder")
    network = builder.create_network(_network_flags(library, strongly_typed))
    config = builder.create_builder_config()
    if network is None or config is None:
        raise library.error("create a network")
    parser = trt.OnnxParser(network, library.logger)  # It owns the weights until the build ends.
    if not parser.parse_from_file(str(graph)):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BackendError(f"{library} cannot parse the model: {errors}")

    profile = make_profile(builder, network_inputs(library, network), shapes)
    if profile is not None and config.add_optimization_profile(profile) < 0:
        raise library.error("use the optimization profile")
    if "fp32" in precisions:
        config.clear_flag(trt.BuilderFlag.TF32)  # On by default, and only as exact as FP16.
    if not strongly_typed:
        for precision in {"fp16", "int8"}.intersection(precisions):
            config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
    if half is not None and float32:
        pin_to_float32(library, network, config, half.graph, float32)
    if calibrator is not None:
        calibrator.attach(builder, network, config)

    callbacks = calibrator.callbacks if calibrator else Callbacks()
    with ExitStack() as during_build:
        during_build.enter_context(progress.task("Building the engine"))
        during_build.enter_context(calibrator or callbacks.watching())
        if library.has_monitor:
            config.progress_monitor = during_build.enter_context(monitoring(trt, callbacks))
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.error("build the engine")
    return bytes(plan)


def _network_flags(library: Library, strongly_typed: bool) -> int:
    flags = library.trt.NetworkDefinitionCreationFlag  # Their values differ between versions.
    if strongly_typed:
        return 1 << int(flags.STRONGLY_TYPED)
    return 1 << int(flags.EXPLICIT_BATCH) if library.before_10 else 0
