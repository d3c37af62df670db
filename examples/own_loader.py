"""Calibrate from a loader of your own: here, windows of a long recording, read as they are needed.

python examples/own_loader.py
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import calib

WINDOW = 256
TONES = np.array([10, 14, 18, 22])  # Cycles in a window.


class Windows(calib.BatchedDataLoader):
    """A recording, cut into windows. Calibration needs only `__iter__`."""

    batch_size = 32

    def __init__(self, path: Path, tones: np.ndarray) -> None:
        self.path = path
        self.tones = tones

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        with self.path.open("rb") as file:
            while (values := np.fromfile(file, np.int16, self.batch_size * WINDOW)).size:
                # One array for each of the model's inputs. calib converts it to the model's type.
                yield [values.reshape(-1, WINDOW) / 2**15]

    def labelled(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """With labels, `compare` reports accuracy as well."""
        for index, inputs in enumerate(self):
            yield inputs, self.tones[index * self.batch_size :][: self.batch_size]


def phases(cycles: np.ndarray) -> np.ndarray:
    return 2 * np.pi * cycles[:, None] * np.arange(WINDOW) / WINDOW


def record_tones(path: Path, windows: int, seed: int) -> Windows:
    """Write noisy tones as raw 16-bit audio."""
    random = np.random.default_rng(seed)
    tones = random.integers(len(TONES), size=windows)
    sound = np.sin(phases(TONES[tones]) + random.uniform(0, 2 * np.pi, (windows, 1)))
    (2000 * random.normal(sound, 2)).astype(np.int16).tofile(path)
    return Windows(path, tones)


def tone_detector() -> onnx.ModelProto:
    """Scores each tone by how strongly a window follows its sine and its cosine."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        detector (float[N, {WINDOW}] sound) => (float[N, {len(TONES)}] scores) {{
            responses = MatMul(sound, filters)
            strengths = Relu(responses)
            scores = MatMul(strengths, totals)
        }}""")
    filters = np.vstack([np.sin(phases(TONES) + turn * np.pi / 2) for turn in range(4)]).T
    totals = np.tile(np.eye(len(TONES)), (4, 1))
    for name, weight in {"filters": filters, "totals": totals}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), name))
    return model


def main() -> int:
    model = tone_detector()
    with tempfile.TemporaryDirectory() as folder:
        samples = record_tones(Path(folder, "calibration.raw"), windows=200, seed=0)
        held_out = record_tones(Path(folder, "evaluation.raw"), windows=500, seed=1)
        calibration = calib.calibrate(model, samples)
        report = calib.compare(model, calibration, held_out, backends=["onnxruntime"])
    print(report)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
