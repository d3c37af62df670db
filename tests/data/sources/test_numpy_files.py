import numpy as np
import pytest

from calib.data import as_loader
from calib.errors import DataError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec

X, Y = ramp(10, 2, 3), np.arange(10)


@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f8")])
def test_npy_with_labels_in_a_second_file(tmp_path, stored):
    np.save(tmp_path / "x.npy", stored)
    np.save(tmp_path / "y.npy", Y)
    loader = as_loader(str(tmp_path / "x.npy"), labels=tmp_path / "y.npy")
    assert all_labels(loader) == Y.tolist()
    assert np.array_equal(recorded(loader, spec("x", "N", 2, 3))[1].inputs[0], X[8:])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_bound_by_name(tmp_path, save):
    save(tmp_path / "d.npz", labels=Y, scale=0.5, **{"input:0": X})
    _, last = recorded(tmp_path / "d.npz", spec("input:0", "N", 2, 3), spec("scale"))
    assert np.array_equal(last.inputs[0], X[8:])
    assert (last.inputs[1], last.labels.tolist()) == (0.5, [8, 9])


def test_unnamed_arrays_are_bound_by_position(tmp_path):
    np.savez(tmp_path / "d.npz", X, Y)
    _, last = recorded(as_loader(tmp_path / "d.npz", labels=1), spec("x", "N", 2, 3))
    assert last.labels.tolist() == [8, 9]


def test_only_picked_arrays_are_read(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X, x_test=X[:3], y_test=Y[:3], notes={"a": 1})
    loader = as_loader(tmp_path / "d.npz", inputs="x_test", labels="y_test")
    assert np.array_equal(joined(loader), X[:3])
    with pytest.raises(DataError, match=r"notes\.npy.*pickled"):
        as_loader(tmp_path / "d.npz")


@pytest.mark.parametrize(("name", "save"), [("d.npy", np.save), ("d.npz", np.savez)])
@pytest.mark.parametrize("kept", [0, 20, -30])
def test_a_cut_off_file_is_refused(tmp_path, name, save, kept):
    path = tmp_path / name
    save(path, X)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"cut off|damaged"):
        as_loader(path)


def test_a_damaged_npz_is_refused(tmp_path):
    np.savez(path := tmp_path / "d.npz", X)
    path.write_bytes(path.read_bytes().replace(X[1].tobytes(), X[2].tobytes()))
    with pytest.raises(DataError, match=r"damaged.*CRC"):
        as_loader(path)


def test_other_paths_are_explained(tmp_path):
    with pytest.raises(DataError, match="no file or folder"):
        as_loader(tmp_path / "d.csv")
    (tmp_path / "d.csv").touch()
    with pytest.raises(DataError, match=r"expected a \.npy"):
        as_loader(tmp_path / "d.csv")
