"""Labels that are objects, as plain arrays. Sweeps share files of them, so none is pickled."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from calib.data.boxes import Objects
from calib.errors import DataError


def pack(labels: np.ndarray) -> list[np.ndarray]:
    """JSON that describes the labels, followed by the arrays that they hold."""
    arrays: list[np.ndarray] = []

    def described(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            arrays.append(value)
            return {"array": len(arrays) - 1}
        if isinstance(value, list | tuple):
            return [described(item) for item in value]
        if isinstance(value, dict):
            return {"dict": described(list(value.items()))}
        if isinstance(value, Objects):
            return {"objects": described(vars(value))}
        raise DataError(
            f"A label holds a {type(value).__name__}. Labels are made of numbers, text, arrays, "
            "lists and dicts. Convert them with `transform`, or leave them out by picking `inputs`."
        )

    text = json.dumps(described(labels.tolist()))
    return [np.frombuffer(text.encode(), np.uint8), *arrays]


def unpack(packed: Sequence[np.ndarray]) -> np.ndarray:
    text, *arrays = packed

    def restored(described: dict[str, Any]) -> Any:
        [(kind, content)] = described.items()
        if kind == "array":
            return arrays[content]
        return dict(content) if kind == "dict" else Objects(**content)

    labels = json.loads(text.tobytes(), object_hook=restored)
    return np.fromiter(labels, object, len(labels))
