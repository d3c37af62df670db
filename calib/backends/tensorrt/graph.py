"""The form of Q/DQ graph that TensorRT parses and fuses."""

from pathlib import Path

from calib.plan.placement import Placement

PLACEMENT = Placement(
    layers=Placement.layers | {"ConvTranspose"},
    spatial_axes=3,
    bridges=Placement.bridges - {"ReduceMean"},
    fuses_residual=True,
    propagates_grids=True,
    signed_activations=True,
    float_weights=True,
    # Releases disagree on which axis holds a ConvTranspose's channels.
    per_tensor_weights=frozenset({"ConvTranspose"}),
    attention=True,
)

_HALF_SCALES_OPSET = 19


def to_half(path: Path) -> None:
    """Rewrite a model so that what is not INT8 is FP16. Inputs and outputs keep their types."""
    import onnx_ir as ir
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxscript import version_converter

    from calib.graph.storage import read_onnx, write_onnx

    model = ir.external_data.load_to_model(read_onnx(path))
    if model.opset_imports[""] < _HALF_SCALES_OPSET:
        version_converter.convert_version(model, _HALF_SCALES_OPSET, fallback=True)
        model.ir_version = max(model.ir_version, 9)
    # It clamps constants to what FP16 holds, so no scale becomes zero and no mask infinite.
    half = ir.from_proto(convert_float_to_float16(ir.to_proto(model), keep_io_types=True))
    half.graph.sort()
    write_onnx(half, path)
