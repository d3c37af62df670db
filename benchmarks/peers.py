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

# NNCF rounds before these, and not again after them.
_KEEPS_GRID = ("Flatten", "Gather", "MaxPool", "Pad", "Reshape", "Slice", "Squeeze", "Transpose")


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


def peer_path(cache: Path, model: str, peer: str) -> Path:
    """Where a peer's quantized model is kept."""
    return cache / f"{model}.{peer}.onnx"


def multiply_adds(path: Path, feed: Feed) -> dict[str, float]:
    """The work of each node with weights, in one run of the float model."""
    model = onnx.load(path)
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    layers = [
        node
        for node in model.graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in shapes
    ]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in layers)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    work = {}
    for node, result in zip(layers, session.run(None, feed), strict=True):
        channels = result.shape[1 if node.op_type == "Conv" else -1]
        work[node.name] = float(result.size / channels * np.prod(shapes[node.input[1]]))
    return work


def integer_share(path: Path, work: dict[str, float]) -> float:
    """The share of that work whose two factors a peer's Q/DQ model rounds."""
    nodes = onnx.load(path).graph.node
    producers = {output: node for node in nodes for output in node.output}

    def rounded(name: str) -> bool:
        node = producers.get(name)
        if node is not None and node.op_type in _KEEPS_GRID:
            return rounded(node.input[0])
        return node is not None and node.op_type == "DequantizeLinear"

    integer = (node.name for node in nodes if all(map(rounded, node.input[:2])))
    return sum(work.get(name, 0) for name in integer) / sum(work.values())
