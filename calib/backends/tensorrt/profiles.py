"""Optimization profiles: the shapes that an engine is built for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib.backends.tensorrt.library import Library
from calib.data.batch import batch_dimension
from calib.errors import BackendError
from calib.interface.base import Program
from calib.signature import ShapeRange, TensorSpec


def engine_shapes(program: Program) -> dict[str, ShapeRange]:
    """The program's shapes, with a free batch size reaching down to 1, as a last batch may."""
    batch = batch_dimension(program.inputs)
    shapes = dict(program.shapes)
    for spec in program.inputs:
        if isinstance(batch, str) and spec.shape and spec.shape[0] == batch:
            given = shapes[spec.name]
            shapes[spec.name] = given._replace(min=(min(1, given.min[0]), *given.min[1:]))
    return shapes


def network_inputs(library: Library, network: Any) -> list[TensorSpec]:
    """What a parsed network takes, which need not be what its ONNX file said."""
    specs = []
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise BackendError(
                f"the values of input {tensor.name!r} decide a shape, and calib cannot give "
                "TensorRT their range; make that input a constant of the model"
            )
        shape = tuple("?" if size < 0 else size for size in tensor.shape)
        specs.append(TensorSpec(tensor.name, np.dtype(library.trt.nptype(tensor.dtype)), shape))
    return specs


def make_profile(
    builder: Any, inputs: Sequence[TensorSpec], shapes: Mapping[str, ShapeRange]
) -> Any:
    """A profile for the inputs that have dynamic axes, or `None` if there are none."""
    dynamic = [spec.name for spec in inputs if "?" in (spec.shape or ())]
    if not dynamic:
        return None
    profile = builder.create_optimization_profile()
    for name in dynamic:
        try:
            profile.set_shape(name, *shapes[name])
        except (ValueError, RuntimeError) as error:
            raise BackendError(f"TensorRT refuses {shapes[name]} for {name!r}: {error}") from error
    return profile
