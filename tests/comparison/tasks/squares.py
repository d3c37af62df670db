"""Photos of coloured squares with their labels, and a detector and a segmenter that find them."""

import json
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from tests.graphs import normal, parse

SIDE = 64  # Of the models' input. Letterboxed, a square of a photo fills one of 4 x 4 cells.
DETECTOR = """
(float[N, 3, 64, 64] x) => (float[N, 7, 16] output0) {
    logits = Conv<strides = [16, 16]>(x, colours, bias)
    scores = Sigmoid(logits)
    shifts = Conv<strides = [16, 16]>(x, wobble)
    boxes = Add(shifts, anchors)
    cells = Concat<axis = 1>(boxes, scores)
    shape = Constant<value_ints = [0, 7, 16]>()
    output0 = Reshape(cells, shape)
}
"""
SEGMENTER = """
(float[N, 3, 64, 64] x) => (float[N, 4, 32, 32] logits) {
    logits = Conv<strides = [2, 2]>(x, colours, bias)
}
"""
_PURITY = np.float32(1.5 * np.eye(3) - 0.5)[:, :, None, None]  # Grey gives 0.


def write_models(folder):
    centres = np.meshgrid(*[np.arange(8, SIDE, 16)] * 2)
    detector = parse(
        DETECTOR,
        colours=np.tile(_PURITY, (1, 1, 16, 16)) * 10 / 256,
        bias=np.full(3, -4, np.float32),
        wobble=normal(4, 3, 16, 16, scale=0.005),
        anchors=np.float32([*centres, *np.full((2, 4, 4), 16)]),
    )
    segmenter = parse(
        SEGMENTER,
        colours=np.tile(np.concatenate([0 * _PURITY[:1], _PURITY]), (1, 1, 2, 2)),
        bias=np.float32([1, -1, -1, -1]),
    )
    onnx.save(detector, Path(folder, "detector.onnx"))
    onnx.save(segmenter, Path(folder, "segmenter.onnx"))


def write_photos(folder, count=8):
    """`photos`, with `instances.json`, YOLO's files in `yolo`, and `masks`."""
    folder, random = Path(folder), np.random.default_rng(0)
    for name in ("photos", "yolo", "masks"):
        (folder / name).mkdir()
    coco = {"images": [], "annotations": [], "categories": []}
    coco["categories"] = [
        {"id": 5 * i + 2, "name": x} for i, x in enumerate(["red", "green", "blue"])
    ]
    for image in range(count):
        mask, lines = np.zeros((64, 128), np.uint8), []
        for cell in random.permutation(8)[: image % 4].tolist():
            top, left, kind = cell // 4 * 32, cell % 4 * 32, int(random.integers(3))
            mask[top : top + 32, left : left + 32] = kind + 1
            lines.append(f"{kind} {(left + 16) / 128} {(top + 16) / 64} 0.25 0.5\n")
            box = {"image_id": image, "category_id": 5 * kind + 2, "bbox": [left, top, 32, 32]}
            coco["annotations"].append(box)
        pixels = 220 * np.eye(4)[mask][..., 1:] + random.integers(30, size=(64, 128, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"photos/{image}.png")
        Image.fromarray(mask).save(folder / f"masks/{image}.png")
        (folder / f"yolo/{image}.txt").write_text("".join(lines))
        coco["images"].append(
            {"id": image, "file_name": f"{image}.png", "width": 128, "height": 64}
        )
    (folder / "instances.json").write_text(json.dumps(coco))
