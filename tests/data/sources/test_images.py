import numpy as np
import pytest
from PIL import Image
from torchvision.transforms._presets import ImageClassification

from calib.data import Preprocess, as_loader, image_folder
from calib.errors import CalibWarning, DataError, OptionError
from tests.data.helpers import all_labels, joined

GREY = Preprocess(resize=None, crop=None, mean=(0,), std=(1 / 255,), layout="NHWC")


def save_images(folder, *names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), shade).save(folder / name)


def shades(loader):
    return joined(loader)[:, 0, 0, 0].round().tolist()


@pytest.mark.parametrize("size", [(256, 256), (375, 500), (333, 100), (257, 259)])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P"])
def test_the_default_is_torchvisions_transform(tmp_path, size, mode):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).convert(mode)
    image.save(tmp_path / "a.png", compress_level=0)
    expected = ImageClassification(crop_size=224)(image.convert("RGB"))
    np.testing.assert_allclose(joined(as_loader(tmp_path))[0], expected, atol=1e-6)


def test_sixteen_bit_images_are_scaled(tmp_path):
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    assert shades(image_folder(tmp_path, preprocess=GREY)) == [100]


@pytest.mark.parametrize(
    "text",
    [
        "b 2.png 7\na.png 3\n",
        "\ufeffb 2.png\t7\r\n\r\n./a.png\t3",
        'Export 2024\nfile,label\n"b 2.png","7"\n"a.png","3"\n,\n',
        "7.000e+00,b 2.png\n3.000e+00,a.png\n",
        "# classes\nb 2.png ; 7.0;\n.\\a.png;003;\n",
    ],
)
def test_a_label_list_gives_order_and_classes(tmp_path, text):
    save_images(tmp_path, "a.png", "b 2.png")
    (tmp_path / "labels.txt").write_bytes(text.encode())
    loader = image_folder(tmp_path, preprocess=GREY)
    assert shades(loader) == [1, 0]
    assert all_labels(loader) == all_labels(as_loader(tmp_path)) == [7, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"gone.png 1\na.png 2", "line 1: there is no file"),
        (b"a.png cat", "line 1: expected a file and a class"),
        (b"a.png -1", "line 1: expected"),
        (b"a.png 1.5", "line 1: expected"),
        (b"a.png 1\nb", "line 2: expected"),
        (b"a.png 1\na.png 2", "line 2.*class 2 here"),
        (b"cat\ndog\n", "lists no image"),
        ("a.png 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_faulty_list_is_explained(tmp_path, text, cause):
    save_images(tmp_path, "a.png")
    (tmp_path / "list.csv").write_bytes(text)
    with pytest.raises(DataError, match=cause):
        as_loader(tmp_path, labels="list.csv")


def test_unlisted_images_are_reported(tmp_path):
    save_images(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.txt").write_text("a.png 1")
    with pytest.warns(CalibWarning, match=r"b\.png"):
        assert image_folder(tmp_path).num_samples == 1


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["dog/a.JPEG", "cat/b.png", "cat/._b.png", ".cache/c.png"], [0, 1]),
        (["2/a.png", "10/a.png"], [10, 2]),
    ],
)
def test_subfolders_are_classes(tmp_path, names, labels):
    save_images(tmp_path, *names)
    assert all_labels(image_folder(tmp_path)) == labels


def test_an_empty_folder_and_a_broken_image_are_named(tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        image_folder(tmp_path)
    (tmp_path / "broken.jpg").write_bytes(b"<html>")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        list(image_folder(tmp_path))


@pytest.mark.parametrize(
    "options", [{"crop": 299}, {"std": (1, 0, 1)}, {"mean": (0,)}, {"layout": "CHW"}, {"crop": 0}]
)
def test_bad_preprocessing_is_refused(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Preprocess(**options)
