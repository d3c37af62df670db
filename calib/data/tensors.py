"""Any framework's tensor as a NumPy array. No framework is imported."""

from typing import Any

import numpy as np

from calib.errors import DataError
from calib.files import note_inputs


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") or hasattr(value, "__dlpack__")


def note_mapped(value: Any) -> None:
    """Protect the file behind an array that was loaded with `mmap_mode`."""
    if isinstance(value, np.memmap) and value.filename:
        note_inputs([value.filename])


def to_array(value: Any, what: str) -> np.ndarray:
    """A NumPy view or copy of an array, a framework's tensor or nested lists."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    note_mapped(value)
    if hasattr(value, "to_tensor") or hasattr(value, "dense_shape"):
        raise DataError(f"{what} is a {type(value).__name__}. Make it a dense, padded tensor.")
    try:
        array = _on_host(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        if isinstance(value, list | tuple | np.ndarray) and isinstance(error, ValueError):
            raise DataError(
                f"{what} is not a rectangular array: its rows differ in length. "
                "Pad them (for a tokenizer, padding=True), or use batch_size=1."
            ) from error
        raise DataError(
            f"{what}, a {type(value).__name__}, cannot be read as an array: {error}"
        ) from error
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _on_host(value: Any) -> np.ndarray:
    if hasattr(value, "asnumpy"):  # MXNet
        return value.asnumpy()
    if hasattr(value, "detach"):  # torch
        value = value.detach().cpu()
        return np.asarray(value.float() if str(value.dtype) == "torch.bfloat16" else value)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        return value.get()
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return value.numpy() if hasattr(value, "numpy") else np.from_dlpack(value)
    array = np.asarray(value)
    if array.dtype.hasobject and array.size and isinstance(array.flat[0], np.ndarray | list):
        # Tokenizers and data frames keep each row as an object of its own.
        return np.array(array.tolist())
    return array
