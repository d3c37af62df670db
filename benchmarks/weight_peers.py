"""The other quantizers' 4-bit weights, with every layer and table in blocks, as calib's are.

They are given the output layer apart from the embedding table. That makes their files larger than
calib's, and lets them fit each of the two by itself.
"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.generation import input_shapes, prompt_feed
from calib.backends.openvino import import_openvino
from calib.backends.openvino.conversion import convert

# From a float model, texts as rows of tokens and a block size, to a file.
Peer = Callable[[Path, list[np.ndarray], int, Path], None]


def _onnxruntime(
    source: Path, texts: list[np.ndarray], block: int, output: Path, symmetric: bool, whole: bool
) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)
    model = onnx.load(source)
    last = [node.name for node in model.graph.node if node.op_type == "MatMul"][-1]
    quantizer = MatMulNBitsQuantizer(
        model,
        nodes_to_exclude=[] if whole else [last],
        block_size=block,
        is_symmetric=symmetric,
        op_types_to_quantize=("MatMul", "Gather") if whole else ("MatMul",),
    )
    quantizer.process()
    onnx.save(quantizer.model.model, output)


def _nncf(source: Path, texts: list[np.ndarray], block: int, output: Path, **methods: bool) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    if not (converted := source.with_suffix(".xml")).exists():
        convert(source, converted, any_cpu=False)
    model = import_openvino().Core().read_model(converted)
    feeds = [prompt_feed(input_shapes(model), tokens[None]) for tokens in texts]
    compressed = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode.INT4_SYM,
        group_size=block,
        all_layers=True,
        dataset=nncf.Dataset(feeds),
        subset_size=len(feeds),
        **methods,
    )
    # Or OpenVINO would round the inputs of these layers too, which would count against NNCF.
    compressed.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    import_openvino().save_model(compressed, output, compress_to_fp16=False)


# By name: the kind of file, and what writes it.
PEERS: dict[str, tuple[str, Peer]] = {
    "ort": (".onnx", partial(_onnxruntime, symmetric=True, whole=True)),
    "ort-zero-points": (".onnx", partial(_onnxruntime, symmetric=False, whole=True)),
    # Its output layer and tables stay float, so its file is several times as large.
    "ort-inner-layers": (".onnx", partial(_onnxruntime, symmetric=True, whole=False)),
    "nncf-awq-scales": (".xml", partial(_nncf, awq=True, scale_estimation=True)),
    "nncf-gptq": (".xml", partial(_nncf, gptq=True)),
    "nncf-all": (".xml", partial(_nncf, awq=True, scale_estimation=True, gptq=True)),
}
