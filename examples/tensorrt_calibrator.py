"""Feed AverageMax scales from a BatchedDataLoader to TensorRT, through its INT8 calibrator.

python examples/tensorrt_calibrator.py model.onnx images/ model.engine

It takes an NVIDIA GPU and TensorRT 8.6 or 10. The data may also be a .npy or .npz file.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import calib
import calib.tensorrt
from calib import progress


def build(model: Path, calibration: calib.Calibration) -> bytes:
    """An ordinary build script, to which calib adds only the calibrator."""
    calibrator = calib.tensorrt.calibrator(model, calibration)
    import tensorrt as trt

    logger = trt.Logger(trt.Logger.WARNING)
    try:
        builder = trt.Builder(logger)
    except TypeError:
        sys.exit("TensorRT cannot start: it needs an NVIDIA GPU and its driver")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        sys.exit(f"TensorRT cannot parse {model}: {parser.get_error(0)}")

    config = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for name, shapes in calibration.shapes.items():
        profile.set_shape(name, shapes.min, shapes.opt, shapes.max)
    config.add_optimization_profile(profile)

    calibrator.attach(builder, network, config)
    with calibrator:  # Raises what TensorRT would swallow.
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        sys.exit("TensorRT could not build the engine; its log above says why")
    return bytes(engine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "data", "engine"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    try:
        loader = calib.as_loader(arguments.data, batch_size=8)
        with progress.shown():
            calibration = calib.calibrate(arguments.model, loader, calibrator=calib.AverageMax())
        print(calibration)
        with tempfile.TemporaryDirectory() as folder:
            # Refinement may rescale tensors, so TensorRT parses the model that the scales fit.
            adjusted = Path(folder, "adjusted.onnx")
            calib.tensorrt.write_model(arguments.model, calibration, adjusted)
            arguments.engine.write_bytes(build(adjusted, calibration))
    except calib.CalibError as error:
        sys.exit(f"No engine was built: {error}")
    print(f"Wrote {arguments.engine}")


if __name__ == "__main__":
    main()
