import numpy as np
import pytest

from calib.cli.data import Reader
from calib.data import as_loader, image_folder
from calib.errors import DataError
from tests.data.helpers import all_labels, ramp
from tests.data.sources.stored import idx, save_images, shard


@pytest.fixture
def x(tmp_path):
    np.save(tmp_path / "x.npy", ramp(3, 2))
    return str(tmp_path / "x.npy")


def written(tmp_path, text):
    (tmp_path / "y.txt").write_text(text)
    return str(tmp_path / "y.txt")


@pytest.mark.parametrize(
    "text",
    [
        "7\n0\n3\n",
        "7.000000000000000000e+00\n0.000000000000000000e+00\n3.000000000000000000e+00\n",
        "Export 2024\n\nlabel\n7\n0\n3\n",
        "# y\n7 0 3\n",
        "7,0,3",
        ",0\n0,7\n1,0\n2,3\n",
        ",y\n14,7\n2,0\n9,3\n",
        "id;label;weight\n1;7,0;2\n2;0,0;2\n3;3,0;2\n",
        "a.png 7\nb.png 0\nc.png 3\n",
    ],
)
def test_an_array_takes_its_labels_from_a_text_file(tmp_path, x, text):
    labels = written(tmp_path, text)
    [(_, found)] = Reader((), {}).open(x, None, limit=None, labels=labels).labelled()
    assert (found.tolist(), found.dtype) == ([7, 0, 3], np.int64)
    assert all_labels(as_loader(ramp(3, 2), labels=labels)) == [7, 0, 3]


def test_targets_need_not_be_classes(tmp_path, x):
    assert all_labels(as_loader(x, labels=written(tmp_path, "0.5\n-2\n3"))) == [0.5, -2, 3]


def test_a_key_may_look_like_a_file():
    assert all_labels(as_loader({"x": ramp(2, 1), "cls.txt": [7, 3]}, labels="cls.txt")) == [7, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("7\n0\n", r"2 labels in .*y\.txt for 3 samples"),
        ("7\ncat\n3\n", "line 2: expected a number"),
        ("cat\ndog\ncat\n", "holds no labels"),
        ("", "holds no labels"),
        ("id\n0\n1\n2\n", "holds no labels"),
        ("id,label\n0,NaN\n1,0\n2,3\n", "line 2: expected a number"),
        ("0\n7\n0\n3\n", "pandas' header"),
        ("7 1\n0 1\n3 1\n", "column 1 or column 2"),
        ("id,label\n2,7\n0,0\n1,3\n", "order of the lines, or in that of column 1"),
    ],
)
def test_a_faulty_or_ambiguous_column_is_explained(tmp_path, x, text, cause):
    with pytest.raises(DataError, match=cause):
        as_loader(x, labels=written(tmp_path, text))


@pytest.mark.parametrize("name", ["images-idx3-ubyte", "a.tfrecord"])
def test_files_of_images_take_a_column_too(tmp_path, name):
    content = idx(np.zeros((3, 2, 2), np.uint8)) if "idx" in name else shard([1, 1, 1])
    (tmp_path / name).write_bytes(content)
    assert all_labels(image_folder(tmp_path, labels=written(tmp_path, "7\n0\n3"))) == [7, 0, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("load", "labels"),
    [(image_folder, "y.npy"), (as_loader, "y.npy"), (as_loader, "y.txt"), (as_loader, range(12))],
)
def test_labels_by_order_need_names_that_sort_one_way(tmp_path, load, labels):
    for digits in (1, 2):
        folder = tmp_path / str(digits)
        save_images(folder, *(f"{number:0{digits}}.png" for number in range(1, 13)))
        np.savetxt(folder / "y.txt", np.arange(12))
        if str(labels) == "y.npy":
            np.save(folder / "y.npy", np.arange(12))
    with pytest.raises(DataError, match=r"ambiguous: .*10\.png.*2\.png.*label list.*zeros"):
        load(tmp_path / "1", labels=labels)
    assert all_labels(load(tmp_path / "2", labels=labels)) == list(range(12))


@pytest.mark.parametrize("text", ["id,label\nd,7\nc,3", "file,label\n,7\n,3"])
def test_names_that_fit_no_file_are_not_paired_by_order(tmp_path, text):
    save_images(tmp_path, "a.png", "b.png")
    with pytest.raises(DataError, match="lists no image"):
        as_loader(tmp_path, labels=written(tmp_path, text))
