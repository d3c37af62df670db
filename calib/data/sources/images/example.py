"""Find features in a serialised `tf.train.Example`.

A protobuf parser would read each image to reach its label. Stepping over the images lets a large
set be indexed, and then sampled, without reading most of it.
"""

from collections.abc import Iterator
from mmap import mmap

Span = tuple[int, int]  # Start and end, in the buffer.

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_BYTES_LIST, _INT64_LIST = 1, 3


def features(buffer: mmap, example: Span) -> dict[str, Span]:
    """Where each feature is. Raises ValueError or IndexError for what is no Example."""
    found = {}
    for entry in _field(buffer, example, 1):
        for pair in _field(buffer, entry, 1):
            parts = dict(_fields(buffer, pair))
            if 1 in parts and 2 in parts:
                found[buffer[slice(*parts[1])].decode()] = parts[2]
    return found


def first_bytes(buffer: mmap, feature: Span) -> Span | None:
    lists = _field(buffer, feature, _BYTES_LIST)
    return next((value for values in lists for value in _field(buffer, values, 1)), None)


def integers(buffer: mmap, feature: Span) -> list[int]:
    """The values of an Int64List, packed or not."""
    found = []
    for values in _field(buffer, feature, _INT64_LIST):
        for position, end in _field(buffer, values, 1):
            while position < end:
                value, position = _varint(buffer, position)
                found.append((value + 2**63) % 2**64 - 2**63)
    return found


def _field(buffer: mmap, message: Span, wanted: int) -> Iterator[Span]:
    return (span for number, span in _fields(buffer, message) if number == wanted)


def _fields(buffer: mmap, message: Span) -> Iterator[tuple[int, Span]]:
    position, end = message
    while position < end:
        tag, start = _varint(buffer, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _DELIMITED:
            length, start = _varint(buffer, start)
            position = start + length
        elif wire_type == _VARINT:
            _, position = _varint(buffer, start)
        elif wire_type in _FIXED_WIDTHS:
            position = start + _FIXED_WIDTHS[wire_type]
        else:
            raise ValueError("a field has an unknown type")
        if position > end:
            raise ValueError("a field is longer than its message")
        yield number, (start, position)


def _varint(buffer: mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number has no end")
