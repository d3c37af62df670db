"""Seeded random data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from calib.data.batch import declared_axes
from calib.data.sources.base import Source
from calib.errors import OptionError
from calib.signature import Shape, TensorSpec


def random_source(
    inputs: Mapping[str, Any] | Sequence[TensorSpec], samples: int, batch_size: int, seed: int
) -> Source:
    """The samples depend on the seed alone, whatever the batch size."""
    if isinstance(inputs, Mapping):
        inputs = [_spec(name, description) for name, description in inputs.items()]
    specs = list(inputs)
    axes = declared_axes(specs)
    shapes = [_fixed_shape(spec, axis) for spec, axis in zip(specs, axes, strict=True)]

    def batches() -> Iterator[dict[str, np.ndarray]]:
        generators = np.random.default_rng(seed).spawn(len(specs))
        for start in range(0, samples, batch_size):
            count = min(batch_size, samples - start)
            yield {
                spec.name: _noise(generator, shape, spec.dtype, axis, count)
                for spec, generator, shape, axis in zip(
                    specs, generators, shapes, axes, strict=True
                )
            }

    return Source(batches, batch_size, num_samples=samples)


def _spec(name: str, description: Any) -> TensorSpec:
    if isinstance(description, TensorSpec):
        return TensorSpec(name, description.dtype, description.shape)
    try:
        has_dtype = len(description) == 2 and isinstance(description[0], list | tuple)
        shape, dtype = description if has_dtype else (description, np.float32)
        dims = tuple("?" if dim in (None, -1) else dim for dim in shape)
        return TensorSpec(name, np.dtype(dtype), dims)
    except TypeError as error:
        raise OptionError(
            f"Input {name!r} needs a shape or (shape, dtype), not {description!r}."
        ) from error


def _fixed_shape(spec: TensorSpec, batch_axis: int | None) -> Shape:
    """The shape of one sample, or of the whole input if it has no batch axis."""
    dims = tuple(dim for axis, dim in enumerate(spec.shape or ()) if axis != batch_axis)
    sizes = tuple(dim for dim in dims if not isinstance(dim, str) and dim > 0)
    if spec.shape is None or sizes != dims:
        raise OptionError(
            f"Input {spec.name!r} is {spec}, but random data needs a size for every axis but "
            "the batch. Give the shapes as {name: (shape, dtype)}."
        )
    return sizes


def _noise(
    generator: np.random.Generator,
    shape: Shape,
    dtype: np.dtype,
    batch_axis: int | None,
    count: int,
) -> np.ndarray:
    if batch_axis is None:
        values = generator.standard_normal(shape, dtype=np.float32)
    else:
        values = np.moveaxis(generator.standard_normal((count, *shape), np.float32), 0, batch_axis)
    # 0 and 1 are valid as token ids, masks and indices alike.
    return np.asarray(values > 0 if np.dtype(dtype).kind in "biu" else values, dtype)
