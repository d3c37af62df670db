import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode, functional
from torchvision.transforms._presets import ImageClassification

from calib.data import Preprocess, as_loader, image_folder
from calib.errors import DataError, OptionError
from tests.data.helpers import joined
from tests.data.sources.stored import GREY, noise, shades


@pytest.mark.parametrize("size", [(256, 256), (375, 500), (333, 100), (257, 259)])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P"])
def test_the_default_is_torchvisions_transform(tmp_path, size, mode):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).convert(mode)
    image.save(tmp_path / "a.png", compress_level=0)
    expected = ImageClassification(crop_size=224)(image.convert("RGB"))
    np.testing.assert_allclose(joined(as_loader(tmp_path))[0], expected, atol=1e-6)


@pytest.mark.slow
def test_the_inception_presets_are_those_of_their_libraries():
    import timm
    from torchvision.models import Inception_V3_Weights

    settings = timm.data.resolve_data_config(vars(timm.get_pretrained_cfg("inception_v3")))
    image = noise(375, 500)
    for name, transform in [
        ("inception-timm", timm.data.create_transform(**settings)),
        ("inception-torchvision", Inception_V3_Weights.DEFAULT.transforms()),
    ]:
        np.testing.assert_allclose(Preprocess.preset(name)(image), transform(image), atol=1e-6)


def test_sixteen_bit_images_are_scaled(tmp_path):
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    assert shades(image_folder(tmp_path, preprocess=GREY)) == [100]


def test_an_empty_folder_and_a_broken_image_are_named(tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        image_folder(tmp_path)
    (tmp_path / "broken.jpg").write_bytes(b"<html>")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        list(image_folder(tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {"crop": 299},
        {"std": (1, 0, 1)},
        {"mean": (0,)},
        {"layout": "CHW"},
        {"crop": 0},
        {"crop": 2.5},
        {"letterbox": 64, "crop": 32},
        {"fill": 256},
        {"mean": (124, 117, 104)},
        {"dtype": "uint8", "std": (2, 2, 2)},
        {"channels": "rgb"},
        {"interpolation": "area"},
    ],
)
def test_bad_preprocessing_is_refused(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Preprocess(**options)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("resize", "crop"), [(20, 17), ((21, 30), (16, 25)), (None, (40, 31))])
def test_sizes_and_interpolations_are_torchvisions(interpolation, resize, crop):
    expected = image = noise(33, 50)
    if resize:
        expected = functional.resize(image, resize, InterpolationMode(interpolation))
    steps = Preprocess(resize, crop, interpolation=interpolation, layout="NHWC", dtype="uint8")
    assert np.array_equal(steps(image), functional.center_crop(expected, crop))


def test_a_letterbox_keeps_the_whole_image():
    sample = Preprocess.preset("yolo", letterbox=8, fill=51)(Image.new("RGB", (32, 16), "white"))
    assert sample.shape == (3, 8, 8)
    np.testing.assert_allclose(sample[0, :, 0], [0.2, 0.2, 1, 1, 1, 1, 0.2, 0.2])


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (Preprocess.preset("caffe"), np.float32([30 - 103.939, 20 - 116.779, 255 - 123.68])),
        (Preprocess.preset("inception", dtype="int8"), np.int8([127, -108, -98])),
        (Preprocess(dtype="uint8", channels="BGR"), np.uint8([30, 20, 255])),
        (Preprocess.preset("yolo", dtype="float16"), np.float16([1, 20 / 255, 30 / 255])),
    ],
)
def test_channel_order_and_type(steps, expected):
    pixel = steps(Image.new("RGB", (4, 4), (255, 20, 30)))[:, 0, 0]
    assert pixel.dtype == expected.dtype
    np.testing.assert_allclose(pixel, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("mode", "name", "format"),
    [
        ("CMYK", "a.jpg", "JPEG"),
        ("LA", "a.JPEG", "PNG"),
        ("RGBA", "a.Png", "PNG"),
        ("P", "a.gif", "GIF"),
        ("I;16", "a.pgm", "PPM"),
        ("I;16B", "a.tif", "TIFF"),
    ],
)
def test_every_kind_of_image_gives_its_shade(tmp_path, mode, name, format):
    image = Image.new("L", (4, 4), 100)
    image = Image.new(mode, (4, 4), 100 * 257) if "16" in mode else image.convert(mode)
    image.save(tmp_path / name, format)
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (tmp_path / "Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    assert shades(image_folder(tmp_path, preprocess=GREY)) == [100]


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    noise(6, 9).save(tmp_path / name, exif=exif)
    steps = Preprocess(None, None, layout="NHWC", dtype="uint8")
    with Image.open(tmp_path / name) as image:
        expected = ImageOps.exif_transpose(image)
    assert np.array_equal(joined(image_folder(tmp_path, preprocess=steps))[0], expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"P5 9000 9000 255 ", "limit is 80,000,000"),
        (b"P5 90000 90000 255 ", "limit is 80,000,000"),
        (b"P5 1 9000 255 " + bytes(9000), "resized.*limit"),
        (b"Pf 1 1 -1.0 \0\0\0\0", "white is unknown"),
        (b"P5 4 4 255 cut", "truncated"),
        (b"", "empty"),
    ],
    ids=["large", "huge", "thin", "float", "cut", "empty"],
)
def test_unusable_images_are_named(tmp_path, content, cause):
    (tmp_path / "a.pgm").write_bytes(content)
    with pytest.raises(DataError, match=rf"a\.pgm.*{cause}"):
        list(image_folder(tmp_path))
