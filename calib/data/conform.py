"""Make arrays fit a model's inputs, or say why they cannot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib.data.batch import Batch, batch_dimension, holds_samples, is_named
from calib.data.tensors import is_tensor, to_array
from calib.errors import DataError, nearest
from calib.signature import Shape, TensorSpec
from calib.text import counted


def conform_inputs(
    inputs: Sequence[Any] | Mapping[str, Any], specs: Sequence[TensorSpec]
) -> list[np.ndarray]:
    """C-contiguous arrays of the model's order, types and shapes. What fits is not copied."""
    arrays = order_inputs(inputs, specs)
    return [_conform(array, spec, spec) for array, spec in zip(arrays, specs, strict=True)]


def conform_batch(batch: Batch, specs: Sequence[TensorSpec]) -> Batch:
    """Like `conform_inputs`, but the number of samples may differ from a fixed batch size."""
    symbol = batch_dimension(specs)
    inputs = []
    for array, spec, rows in zip(batch.inputs, specs, holds_samples(batch, specs), strict=True):
        if rows and spec.shape:
            inputs.append(
                _conform(array, spec, TensorSpec(spec.name, spec.dtype, ("N", *spec.shape[1:])))
            )
            continue
        inputs.append(_conform(array, spec, spec))
        if spec.shape and spec.shape[0] == symbol and is_named(symbol):
            raise DataError(
                f"Input {spec.name!r} has {len(array)} rows in a batch of {batch.samples} samples."
            )
    return Batch(inputs, batch.labels, batch.samples)


def refuse_fixed_inputs(named: Sequence[str]) -> None:
    """Data that names a constant would otherwise be passed over in silence."""
    if named:
        raise DataError(
            f"Input {named[0]!r} is fixed at its default value, since the calibration data had "
            "none for it. To feed it, calibrate again on data that names it."
        )


def order_inputs(
    inputs: Sequence[Any] | Mapping[str, Any], specs: Sequence[TensorSpec]
) -> list[np.ndarray]:
    """One array per model input: by name from a mapping, by position otherwise."""
    if isinstance(inputs, Mapping):
        for spec in specs:
            if spec.name not in inputs:
                raise DataError(_missing_name(spec, inputs, specs))
        return [to_array(inputs[spec.name], f"Input {spec.name!r}") for spec in specs]
    if is_tensor(inputs):
        inputs = [inputs]
    if len(inputs) != len(specs):
        expected = ", ".join(f"{spec.name!r} {spec}" for spec in specs)
        missing = f" Input {specs[len(inputs)].name!r} is missing." if specs[len(inputs) :] else ""
        raise DataError(
            f"Got {counted(len(inputs), 'array')}, but the model takes {len(specs)}: {expected}."
            f"{missing} Give a list with one array per input, or a dict by input name."
        )
    return [to_array(x, f"Input {spec.name!r}") for x, spec in zip(inputs, specs, strict=True)]


def _missing_name(spec: TensorSpec, given: Mapping[str, Any], specs: Sequence[TensorSpec]) -> str:
    message = f"Input {spec.name!r} ({spec}) is missing from the data, which has {list(given)}."
    spare = [str(key) for key in given if all(key != other.name for other in specs)]
    if spare:
        message += f" Is it under another name, such as {nearest(spec.name, spare)}?"
        message += " Rename it, or pick it with `inputs`."
    return message


def _conform(array: np.ndarray, spec: TensorSpec, accepted: TensorSpec) -> np.ndarray:
    if not accepted.admits(array.shape):
        raise DataError(
            f"Input {spec.name!r} got {array.dtype}{list(array.shape)}, but the model expects "
            f"{spec}. {_likely_cause(array.shape, accepted)}"
        )
    if array.dtype != spec.dtype:
        array = _convert(array, spec)
    return np.asarray(array, order="C")


def _likely_cause(shape: Shape, spec: TensorSpec) -> str:
    wanted = spec.shape or ()
    if len(shape) == len(wanted) > 0 and spec.admits((*_sizes(wanted[:1]), *shape[1:])):
        return f"The model's axis 0, usually the batch size, is fixed at {wanted[0]}."
    if len(shape) >= 3:
        middle = tuple(range(2, len(shape) - 1))
        for axes, layouts in (
            ((0, len(shape) - 1, 1, *middle), "channels-last (NHWC) for a channels-first (NCHW)"),
            ((0, *middle, len(shape) - 1, 1), "channels-first (NCHW) for a channels-last (NHWC)"),
        ):
            if spec.admits(tuple(shape[axis] for axis in axes)):
                return f"The data looks {layouts} model: transpose it by {axes}."
    if spec.admits((*_sizes(wanted[:1]), *shape)):
        return "The batch axis seems to be missing: add it with x[None], or stack the samples."
    if shape and spec.admits((shape[0], 1, *shape[1:])):
        return "The channel axis seems to be missing: add it with x[:, None]."
    if shape and (spec.admits(shape[1:]) or spec.admits((shape[0], *shape[2:]))):
        return "There is an axis too many: were batches batched again?"
    return "Check the preprocessing, and the order of the inputs."


def _sizes(dims: Sequence[int | str]) -> Shape:
    return tuple(1 if isinstance(dim, str) else dim for dim in dims)


def _convert(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Rounding to a narrower float is accepted; any other change of a value is not."""
    target = np.dtype(spec.dtype)
    refusal = f"Input {spec.name!r} got {array.dtype}, but the model expects {target}"
    if target.kind in "OUS" and array.dtype.kind in "OUS":
        return array
    if target.kind in "OUS" or not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise DataError(f"{refusal}. Convert the data first.")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(target, order="C")
        lost = converted != array if target.kind in "biu" else np.isinf(converted) > np.isinf(array)
    if lost.any():
        raise DataError(
            f"{refusal}, which cannot hold the value {array[lost].flat[0]}. "
            "Check the preprocessing, and the order of the inputs."
        )
    return converted
