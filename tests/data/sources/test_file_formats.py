import gzip
import os
import subprocess
import sys

import numpy as np
import pytest

from calib.data import as_loader, image_folder
from calib.data.sources import unpacking
from calib.errors import DataError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec
from tests.data.sources.stored import GREY, idx, shades, shard

PACKINGS = pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
DIGITS = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)

WRITE_WITH_TENSORFLOW = """
import tensorflow as tf
from tensorflow.train import BytesList, Example, Feature, Features, FloatList, Int64List

for number, packing in enumerate(["", "GZIP"]):
    with tf.io.TFRecordWriter(f"validation-0000{number}-of-00002", packing) as writer:
        for shade, label in [(10 + number, 1), (200, 1000)]:
            jpeg = tf.io.encode_jpeg(tf.constant(shade, tf.uint8, [8, 8, 3]), quality=100)
            features = {
                "image/class/label": Feature(int64_list=Int64List(value=[label])),
                "image/object/bbox/xmin": Feature(float_list=FloatList(value=[0.5, 0.1])),
                "image/object/bbox/label": Feature(int64_list=Int64List()),
                "image/encoded": Feature(bytes_list=BytesList(value=[jpeg.numpy()])),
            }
            writer.write(Example(features=Features(feature=features)).SerializeToString())
"""


@pytest.mark.slow
def test_records_written_by_tensorflow(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", WRITE_WITH_TENSORFLOW]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    loader = image_folder(tmp_path, preprocess=GREY)
    assert (shades(loader), all_labels(loader)) == ([10, 200, 11, 200], [0, 999, 0, 999])


@PACKINGS
def test_imagenet_records_count_from_one(tmp_path, suffix, pack):
    path = tmp_path / f"records{suffix}"
    path.write_bytes(pack(shard([1, 1000, 5])))
    assert all_labels(as_loader(path)) == all_labels(as_loader(tmp_path)) == [0, 999, 4]
    loader = image_folder(path, preprocess=GREY, label_offset=0)
    assert (shades(loader), all_labels(loader)) == ([0, 1, 2], [1, 1000, 5])


def test_other_records_count_from_zero(tmp_path):
    (tmp_path / "tfds").write_bytes(shard([1, 2], keys=("image", "label")))
    assert all_labels(as_loader(tmp_path / "tfds")) == [1, 2]
    (tmp_path / "flowers").write_bytes(shard([1, 0]))
    assert all_labels(as_loader(tmp_path / "flowers")) == [1, 0]


@pytest.mark.parametrize(("place", "byte"), [(-5, 3), (-5, 0), (-50, 255)])
def test_a_damaged_label_or_image_names_its_record(tmp_path, place, byte):
    content = bytearray(shard([1, 2]))
    content[place] = byte
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(DataError, match=r"record 2 of .*a\.tfrecord: .*checksum"):
        list(as_loader(tmp_path))


def test_splits_are_not_mixed(tmp_path):
    (tmp_path / "train-00000-of-00001").write_bytes(shard([1]))
    (tmp_path / "validation-00000-of-00001").write_bytes(shard([3, 3, 3, 4]))
    with pytest.raises(DataError, match=r"different splits.*validation-\*"):
        as_loader(tmp_path)
    assert all_labels(as_loader(tmp_path / "validation-*", limit=2)) == [2, 3]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tfrecord", shard([1, 2])[:-9], "damaged at record 2"),
        ("a.tfrecord", b"", "no records"),
        ("a.tfrecord", shard([1], keys=("pixels", "y")), "features are .*pixels"),
        ("a.tfrecord.gz", gzip.compress(shard([1]))[:-9], "cut off"),
        ("images-idx3-ubyte", idx(DIGITS)[:-1], "cut off"),
        ("images-idx3-ubyte", b"<html>", "not an idx file"),
        ("images.gz", gzip.compress(b"\0\0\x08\3" + b"\0\1\0\0" * 3), "limit is 100 times"),
        ("val.bin", np.int64(2).tobytes() + bytes(99), "cut off"),
        ("data.pkl", b"\x80\4N.", "unsafe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_explained(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        as_loader(tmp_path / name)


@PACKINGS
def test_idx_images_find_their_labels(tmp_path, suffix, pack):
    (tmp_path / f"t10k-images-idx3-ubyte{suffix}").write_bytes(pack(idx(DIGITS)))
    (tmp_path / f"t10k-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(np.uint8([7, 2, 1]))))
    loader = as_loader(tmp_path)
    np.testing.assert_allclose(joined(loader), DIGITS[:, None] / 255, atol=1e-7)
    assert all_labels(loader) == [7, 2, 1]


def test_paddles_val_bin(tmp_path):
    images = ramp(3, 3, 224, 224)
    parts = (np.int64(3), images, np.int64([5, 5, 9]))
    (tmp_path / "val.bin").write_bytes(b"".join(part.tobytes() for part in parts))
    assert np.array_equal(joined(as_loader(tmp_path / "val.bin", batch_size=2)), images)
    some = as_loader(tmp_path / "val.bin", limit=2)
    assert all_labels(some) == [5, 9]
    assert np.array_equal(joined(some)[1], images[2])


@pytest.mark.parametrize(
    ("saved", "fed"), [((2, 3), (2, 3)), ((1, 2, 3), (2, 3)), ((1, 2, 3), (1, 2, 3))]
)
def test_a_tree_of_npy_samples_fits_the_model(tmp_path, saved, fed):
    for index, name in enumerate(["cat/a.npy", "cat/b.npy", "dog/a.npy"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.full(saved, index, np.float32))
    [batch] = recorded(tmp_path, spec("x", "N", *fed), limit=2)
    assert batch.inputs[0].shape == (2, *fed)
    assert (batch.inputs[0][1].max(), batch.labels.tolist()) == (2, [0, 1])


def test_a_folder_of_npz_samples_is_bound_by_name(tmp_path):
    for index in range(3):
        np.savez(tmp_path / f"{index}.npz", mask=np.ones(4), ids=np.full(4, index), label=index + 5)
    [batch] = recorded(tmp_path, spec("ids", "N", 4), spec("mask", "N", 4))
    assert (batch.inputs[0][:, 0].tolist(), batch.labels.tolist()) == ([0, 1, 2], [5, 6, 7])


def test_archives_may_not_expand_without_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED", 2**20)
    np.savez_compressed(tmp_path / "small.npz", np.zeros(2**16))
    assert as_loader(tmp_path / "small.npz").num_samples == 2**16
    np.savez_compressed(tmp_path / "large.npz", np.zeros(2**18))
    (tmp_path / "large.tfrecord").write_bytes(gzip.compress(bytes(2**21)))
    for name in ("large.npz", "large.tfrecord"):
        with pytest.raises(DataError, match="limit is 100 times"):
            as_loader(tmp_path / name)
