"""Boxes and masks beside a folder's images."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import calib
from calib.data.annotations import refuse_faulty
from calib.errors import CalibWarning, DataError
from tests.data.helpers import recorded, spec

PLAIN = calib.Preprocess(None, None, mean=(0,), std=(1,), interpolation="nearest")
BOX = [10, 4, 30, 16]
YOLO_LINE = "3 0.4 0.25 0.4 0.3\n"


def picture(value=255):
    """A light rectangle, `BOX`, in 50 x 40 pixels."""
    pixels = np.zeros((40, 50), np.uint8)
    pixels[4:16, 10:30] = value
    return Image.fromarray(pixels)


def put(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path, **options)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def coco(*names, size=(50, 40), bbox=(10, 4, 20, 12), **annotation):
    """Only the first image has an object."""
    images = [
        {"id": 7 + i, "file_name": name, "width": size[0], "height": size[1]}
        for i, name in enumerate(names)
    ]
    return {
        "images": images,
        "annotations": [{"image_id": 7, "category_id": 3, "bbox": list(bbox), **annotation}],
        "categories": [{"id": 3, "name": "car"}, {"id": 18, "name": "dog"}],
    }


def read(folder, preprocess=PLAIN, **options):
    loader = calib.image_folder(folder, preprocess=preprocess, **options)
    batches = recorded(loader, spec("x", "N", 1, "H", "W"))
    return [pair for x in batches for pair in zip(x.inputs[0][:, 0], x.labels, strict=True)]


def extent(pixels):
    rows, columns = pixels.nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    ("images", "labels", "given"),
    [
        ("val", "val/_annotations.coco.json", "val"),
        ("val2017", "annotations/instances_val2017.json", "val2017"),
        ("images/val", "annotations/val.json", "images/val"),
        ("images/val", "labels/val/a.txt", "images/val"),
        ("valid/images", "valid/labels/a.txt", "valid"),
        ("obj", "obj/a.txt", "obj"),
    ],
)
def test_boxes_are_found_in_the_usual_layouts(tmp_path, images, labels, given):
    for name in ("a.png", "b.png"):
        put(tmp_path / images / name, picture())
    is_yolo = labels.endswith(".txt")
    path = put(tmp_path / labels, YOLO_LINE if is_yolo else coco("a.png", "b.png", "absent.png"))
    for named in (None, path.parent if is_yolo else path):
        (_, first), (_, second) = read(tmp_path / given, labels=named)
        assert first.boxes.round(6).tolist() == [BOX]
        assert (first.classes.tolist(), len(second)) == ([3], 0)


@pytest.mark.parametrize(
    ("image", "mask", "given"),
    [
        ("images/a.png", "masks/a.png", ""),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png", "JPEGImages"),
        ("images/validation/a.jpg", "annotations/validation/a.png", "images/validation"),
        ("a.png", "a_mask.png", ""),
    ],
)
def test_masks_are_found_in_the_usual_layouts(tmp_path, image, mask, given):
    put(tmp_path / image, picture())
    path = put(tmp_path / mask, picture(5))
    for named in (None, path.parent):
        [(_, classes)] = read(tmp_path / given, labels=named)
        assert np.array_equal(classes, picture(5))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("upright", [True, False])
def test_labels_follow_the_pixels(tmp_path, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = put(tmp_path / "x/a.png", picture(), exif=exif)
    shown = ImageOps.exif_transpose(Image.open(path))
    # Labels that are drawn on the stored image are told by their size, where that differs.
    for drawn in [shown, picture()][: 1 + (shown.size != (50, 40))]:
        left, top, right, bottom = map(int, extent(np.array(drawn)))
        bbox = left, top, right - left, bottom - top
        boxes = put(tmp_path / "boxes.json", coco("a.png", size=drawn.size, bbox=bbox))
        masks = put(tmp_path / "m/a.png", Image.fromarray(np.array(drawn) // 255)).parent
        for sizes in ({"letterbox": 100}, {"resize": 80, "crop": 60}, {"resize": (80, 50)}):
            steps = PLAIN.changed(upright=upright, fill=0, **sizes)
            [(pixels, objects)] = read(path.parent, steps, labels=boxes)
            assert objects.boxes.round(6).tolist() == [extent(pixels)]
            [(pixels, classes)] = read(path.parent, steps, labels=masks)
            assert np.array_equal(classes.clip(0), pixels)
            assert (classes < 0).mean() == (0.2 if "letterbox" in sizes else 0)


def test_masks_follow_random_crops_and_a_sample(tmp_path):
    for value in range(1, 7):
        put(tmp_path / f"images/{value}.png", picture(value))
        put(tmp_path / f"masks/{value}.png", picture(value))
    samples = read(tmp_path, PLAIN.changed(crop=32), training=True, limit=4)
    assert len(samples) == 4
    for pixels, classes in samples:
        assert (classes == np.rint(pixels * 255)).mean() > 0.95


def test_a_transform_sees_only_the_images(tmp_path):
    put(tmp_path / "a.png", picture().convert("RGB"))
    put(tmp_path / "a.txt", YOLO_LINE)
    [([images], labels)] = calib.as_loader(tmp_path, transform=lambda x: x[:, :1]).labelled()
    assert (images.shape, labels[0].classes.tolist()) == ((1, 1, 224, 224), [3])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff3.0\t0.4\t0.25\t0.4\t0.3\t0.98\r\n\r\n",
        "3 0,4 0,25 0,4 0,3",
        "class,x,y,w,h\n3,0.4,0.25,0.4,0.3\n",
        "3 0.2 0.1 0.6 0.1 0.6 0.4 0.3 0.3",
    ],
)
def test_yolo_lines_as_tools_write_them(tmp_path, text):
    for name, content in (("a", text), ("b", "")):
        put(tmp_path / f"{name}.png", picture())
        put(tmp_path / f"{name}.txt", content)
    put(tmp_path / "labels.txt", "person\nbicycle\n")
    (_, first), (_, second) = read(tmp_path)
    assert (first.boxes.round(6).tolist(), len(second)) == ([BOX], 0)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("l/a.txt", "3 20 10 20 12", "line 1: the box is not in shares"),
        ("l/a.txt", YOLO_LINE + "car 0.1 0.1 0.1 0.1", "line 2: expected a class"),
        ("l/other.txt", YOLO_LINE, "labels no image"),
        ("l.json", '{"images": [', "not valid JSON"),
        ("l.json", [], "not a COCO file"),
        ("l.json", coco("other.png"), "labels no image"),
        ("l.json", coco("a.png", bbox=(1, 2, 3)), r"bbox \[1, 2, 3\]"),
        ("l.json", coco("a.png", category_id=4), "category_id 4"),
        ("l.json", coco("a.png", image_id=1), "no such image"),
        ("l.json", coco("a.png", size=(40, 90)), "40 x 90 pixels, but this one has 50 x 40"),
        ("l/a.jpg", picture(), "it is a JPEG"),
        ("l/a.png", Image.new("RGB", (50, 40), (1, 2, 3)), r"\(1, 2, 3\) is not in Pascal VOC's"),
        ("l/a.png", Image.new("L", (90, 40)), "90 x 40 pixels"),
    ],
)
def test_faulty_labels_are_explained(tmp_path, name, content, cause):
    put(tmp_path / "x/a.png", picture())
    put(tmp_path / name, content)
    with pytest.raises(DataError, match=cause):
        read(tmp_path / "x", labels=tmp_path / name.split("/")[0])


def test_palettes_and_colours_give_classes(tmp_path):
    put(tmp_path / "images/a.png", picture())
    mask = picture(2).convert("P")
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    for mode in ("P", "RGB", "RGBA"):
        put(tmp_path / "masks/a.png", mask.convert(mode))
        assert np.array_equal(read(tmp_path)[0][1], picture(2))
    assert np.unique(read(tmp_path, label_offset=-1)[0][1]).tolist() == [-1, 1]
    put(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nlane 2:0,128,0::\nsky:0,0,0::")
    assert np.array_equal(read(tmp_path)[0][1], np.array(picture()) == 0)


def test_crowds_and_names_come_along_and_unlisted_images_are_left_out(tmp_path):
    for name in "abc":
        put(tmp_path / f"{name}.png", picture())
    put(tmp_path / "gt.json", coco("C:\\set\\a.png", "b.png", iscrowd=1))
    with pytest.warns(CalibWarning, match=r"does not label 1 image.*c\.png"):
        (_, first), _ = read(tmp_path)
    assert (first.crowds.tolist(), first.categories) == ([True], {3: "car", 18: "dog"})


def test_captions_are_no_boxes_and_two_kinds_of_labels_are_not_guessed_between(tmp_path):
    put(tmp_path / "images/a.png", picture())
    put(tmp_path / "images/a.txt", "a photo of 2 cats")
    assert next(calib.image_folder(tmp_path / "images").stream.draw(None)).labels is None
    put(tmp_path / "labels/a.txt", YOLO_LINE)
    put(tmp_path / "masks/a.png", picture(1))
    with pytest.warns(CalibWarning, match="both label"):
        [batch] = calib.image_folder(tmp_path).stream.draw(None)
    assert (batch.samples, batch.labels) == (1, None)


def test_a_list_of_colours_is_read_by_its_header(tmp_path):
    put(tmp_path / "images/a.png", picture())
    put(tmp_path / "masks/a.png", Image.new("RGB", (50, 40), (70, 130, 180)))
    lines = "name;b;g;r\nvoid;0;0;0\nroad;128.0;64.0;128.0\nsky;180;130;70\n"
    put(tmp_path / "class_dict.csv", lines)
    assert (read(tmp_path)[0][1] == 1).all()
    put(tmp_path / "class_dict.csv", lines + "total;308;194;198")
    with pytest.raises(DataError, match="line 5: expected a class and its red"):
        read(tmp_path, labels="masks")


def test_faulty_labels_that_nobody_named_fail_only_when_they_are_needed(tmp_path):
    put(tmp_path / "images/a.png", picture())
    put(tmp_path / "masks/a.jpg", picture())
    [([images], labels)] = calib.image_folder(tmp_path).labelled()
    assert len(images) == 1
    with pytest.raises(DataError, match=r"a\.png, cannot read its mask.*JPEG.*--no-labels"):
        refuse_faulty(labels)
