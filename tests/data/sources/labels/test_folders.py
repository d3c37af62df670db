import pytest

from calib.data import as_loader, image_folder
from calib.errors import CalibWarning, DataError
from tests.data.helpers import all_labels
from tests.data.sources.stored import save_images

PETS = ("cat/0.png", "cat/1.png", "sea_dog/0.png")


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["dog/a.JPEG", "cat/b.png", "cat/._b.png", ".cache/c.png"], [0, 1]),
        (["2/a.png", "10/a.png"], [10, 2]),
        (["bus/a.png", "test_tube/a.png", "train/a.png"], [0, 1, 2]),
    ],
)
def test_subfolders_are_classes(tmp_path, names, labels):
    save_images(tmp_path, *names)
    assert all_labels(image_folder(tmp_path)) == labels


@pytest.mark.parametrize(
    ("text", "cat", "dog"),
    [
        ("sea_dog\ncat\n", 1, 0),
        ("\ufeffSea dog\r\n\r\nCat \r\n", 1, 0),
        ("sea_dog, cat", 1, 0),
        ("class\nsea_dog\ncat\n", 1, 0),
        ("# pets\nsea_dog\n# cat\ncat\n", 1, 0),
        (",0\n0,sea_dog\n1,cat\n", 1, 0),
        ("sea_dog\nfox\ncat\n", 2, 0),
        ("background\nsea_dog\ncat\n", 2, 1),
        ("ant\nsea_dog\ncat\nfox\n", 2, 1),
        ("sea_dog a seal, really\ncat Felis catus\n", 1, 0),
        ("0 sea dog\n1 cat\n", 1, 0),
        ("cat 7\nsea_dog 3\n", 7, 3),
        ("id,name\n7,cat\n3,sea_dog\n", 7, 3),
        ("name;count;label\ncat;2;7\nsea_dog;1;3\n", 7, 3),
    ],
)
def test_a_class_list_numbers_the_subfolders(tmp_path, text, cat, dog):
    save_images(tmp_path, *PETS)
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert all_labels(as_loader(tmp_path)) == [cat, cat, dog]


@pytest.mark.parametrize(
    ("names", "text", "labels"),
    [
        (["A/x.png", "a/x.png"], "a\nA", [1, 0]),
        (["class 1/x.png", "class 2/x.png"], "class 2\nclass 1", [1, 0]),
        (["10/x.png", "2/x.png", "2/y.png"], "10\n2", [0, 1, 1]),
        (["0/x.png", "1/y.png"], "dog\ncat", [0, 1]),
        (["0/x.png", "1/y.png"], "x,1\ny,0", [1, 0]),
    ],
)
def test_classes_may_be_letters_or_numbers(tmp_path, names, text, labels):
    save_images(tmp_path, *names)
    (tmp_path / "labels.txt").write_text(text)
    assert all_labels(as_loader(tmp_path)) == labels


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cat\nfox\n", "'sea_dog' nowhere"),
        ("cat\nsea_dog\ncat\n", "'cat' more than once"),
        ("Pets\ncat\nsea_dog\n", "line 1: .*a title, or a class"),
        ("name,count\ncat,20\nsea_dog,10\n", "column 2 may or may not"),
        ("ant\nfox\n", "lists no image or subfolder"),
    ],
)
def test_a_faulty_or_ambiguous_class_list_is_explained(tmp_path, text, cause):
    save_images(tmp_path, *PETS)
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(DataError, match=cause):
        as_loader(tmp_path)


@pytest.mark.parametrize("text", ["cat\ndog\n", "0 cat\n1 dog\n"])
def test_class_names_beside_loose_images_label_nothing(tmp_path, text):
    save_images(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.txt").write_text(text)
    with pytest.warns(CalibWarning, match="no labels"):
        loader = as_loader(tmp_path)
    assert loader.num_samples == 2
    with pytest.raises(DataError, match="no labels"):
        all_labels(loader)


@pytest.mark.parametrize("class_list", [False, True])
@pytest.mark.parametrize("splits", [("train", "val"), ("seg_Test", "seg_Train")])
def test_a_root_of_splits_asks_which(tmp_path, splits, class_list):
    save_images(tmp_path, *(f"{split}/{name}" for split in splits for name in PETS))
    if class_list:
        (tmp_path / "labels.txt").write_text("cat\nsea_dog\n")
    with pytest.raises(DataError, match=f"{', '.join(splits)}.*Which split"):
        as_loader(tmp_path)
    assert all_labels(as_loader(tmp_path / splits[1])) == [0, 0, 1]


def test_a_subfolder_without_samples_shifts_no_class(tmp_path):
    save_images(tmp_path, "a/1.png", "c/1.png")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "d").mkdir()
    assert all_labels(image_folder(tmp_path)) == [0, 1]
    (tmp_path / "b").mkdir()
    with pytest.warns(CalibWarning, match="b holds no samples"):
        loader = image_folder(tmp_path)
    with pytest.raises(DataError, match="no labels"):
        all_labels(loader)
    (tmp_path / "labels.txt").write_text("a\nb\nc\n")
    assert all_labels(image_folder(tmp_path)) == [0, 2]
