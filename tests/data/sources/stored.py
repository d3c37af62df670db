"""Write small data sets in each format. An image's shade tells which one it is."""

import io
import struct

import numpy as np
from PIL import Image

from calib.data import Preprocess
from calib.data.sources.images.tfrecords import _masked_crc32c
from tests.data.helpers import joined

GREY = Preprocess(resize=None, crop=None, mean=(0,), std=(1 / 255,), layout="NHWC")


def save_images(folder, *names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(folder / name)


def save_tree(folder, *class_sizes):
    names = [f"c{c}/{i:02}.png" for c, size in enumerate(class_sizes) for i in range(size)]
    save_images(folder, *names)


def shades(loader):
    return joined(loader)[:, 0, 0, 0].round().tolist()


def noise(height, width):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


def png(shade):
    Image.new("L", (4, 4), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def idx(array):
    return b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes()


def shard(labels, keys=("image/encoded", "image/class/label")):
    """A record for each label. The slow test checks the checksum against TensorFlow's."""
    records = b""
    for shade, label in enumerate(labels):
        features = (_field(1, _field(1, png(shade))), _field(3, _field(1, _varint(label))))
        pairs = [_field(1, k.encode()) + _field(2, f) for k, f in zip(keys, features, strict=True)]
        example = _field(1, b"".join(_field(1, pair) for pair in pairs))
        for part in (struct.pack("<Q", len(example)), example):
            records += part + struct.pack("<I", _masked_crc32c(part))
    return records


def _field(number, payload):
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
