import io
from pathlib import Path

import numpy as np
import pytest

from calib.backends.process import wire
from calib.interface.base import Program
from calib.signature import ShapeRange, TensorSpec


def sent(header, arrays=()):
    stream = io.BytesIO()
    wire.send(stream, header, arrays)
    return stream.getvalue()


def test_arrays_keep_type_shape_and_values():
    arrays = [
        np.arange(6, dtype=np.float16).reshape(2, 3).T,
        np.array(7, np.int64),
        np.zeros((0, 4), np.uint8),
        np.array([True, False]),
    ]
    header, received = wire.receive(io.BytesIO(sent({"do": "run"}, arrays)))
    assert header == {"do": "run"}
    for got, wanted in zip(received, arrays, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_strings_travel_without_pickle():
    _, [words] = wire.receive(io.BytesIO(sent({}, [np.array(["a", "über"], object)])))
    assert words.tolist() == ["a", "über"]


def test_a_program_survives():
    inputs = (
        TensorSpec("a: b", np.dtype("float32"), ("N", 3)),
        TensorSpec("input:0", np.dtype("int64"), None),
    )
    shapes = {"a: b": ShapeRange((1, 3), (2, 3), (8, 3))}
    program = Program(Path("/a b/é.onnx"), "int8", inputs, shapes, "llvm")
    header, _ = wire.receive(io.BytesIO(sent(wire.encode_program(program))))
    assert wire.decode_program(header) == program


@pytest.mark.parametrize("length", [0, 4, 12, -1])
def test_a_cut_off_message_is_the_end_of_the_stream(length):
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(sent({}, [np.ones(4)])[:length]))
