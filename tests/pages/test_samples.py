"""The samples that suffered most: which are kept, how they are shown, and only on request."""

import base64
import io
from dataclasses import replace

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt
from PIL import Image

import calib
from calib.cli import main
from calib.comparison.gallery import collect, differences, pictures
from calib.comparison.tasks.views import Box
from calib.data.preprocess import PRESETS
from calib.text import printable
from tests.comparison.models import calibrate, compare, features, graph
from tests.pages import results
from tests.pages.results import HOSTILE
from tests.pages.test_formats import Parsed

PHOTO = np.random.default_rng(0).integers(0, 256, (12, 10, 3), dtype=np.uint8)
REGRESSOR = graph("(float[N, 16] x) => (float[N, 10] y)", "y = MatMul(x, w)")


def decoded(text):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))).astype(int)


@pytest.mark.parametrize(
    "steps",
    [
        calib.Preprocess(mean=(0.1, 0.7, 0.3), std=(0.9, 0.2, 0.4), channels="BGR", layout="NHWC"),
        calib.Preprocess(dtype="uint8", channels="BGR"),
        calib.Preprocess(dtype="int8"),
    ],
)
def test_the_loaders_normalisation_is_undone(steps):
    assert np.array_equal(pictures.restored(steps.normalise(PHOTO), steps), PHOTO)


@pytest.mark.parametrize("name", ["imagenet", "inception", "clip", "caffe", "yolo"])
def test_a_usual_normalisation_is_recognised_in_arrays(name):
    dim = PHOTO // 3 + 40  # Stretching it would not give it back.
    assert np.array_equal(pictures.restored(PRESETS[name].normalise(dim), None), dim)


def test_other_arrays_are_stretched_or_are_no_picture():
    grey = pictures.restored(np.linspace(-7.3, 9.1, 64).reshape(1, 8, 8), None)
    assert (grey.shape, grey.min(), grey.max()) == ((8, 8, 3), 0, 255)
    for shape in [(16,), (80, 300), (8, 8, 8), (1, 1, 16)]:
        assert pictures.restored(np.ones(shape, np.float32), None) is None


def test_masks_have_one_colour_for_each_class_and_show_what_changed():
    sample = results.gallery("cat").samples[2]
    assert sample.mask_classes == ["cat", "class 7"]
    before, after = decoded(sample.reference.mask), decoded(sample.quantized.mask)
    assert np.array_equal(np.roll(before, 3, axis=1), after)
    assert before[0, 0, 3] == 0 and tuple(before[10, 10]) != tuple(before[20, 30])
    changed = decoded(sample.changed_pixels)[..., 3] > 0
    assert np.array_equal(changed, (before != after).any(axis=2))


def test_only_what_differs_is_marked():
    spans = differences.marked_words("Well, it is -1.5 today.", "well it is 1.5 today")
    assert [span.text for span in spans if span.marked] == ["-1.5"]
    assert "".join(span.text for span in spans) == "Well, it is -1.5 today."
    dog = Box(0.1, 0.1, 0.5, 0.5, "dog")
    boxes = [dog._replace(label="cat"), dog._replace(left=0.4), dog._replace(left=0.15), dog]
    assert differences.unmatched(boxes, [dog]) == [True, True, False, True]


def test_samples_stay_text_and_reopen(tmp_path):
    report = replace(results.report("net"), gallery=results.gallery(), evidence=None)
    report.save(tmp_path / "r.json")
    assert calib.Report.load(tmp_path / "r.json").gallery == report.gallery

    page = Parsed(report.to_html())
    assert "script" not in page.tags
    assert page.tags.count("img") == 1 + 2 + 4 * 2  # A thumbnail, boxes, and masks over pictures.
    assert f"The cat sat on the rug {printable(HOSTILE)}" in page.texts
    markdown = report.to_markdown()
    assert "- Quantized: **Bake** the " in markdown and "base64" not in markdown
    rendered = Parsed(MarkdownIt().enable("table").render(markdown))
    assert not {"script", "img", "a", "code", "em"} & set(rendered.tags)
    assert f"The cat sat on the rug {printable(HOSTILE)}" in rendered.texts


@pytest.mark.parametrize("task", [None, "regression"])
def test_the_worst_are_kept_across_batches(task, monkeypatch):
    made = []
    monkeypatch.setattr(
        collect, "kept", lambda *args, kept=collect.kept: made.append(0) or kept(*args)
    )
    x = features(200)
    calibration = calibrate(REGRESSOR, x)
    x[[150, 7, 93], 0] = 30, 12, 7  # These are clipped.
    options = {"task": task, "batch_size": 16, "precisions": ["int8"]}
    gallery = compare(REGRESSOR, calibration, x, show_samples=3, **options).gallery
    assert gallery.row == "onnxruntime int8"
    assert [sample.number for sample in gallery.samples] == [151, 8, 94]
    assert len(made) < 20


def test_a_fault_in_showing_costs_the_samples_alone(monkeypatch):
    monkeypatch.setattr(collect, "kept", lambda *_: 1 / 0)
    x = features(16)
    with pytest.warns(calib.CalibWarning, match="cannot be shown: division by zero"):
        report = compare(REGRESSOR, calibrate(REGRESSOR, x), x, show_samples=3)
    assert report.passed
    assert "There are none to show: division by zero." in report.to_html()


def test_pixels_and_file_names_stay_out_of_every_file_unless_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body = "p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, votes)"
    votes = np.float32([[9, 1, 0], [0, 9, 1], [1, 0, 9]])
    onnx.save(graph("(float[N, 3, 8, 8] x) => (float[N, 3] y)", body, votes=votes), "m.onnx")
    colours = np.random.default_rng(0).integers(0, 100, (9, 3)) + 150 * np.tile(
        np.eye(3, dtype=int), (3, 1)
    )
    for index, colour in enumerate(colours.tolist()):
        (folder := tmp_path / "images" / str(index // 3)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), tuple(colour)).save(folder / f"private{index}.png")
    command = (
        "compare m.onnx --calibration-data images --data images --refine none --no-labels"
        " --resize 8 --crop 8 --mean 0.2,0.3,0.4 --backend onnxruntime --precision int8"
        " --iterations 1 --repetitions 1 --json r.json --html r.html --markdown r.md"
    )

    def written(*more):
        with pytest.raises(SystemExit) as ending:
            main([*command.split(), *more])
        assert ending.value.code == 0
        return "".join((tmp_path / name).read_text() for name in ("r.json", "r.html", "r.md"))

    text = written()
    assert calib.Report.load("r.json").gallery is None
    assert not [sign for sign in ("base64", "/9j/", "private", "Sample ") if sign in text]

    text = written("--show-samples", "2")
    assert "data:image/jpeg;base64,/9j/" in text and "private" not in text
    samples = calib.Report.load("r.json").gallery.samples
    assert len(samples) == 2
    for sample in samples:
        assert np.abs(decoded(sample.picture) - colours[sample.number - 1]).max() <= 2
