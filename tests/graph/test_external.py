import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.external_data_helper import set_external_data

import calib
from tests.graphs import normal, parse, run, small_resnet

X = normal(2, 3, 12, 12)


def store(folder, model=None, location="w.bin"):
    """Write the weights to `w.bin`, and a model that looks for them at `location`."""
    folder.mkdir(exist_ok=True)
    model, path = model or small_resnet(), folder / "model.onnx"
    options = {"location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path


def assert_opens(path, copy):
    calib.load_model(path).save(copy)
    np.testing.assert_allclose(run(copy, X)[0], run(small_resnet(), X)[0], rtol=1e-5)


def test_a_hugging_face_cache_opens(tmp_path):
    store(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "1f"), ("w.bin", "2e")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_opens(snapshot / "model.onnx", tmp_path / "copy.onnx")


def test_a_link_to_the_model_and_hard_linked_weights_open(tmp_path):
    (tmp_path / "latest.onnx").symlink_to(store(tmp_path / "v1"))
    os.link(tmp_path / "v1" / "w.bin", tmp_path / "backup.bin")
    assert_opens(tmp_path / "latest.onnx", tmp_path / "copy.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "{outside}", "link.bin"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    outside = tmp_path / "w.bin"
    path = store(tmp_path / "model", location=location.format(outside=outside))
    path.with_name("w.bin").rename(outside)
    path.with_name("link.bin").symlink_to(outside)
    with pytest.raises(calib.ModelError, match="out of the model's folder"):
        calib.load_model(path)


@pytest.mark.parametrize("length", [0, 1000])
def test_weights_that_are_cut_off_are_refused(tmp_path, length):
    path = store(tmp_path)
    os.truncate(tmp_path / "w.bin", length)
    with pytest.raises(calib.ModelError, match=r"w\.bin.*cut off"):
        calib.load_model(path)


def test_constants_and_shapes_may_be_external_in_an_old_opset(tmp_path):
    source = parse(
        "(float[2, 2, 2] x) => (float[?, ?] y) { a = Reshape(x, shape) y = MatMul(a, w) }",
        11,
        shape=np.int64([2, 4]),
    )
    weights = onnx.numpy_helper.from_array(normal(4, 300), "w")
    source.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weights))
    x = normal(2, 2, 2)
    [wanted] = run(source, x)
    model = calib.load_model(store(tmp_path, source))
    assert model.outputs[0].shape == (2, 300)
    np.testing.assert_allclose(run(ir.to_proto(model.onnx), x)[0], wanted, rtol=1e-5)


def test_a_file_of_many_tensors_is_opened_once(tmp_path):
    path = store(tmp_path)
    open_files = Path("/dev/fd")
    before = len([*open_files.iterdir()])
    model = calib.load_model(path)
    assert len([*open_files.iterdir()]) - before <= 1 < len(model.source.graph.initializers)


@pytest.mark.slow
def test_a_model_over_2_gb(tmp_path):
    """An embedding table, nearly all of it a hole in the file, and a layer."""
    rows, width = 2**21 + 1024, 256
    last_rows, weights = normal(4, width), tmp_path / "table.bin"
    with weights.open("wb") as file:
        file.seek((rows - 4) * width * 4)
        file.write(last_rows.tobytes())
    text = "(int64[N] ids) => (float[N, 8] y) { a = Gather(table, ids) y = MatMul(a, w) }"
    source = parse(text, w=normal(width, 8), table=last_rows)
    table = source.graph.initializer[1]
    set_external_data(table, weights.name)
    table.dims[0] = rows
    table.ClearField("raw_data")
    path = tmp_path / "float.onnx"
    path.write_bytes(source.SerializeToString())
    before = [file.stat().st_mtime_ns for file in (path, weights)]

    model, ids = calib.load_model(path), np.arange(rows - 4, rows)
    calibration = calib.calibrate(model, ids, calibrator="min-max", refine="none")
    calib.quantize(model, calibration, target="avx2").save(tmp_path / "int8.onnx")

    [y] = run(tmp_path / "int8.onnx", ids)
    np.testing.assert_allclose(y, last_rows @ normal(width, 8), atol=1)
    assert (tmp_path / "int8.onnx.data").stat().st_size > 2**31
    assert [file.stat().st_mtime_ns for file in (path, weights)] == before
    (tmp_path / "int8.onnx.data").unlink()  # pytest keeps the folders of its last runs.
