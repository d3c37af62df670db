import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from calib.data import Preprocess, as_loader, image_folder
from calib.data.sources.images import gpu
from calib.errors import CalibWarning, DataError, OptionError
from tests.data.helpers import all_labels, joined, ramp
from tests.data.sources.stored import GREY, noise, save_tree, shades

SMALL = Preprocess(20, 16, dtype="uint8")


class NvJpeg:
    """Stands in for the GPU: takes what torchvision's CUDA decoder takes, but uses the CPU."""

    def __init__(self):
        self.decoded, self.broken = 0, False
        self._decode = torchvision.io.decode_jpeg

    def __call__(self, files, *, mode, device):
        assert device == "cuda"
        assert files
        assert all(file.dtype == torch.uint8 and file.ndim == 1 for file in files)
        if self.broken:
            raise RuntimeError("CUDA out of memory")
        self.decoded += len(files)
        return self._decode(files, mode=mode)


@pytest.fixture
def nvjpeg(monkeypatch):
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torchvision.io, "decode_jpeg", double := NvJpeg())
    return double


@pytest.fixture
def photos(tmp_path):
    """Two JPEGs for the GPU, and three images that are not for it."""
    image, sideways = noise(30, 41), Image.Exif()
    sideways[0x0112] = 6
    image.save(tmp_path / "a.jpg")
    image.convert("CMYK").save(tmp_path / "b.jpg")
    image.save(tmp_path / "c.jpg", "PNG")
    image.convert("L").save(tmp_path / "d.jpg")
    image.save(tmp_path / "e.jpg", exif=sideways)
    return tmp_path


@pytest.mark.parametrize("training", [False, True])
def test_the_gpu_takes_plain_jpegs_and_agrees_with_the_cpu(photos, nvjpeg, training):
    fast = image_folder(photos, preprocess=SMALL, training=training)
    slow = image_folder(photos, preprocess=SMALL, training=training, route="cpu")
    nvjpeg.decoded = 0
    np.testing.assert_allclose(joined(fast).astype(int), joined(slow), atol=2)
    assert (fast.route.name, slow.route.name, nvjpeg.decoded) == ("gpu", "cpu", 2)


def test_a_gpu_that_fails_hands_over_to_the_cpu(photos, nvjpeg):
    loader = image_folder(photos, preprocess=SMALL)
    nvjpeg.broken = True
    with pytest.warns(CalibWarning, match="on the CPU: the GPU failed: CUDA out of memory"):
        assert np.array_equal(joined(loader), joined(image_folder(photos, preprocess=SMALL)))
    assert loader.route.name == "cpu"


def test_without_a_driver_the_cpu_says_why(photos, monkeypatch):
    monkeypatch.setattr(gpu, "has_driver", lambda: False)
    route = image_folder(photos, fallback=pytest.fail).route
    assert str(route) == "Images are decoded on the CPU: there is no NVIDIA driver."
    with pytest.raises(OptionError, match="no NVIDIA driver"):
        image_folder(photos, route="gpu")


@pytest.mark.parametrize(
    ("name", "reason"), [("scan.dcm", "holds no images"), ("scan.jpg", "no known image format")]
)
def test_the_fallback_gets_its_own_arguments(tmp_path, name, reason):
    (tmp_path / name).write_bytes(b"DICM")
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(ramp(5, 2)), torch.arange(5))
    arguments = {"dataset": dataset, "batch_size": 3}
    loader = image_folder(tmp_path, fallback=torch.utils.data.DataLoader, fallback_kwargs=arguments)
    assert (loader.route.name, loader.batch_size) == ("fallback", 3)
    assert reason in loader.route.reason
    assert all_labels(loader) == [0, 1, 2, 3, 4]


def test_training_shuffles_each_pass_and_keeps_the_labels(tmp_path):
    save_tree(tmp_path, 6, 6)
    loader = image_folder(tmp_path, preprocess=GREY, training=True, batch_size=5)
    first, second = shades(loader), shades(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(12))
    assert first == shades(image_folder(tmp_path, preprocess=GREY, training=True, workers=1))
    for [images], labels in loader.labelled():
        assert np.array_equal(images[:, 0, 0, 0].round() // 6, labels)


def test_only_training_crops_at_random(tmp_path):
    noise(30, 41).save(tmp_path / "a.png")
    for training in (False, True):
        loader = image_folder(tmp_path, preprocess=SMALL, training=training)
        assert np.array_equal(joined(loader), joined(loader)) != training


def test_skipping_is_counted_and_keeps_the_labels(tmp_path):
    save_tree(tmp_path, 3, 3)
    (tmp_path / "c0" / "01.png").write_bytes(b"<html>")
    loader = image_folder(tmp_path, preprocess=GREY, skip_corrupt=True, batch_size=4)
    with pytest.warns(CalibWarning, match=r"01\.png.*Skipped 1 so far"):
        assert shades(loader) == [0, 2, 3, 4, 5]
    assert [labels.tolist() for _, labels in loader.labelled()] == [[0, 0, 1, 1], [1]]
    assert list(loader.skipped) == [str(tmp_path / "c0" / "01.png")]
    with pytest.raises(DataError, match="labels"):
        as_loader(loader, labels=np.arange(6))


@pytest.mark.parametrize("training", [False, True])
def test_a_limit_is_seeded_and_spread_over_the_classes(tmp_path, training):
    save_tree(tmp_path, 20, 10, 1)
    loaders = [
        image_folder(tmp_path, preprocess=GREY, limit=7, seed=seed, training=training)
        for seed in (0, 0, 1)
    ]
    first, again, other = (sorted(shades(loader)) for loader in loaders)
    assert first == again != other
    assert sorted(all_labels(loaders[0])) == np.digitize(first, [20, 30]).tolist()
    assert np.bincount(all_labels(loaders[2])).tolist() == [4, 2, 1]


def test_a_later_limit_is_spread_too(tmp_path):
    save_tree(tmp_path, 4, 4, 4)
    assert all_labels(as_loader(tmp_path, limit=3)) == [0, 1, 2]
    loader = as_loader(image_folder(tmp_path, preprocess=GREY), labels=np.arange(12), limit=5)
    assert shades(loader) == all_labels(loader) != [0, 1, 2, 3, 4]
