"""Messages between parent and child: JSON and `.npy` arrays, which every Python and NumPy reads."""

from __future__ import annotations

import io
import json
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.interface.base import Program
from calib.signature import ShapeRange, TensorSpec

Header = dict[str, Any]

_LENGTH = struct.Struct("<Q")


def send(stream: io.BufferedIOBase, header: Header, arrays: Sequence[np.ndarray] = ()) -> None:
    """Write one message. Nothing is written if a part of it cannot be encoded."""
    text = json.dumps({**header, "arrays": len(arrays)}, default=os.fspath)
    for frame in [text.encode(), *map(_encode_array, arrays)]:
        stream.write(_LENGTH.pack(len(frame)))
        stream.write(frame)
    stream.flush()


def receive(stream: io.BufferedIOBase) -> tuple[Header, list[np.ndarray]]:
    """Read one message, or raise `EOFError` if the other side has gone."""
    header = json.loads(_read_frame(stream))
    frames = (_read_frame(stream) for _ in range(header.pop("arrays")))
    return header, [np.load(io.BytesIO(frame), allow_pickle=False) for frame in frames]


def encode_program(program: Program) -> Header:
    return {
        **vars(program),
        "inputs": [[spec.name, spec.dtype.name, spec.shape] for spec in program.inputs],
        "shapes": {
            name: [list(map(int, shape)) for shape in shapes]
            for name, shapes in program.shapes.items()
        },
    }


def decode_program(fields: Header) -> Program:
    inputs = tuple(
        TensorSpec(name, np.dtype(dtype), None if shape is None else tuple(shape))
        for name, dtype, shape in fields["inputs"]
    )
    shapes = {name: ShapeRange(*map(tuple, shapes)) for name, shapes in fields["shapes"].items()}
    return Program(**{**fields, "graph": Path(fields["graph"]), "inputs": inputs, "shapes": shapes})


def _encode_array(array: np.ndarray) -> bytes:
    if array.dtype == object:  # ONNX strings, which NumPy would otherwise pickle.
        array = array.astype(str)
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _read_frame(stream: io.BufferedIOBase) -> bytes:
    (length,) = _LENGTH.unpack(_read_exactly(stream, _LENGTH.size))
    return _read_exactly(stream, length)


def _read_exactly(stream: io.BufferedIOBase, length: int) -> bytes:
    data = stream.read(length)
    if len(data) < length:
        raise EOFError
    return data
