"""The files that `tokens` times: each runtime's own quantizer's, and calib's. They are cached."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import calib
from benchmarks import fresh
from benchmarks.generation import input_shapes, prompt_feed
from calib.backends.export import export
from calib.backends.openvino import import_openvino
from calib.graph.storage import write_onnx

DECODERS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
FORMATS = {8: "w8a8-dynamic", 4: "w4a8"}
TVM = "TVM, calib"
_BLOCK = 32
_INT8_INPUTS = 4  # The `accuracy_level` at which MatMulNBits multiplies integers.


def prepared(name: str, bits: int, texts: list[str], cache: Path) -> Iterator[tuple[str, Path]]:
    """Each contestant's name and file. What is missing is made, in a process of its own."""
    folder = cache / f"{name}-tokens"
    folder.mkdir(parents=True, exist_ok=True)

    def made(file: str, make: Callable[..., None], *arguments: Any) -> Path:
        if not (folder / file).exists():
            fresh.cost(partial(make, *arguments, folder / file))
        return folder / file

    source = made("float.onnx", export_float, DECODERS[name])
    calibration = made(f"{bits}.calib", _calibrate, DECODERS[name], source, texts, FORMATS[bits])
    ours = partial(_quantize, source, calibration)
    yield TVM, made(f"calib-{bits}.so", ours, "tvm")
    yield "ONNX Runtime, calib", made(f"calib-{bits}.onnx", ours, "onnxruntime")
    plain = made("products.onnx", as_plain_products, source)
    own = _onnxruntime_8 if bits == 8 else _onnxruntime_4
    yield "ONNX Runtime, its own", made(f"own-{bits}.onnx", own, plain)
    yield "OpenVINO, calib", made(f"calib-{bits}.xml", ours, "openvino")
    converted = made("float.xml", _convert, plain, calibration)
    yield "OpenVINO, NNCF's weights", made(f"nncf-{bits}.xml", _nncf_weights, converted, bits)
    if bits == 8:
        yield "OpenVINO, NNCF's static", made("nncf-static.xml", _nncf_static, converted)


def export_float(model: str, output: Path) -> None:
    from calib.huggingface import load

    write_onnx(load(model).graph("model").onnx, output)


def _calibrate(model: str, source: Path, texts: list[str], format: str, output: Path) -> None:
    from transformers import AutoTokenizer

    graph, tokenize = calib.load_model(source), AutoTokenizer.from_pretrained(model)
    shapes = {spec.name: spec.shape for spec in graph.inputs}
    feeds = [prompt_feed(shapes, tokenize(text, return_tensors="np").input_ids) for text in texts]
    calib.calibrate(graph, feeds, formats=format).save(output)


def _quantize(source: Path, calibration: Path, backend: str, output: Path) -> None:
    calib.quantize(source, calib.Calibration.load(calibration), backend).save(output)


def as_plain_products(source: Path, output: Path) -> None:
    """The peers pass over a Gemm, and over a tied output layer behind its Transpose."""
    model = onnx.load(source)
    tensors = {each.name: each for each in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Transpose" and node.input[0] in tensors:
            array = onnx.numpy_helper.to_array(tensors[node.input[0]]).transpose(settings["perm"])
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, node.output[0]))
        elif node.op_type == "Gemm" and not settings.get("transB"):
            product = f"{node.name}/product"
            nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], node.name))
            nodes.append(onnx.helper.make_node("Add", [product, node.input[2]], node.output))
        else:
            nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, output)


def _onnxruntime_8(source: Path, output: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    # By default it would take ONNX's Attention for its own, and write an invalid graph.
    quantize_dynamic(source, output, ["MatMul", "Gather"], per_channel=True)


def _onnxruntime_4(source: Path, output: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)
    quantizer = MatMulNBitsQuantizer(
        onnx.load(source), block_size=_BLOCK, is_symmetric=True, accuracy_level=_INT8_INPUTS
    )
    quantizer.process()
    onnx.save(quantizer.model.model, output)


def _convert(source: Path, calibration: Path, output: Path) -> None:
    """In float, by calib's conversion, so that NNCF's models get OpenVINO's fused attention too."""
    backend, settled = calib.backend("openvino"), calib.Calibration.load(calibration)
    program = export(
        backend, calib.load_model(source), settled, output.parent, precision="fp32"
    ).program
    backend.save(program, output)
    program.graph.unlink()


def _nncf_weights(source: Path, bits: int, output: Path) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    four = {"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": _BLOCK, "all_layers": True}
    model = import_openvino().Core().read_model(source)
    import_openvino().save_model(
        nncf.compress_weights(model, **four if bits == 4 else {}), output, False
    )


def _nncf_static(source: Path, output: Path) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    model = import_openvino().Core().read_model(source)
    # Speed does not depend on how good the scales are.
    feed = prompt_feed(input_shapes(model), np.arange(32)[None])
    kind = nncf.ModelType.TRANSFORMER
    quantized = nncf.quantize(model, nncf.Dataset([feed]), model_type=kind, subset_size=1)
    import_openvino().save_model(quantized, output, False)
