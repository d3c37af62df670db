import onnx

import calib
from tests.graphs import normal, small_resnet
from tests.refine.models import uneven_transformer


def test_a_calibration_goes_out_as_a_cache_and_comes_back(cli, folder):
    assert cli("cache export model.calib -o trt.cache --tensorrt-version 10.3.0").status == 0
    shown = cli("cache show trt.cache").out.splitlines()
    assert shown[0] == "TensorRT 100300, EntropyCalibration2, 6 tensors"
    assert shown[1].split() == ["0.00787401572", "x"]

    cache = folder / "trt.cache"
    cache.write_text(cache.read_text().replace("pooled", "renamed"))
    imported = cli("cache import model.onnx trt.cache -o back.calib")
    assert "none for 1 tensor:\n  pooled\n" in imported.out
    before, after = (calib.Calibration.load(name) for name in ("model.calib", "back.calib"))
    assert after.qparams("flat", "symmetric") == before.qparams("flat", "symmetric")
    compare = "compare model.onnx --calibration back.calib --data x.npy --backend onnxruntime"
    assert cli(f"{compare} --iterations 1").status == 0


def test_bad_input_is_status_2_and_loses_nothing(cli, folder):
    before = (folder / "model.calib").read_bytes()
    for command, message in [
        ("cache export model.calib -o model.calib --tensorrt-version 10.3", "also an input"),
        ("cache export model.calib -o out --tensorrt-version ten", "looks like 10.3.0"),
        ("cache import model.onnx x.npy -o model.calib", "TensorRT cache"),
    ]:
        result = cli(command)
        assert (result.status, message in result.err) == (2, True)
    assert (folder / "model.calib").read_bytes() == before


def test_rescaled_scales_go_out_with_their_model(cli, folder):
    onnx.save(uneven_transformer(), "uneven.onnx")
    calib.calibrate("uneven.onnx", normal(16, 6, 32)).save("uneven.calib")
    export = "cache export uneven.calib --tensorrt-version 10.3"
    for options, message in [
        ("-o out", "Add --model MODEL, which writes out.onnx"),
        ("-o out --model model.onnx", "another model"),
        ("-o uneven --model uneven.onnx", "also an input"),
    ]:
        result = cli(f"{export} {options}")
        assert (result.status, message in result.err) == (2, True)
    assert not list(folder.glob("out*"))

    assert "Wrote out.onnx" in cli(f"{export} -o out --model uneven.onnx").out
    tensors = {node.output[0] for node in onnx.load("out.onnx").graph.node}
    assert "second_smoothed" in tensors & calib.tensorrt.read_cache("out").scales.keys()


def test_an_excluded_layers_input_is_kept_out_of_the_cache(cli, folder):
    onnx.save(small_resnet(), "resnet.onnx")
    calibration = calib.calibrate(
        "resnet.onnx", normal(4, 3, 12, 12), exclude="inner", refine="none"
    )
    calibration.save("resnet.calib")
    assert cli("cache export resnet.calib -o out --tensorrt-version 8.6").status == 0
    assert calibration.ranges.keys() - calib.tensorrt.read_cache("out").scales.keys() == {"c", "d"}


def test_a_tensors_name_cannot_act_on_the_terminal(cli, folder):
    lines = ["TRT-100300-EntropyCalibration2", *(f"t{n}: 3c010204" for n in range(20))]
    (folder / "trt.cache").write_text("\n".join([*lines, "\x1b]0;title: 3c010204\n"]))
    assert cli("cache show trt.cache").out.endswith(" \\x1b]0;title\n")


def test_another_models_cache_is_status_2(cli, folder):
    (folder / "trt.cache").write_text("TRT-8601-MinMaxCalibration\nx: 3c010204\nh: 3c010204\n")
    result = cli("cache import model.onnx trt.cache -o back.calib")
    assert (result.status, "1 of the model's 6 tensors (17%)" in result.err) == (2, True)
    assert not (folder / "back.calib").exists()
