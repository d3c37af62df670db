"""Tiny models and data, under the names that the pages use."""

import numpy as np
import onnx
from PIL import Image

import calib
from tests.graphs import parse

# The class of an image is its brightest colour, so INT8 passes any sensible gate.
CLASSIFIER = """
(float[N, 3, 224, 224] x) => (float[N, 3] scores) {
    [stem] patches = Conv<strides = [32, 32]>(x, kernel, bias)
    active = Relu(patches)
    [mix] mixed = Conv(active, mixer, bias)
    features = Relu(mixed)
    pooled = GlobalAveragePool(features)
    flat = Flatten(pooled)
    [head] scores = Gemm(flat, votes)
}
"""
SWEEP = """
models = ["model.onnx"]
calibration_data = "images/calibration"
data = "images/evaluation"
timed = false
"""
IMAGES = 18


def classifier():
    colours = np.tile(np.eye(3, dtype=np.float32), (4, 1))
    loudness = np.repeat(np.float32([1, 2, 4, 8]), 3)[:, None]  # For equalization to even out.
    model = parse(
        CLASSIFIER,
        kernel=np.tile((colours * loudness)[:, :, None, None], (1, 1, 3, 3)) / 9,
        mixer=(np.eye(12, dtype=np.float32) / loudness)[:, :, None, None],
        bias=np.full(12, 0.1, np.float32),
        votes=colours,
    )
    flatten, head = model.graph.node[-2:]
    flatten.output[0] = head.input[0] = "/head/Flatten_output_0"  # As torch names tensors.
    return model


def write_images(folder, seed):
    pixels = np.random.default_rng(seed).integers(0, 128, (IMAGES, 8, 8, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        label = index % 3
        image[..., label] += 127
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{index}.png")


def write_files(folder):
    for name in ("model.onnx", "resnet18.onnx", "vit.onnx"):
        onnx.save(classifier(), folder / name)
    write_images(folder / "images/calibration", seed=0)
    write_images(folder / "images/evaluation", seed=1)
    np.save(folder / "x.npy", next(iter(calib.image_folder(folder / "images/evaluation")))[0])
    (folder / "sweep.toml").write_text(SWEEP)
    calibration = calib.calibrate(folder / "model.onnx", folder / "images/calibration")
    calibration.save(folder / "model.calib")


def names():
    """What every page may take for granted, in a folder that has those files."""
    data = calib.image_folder("images/calibration")
    eval_data = calib.image_folder("images/evaluation")
    return {
        "calib": calib,
        "np": np,
        "model": "model.onnx",
        "data": data,
        "loader": data,
        "eval_data": eval_data,
        "eval_loader": eval_data,
        "inputs": next(iter(data)),
        "calibration": calib.Calibration.load("model.calib"),
    }
