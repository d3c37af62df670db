"""The other quantizers, each at its default and at its best settings."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

Feed = dict[str, np.ndarray]
Quantizer = Callable[[Path, list[Feed], Path], None]  # From a model and its data to a file.


class _Reader:
    """ONNX Runtime's data reader, with the two methods that its strided mode needs."""

    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = feeds
        self._rest: Iterator[Feed] = iter(feeds)

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._rest = iter(self._feeds[start_index:end_index])

    def get_next(self) -> Feed | None:
        return next(self._rest, None)


def _onnxruntime(
    model: Path, feeds: list[Feed], output: Path, method: str = "MinMax", **options: Any
) -> None:
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    quantization.quantize_static(
        model,
        output,
        _Reader(feeds),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        **options,
    )


def _nncf(model: Path, feeds: list[Feed], output: Path, transformer: bool) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    quantized = nncf.quantize(
        onnx.load(model),
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )
    onnx.save(quantized, output)


def peers(transformer: bool) -> dict[str, Quantizer]:
    """The peer settings for one kind of model, by name."""
    quantizers: dict[str, Quantizer] = {"ort-min-max": _onnxruntime}
    if transformer:
        quantizers["ort-matmul-only"] = partial(_onnxruntime, op_types_to_quantize=["MatMul"])
    else:
        # Without a stride it holds every activation of every batch at once.
        strided = {"CalibStridedMinMax": 1}
        quantizers["ort-percentile"] = partial(
            _onnxruntime, method="Percentile", extra_options=strided
        )
    return quantizers | {"nncf": partial(_nncf, transformer=transformer)}


def with_exact_sums(path: Path, threads: int) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """A peer's model on ONNX Runtime's slower kernel, whose sums do not overflow without VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
