"""Weights that lie in files beside the model."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.errors import ModelError
from calib.files import note_inputs


class MappedTensor(ir.ExternalTensor):
    """A view into a file that is memory-mapped once. The base class opens it for each tensor."""

    def __init__(self, tensor: ir.ExternalTensor, file: Path, content: np.ndarray) -> None:
        start, size = tensor.offset or 0, tensor.nbytes
        if not 0 <= start <= len(content) - size or tensor.length not in (None, size):
            raise ValueError(f"it does not hold all of {tensor.name!r}; is it cut off?")
        super().__init__(
            file, start, size, tensor.dtype, shape=tensor.shape, name=tensor.name or ""
        )
        self._bytes = np.asarray(content[start : start + size])

    def numpy(self) -> np.ndarray:
        if self.dtype.itemsize < 1:  # Packed values cannot be viewed.
            return super().numpy()
        return self._bytes.view(self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy().astype(dtype or self.dtype.numpy(), copy=bool(copy))

    def tobytes(self) -> bytes:
        return self._bytes.tobytes()

    def tofile(self, file: Any) -> None:
        """Write from the map, which stays right even if the file has since been replaced."""
        file.write(self._bytes.data)


def map_weights(model: ir.Model, path: Path, name: str) -> None:
    """Open the external data of the model that was read from `path`."""

    @cache
    def open_file(location: str) -> tuple[Path, np.ndarray]:
        file = _locate(location, path)
        note_inputs([file])
        if not file.stat().st_size:  # An empty file cannot be mapped.
            return file, np.empty(0, np.uint8)
        return file, np.memmap(file, np.uint8, mode="r")

    def mapped(tensor: ir.ExternalTensor) -> MappedTensor:
        location = os.fspath(tensor.location)
        try:
            return MappedTensor(tensor, *open_file(location))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ModelError(
                f"cannot read the weights of {name} from {location!r}: {cause}"
            ) from error

    roots = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in (each for root in roots for each in (root, *root.subgraphs())):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = mapped(value.const_value)
        for node in graph:
            for key, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[key] = ir.AttrTensor(key, in_memory(mapped(attribute.value)))


def in_memory(tensor: ir.TensorProtocol) -> ir.Tensor:
    """The tensor in a form that is written into the model's own file."""
    return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)


def _locate(location: str, model: Path) -> Path:
    """Find an external data file, which must be in the model's folder.

    If the model is a symlink, as in a Hugging Face cache, its target's folder is allowed too.
    """
    folders = [model.parent.resolve(), model.resolve().parent]
    candidates = [folder / location for folder in folders]
    file = next(filter(os.path.lexists, candidates), candidates[0])
    file = Path(os.path.realpath(file))
    if not any(map(file.is_relative_to, folders)):
        raise ValueError("it leads out of the model's folder; put the file beside the model")
    return file
