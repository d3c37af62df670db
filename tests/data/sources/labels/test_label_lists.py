import numpy as np
import pandas as pd
import pytest

from calib.data import as_loader, image_folder
from calib.errors import CalibWarning, DataError
from tests.data.helpers import all_labels
from tests.data.sources.stored import GREY, save_images, shades


def read(folder, content):
    """The listed images, each by its place among those saved, with their classes."""
    (folder / "labels.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    loader = image_folder(folder, preprocess=GREY)
    return list(zip(shades(loader), all_labels(loader), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "b 2.png 7\na.png 3\n",
        "\ufeffb 2.png\t7\r\n\r\n./a.png\t3",
        "b 2.png: 7\ra.png,3\r",
        'Export 2024\nfile,label\n"b 2.png","7"\n"a.png","3"\n,\n',
        "7.000e+00,b 2.png\n3.000e+00,a.png\n",
        "# classes\nb 2.png ; 7.0;\n#old/a.png;1\n.\\a.png;003;\n",
        "sep=;\nDatei;Klasse\nb 2.png;7,0\na.png;3,0\n",
        "B 2.PNG,7\nA.png,3",
        "id,label\nb 2,7\na,3",
        "b\u00a02.png,7\na.png,3",
        ",file,label\n0,b 2.png,7\n1,a.png,3\n",
        ",0,1\n5,b 2.png,7\n2,a.png,3\n",
        ",0\nb 2.png,7\na.png,3\n",
        "0,b 2.png,7\n1,a.png,3\n",
        '"","file","y"\n"1","b 2.png",7\n"2","a.png",3\n',
        'file label\n0 "b 2.png" 7\n1 a.png 3\n',
        'b 2.png,7,"blurred, 2 cats\nsee a.png 5"\na.png,3,\n',
        "b 2.png 7 seen twice\na.png 3 # fine\n",
        "width,class name,file,class_id,predicted label\n4,dog,b 2.png,7,7\n4,cat,a.png,3,1\n",
        "b 2.png,dog,7\na.png,cat,3\n",
        "file,label\nb 2.png,7\n\ufefffile,label\na.png,3\n",
        "C:\\val\\b 2.png 7\nC:\\val\\a.png 3\n",
        "0,C:\\My set\\b 2.png,7\n1,C:\\My set\\a.png,3\n",
        "7 /data/val/b 2.png\n3 /data/val/a.png\n",
    ],
)
def test_a_list_gives_order_and_classes(tmp_path, text):
    save_images(tmp_path, "a.png", "b 2.png")
    assert read(tmp_path, text) == [(1, 7), (0, 3)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
def test_a_list_may_be_in_any_of_windows_encodings(tmp_path, encoding):
    save_images(tmp_path, "café.png", "cafè.png")
    assert read(tmp_path, "cafè.png\t7\r\ncafé.png\t3\r\n".encode(encoding)) == [(1, 7), (0, 3)]


@pytest.mark.parametrize("columns", [["id", "label"], ["label", "id"]])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("digits", [1, 3])
def test_numbers_as_names_are_told_from_classes_and_the_index(tmp_path, columns, index, digits):
    save_images(tmp_path, *(f"{number:0{digits}}.png" for number in range(3)))
    table = pd.DataFrame({"id": [2, 0, 1], "label": [1, 2, 0]})[columns]
    assert read(tmp_path, table.to_csv(index=index)) == [(2, 1), (0, 2), (1, 0)]


def test_a_name_with_separators_may_come_late(tmp_path):
    save_images(tmp_path, "a.png", "2.png", "b, 2.png")
    text = "a.png,1\n" * 300 + "2.png 2\nb, 2.png,3"
    assert read(tmp_path, text) == [(0, 1), (1, 2), (2, 3)]


def test_a_class_list_numbers_named_classes(tmp_path):
    save_images(tmp_path, "a.png", "b.png")
    (tmp_path / "classes.txt").write_text("dog\nfox\ncat\n")
    assert read(tmp_path, ",file,label\n0,a.png,cat\n1,b.png,dog") == [(0, 2), (1, 0)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gone.png 1\na.png 2", "line 1: there is no file"),
        ("gone.png 1", "line 1: there is no file"),
        ("id,label\ngone,1\na,2", "line 2: there is no file"),
        ("id,label\ngone,1", "line 2: there is no file .*gone"),
        ("file,label\ngone,1\na.png,2\n0.png,1", "line 2: there is no file"),
        ("a.png", "line 1: expected a file and a class"),
        ("a.png cat", r"line 1: expected a file and a class.*classes\.txt"),
        (",file,kind\n0,a.png,cat", "line 2: .*the class is 'cat'"),
        (",file\n0,a.png", "line 2: expected"),
        ("a.png -1", "line 1: expected"),
        ("a.png 1.5", "line 1: expected"),
        ("a.png 1\nb", "line 2: expected"),
        ("a.png 1\na.png 2", "line 2.*class 2 here"),
        ("a.png,5,640", "column 2 or column 3.*'label'"),
        ("a.png,cat,640\n0.png,dog,640", "column 2 or column 3"),
        ("0,1\n1,0", "the file could be in column 1 or column 2"),
        ("a.png;1.000\n0.png;7", "line 1: .*thousands"),
        ("x.png,0", r"could mean.*cat.*dog"),
        ("C:\\val\\fox\\y.png,0", "there is no file"),
        ("C:\\train\\a.png,0", "there is no file"),
        pytest.param(
            "a.png,1,x\n" * 200 + '0.png,2,"open\n1.png,3,', "line 201: a quote", id="quote"
        ),
        ("\0\1\2\3" * 9, "not text"),
    ],
)
def test_a_faulty_or_ambiguous_list_is_explained(tmp_path, text, cause):
    folder = tmp_path / "val"
    save_images(folder, "a.png", "0.png", "1.png", "cat/x.png", "dog/x.png", "dog/y.png")
    (folder / "list.csv").write_text(text)
    with pytest.raises(DataError, match=cause):
        as_loader(folder, labels="list.csv")


def test_unlisted_images_are_reported(tmp_path):
    save_images(tmp_path, "a.png", "b.png")
    with pytest.warns(CalibWarning, match=r"1 file, such as .*b\.png"):
        assert read(tmp_path, f"{tmp_path}/a.png 1") == [(0, 1)]


def test_a_folder_of_arrays_takes_a_list_too(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.zeros(2))
    (tmp_path / "Labels.CSV").write_text("id,label\nb,7\na,3")
    assert all_labels(as_loader(tmp_path)) == [7, 3]


def test_fractions_are_targets_for_regression(tmp_path):
    save_images(tmp_path, "a.png", "b.png", "c.png")
    assert read(tmp_path, "file,age\nb.png,3.7\na.png,-0.4\nc.png,2") == [
        (1, 3.7),
        (0, -0.4),
        (2, 2),
    ]
