"""Published networks, from calibration to outputs on ONNX Runtime and TVM."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import calib
from calib.graph import torch_export
from calib.graph.model import load_module
from calib.signature import TensorSpec
from tests.graphs import normal, run, sqnr

pytestmark = pytest.mark.slow

BACKENDS = ("onnxruntime", "tvm")
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
PERSON = 1  # Among COCO's classes.
SENTENCES = [
    "A man is playing the guitar on a small stage.",
    "The central bank left interest rates unchanged, despite a year of rising prices.",
    "Rain again.",
    "How do I reset my password?",
    "Whisk the eggs with the sugar, then fold in the flour and bake for twenty minutes.",
    "Our train was late.",
    "The telescope found water in the atmosphere of a distant planet.",
    "She scored twice in the second half.",
    "Two cats are asleep on the sofa.",
    "Please send the invoice by Friday.",
]


def outputs_by_backend(model, calibration_batches, batches):
    """Each backend's name, with its outputs for each of `batches`."""
    calibration = calib.calibrate(model, calibration_batches, refine="none")
    shapes = {spec.name: array.shape for spec, array in zip(model.inputs, batches[0], strict=True)}
    for backend in BACKENDS:
        quantized = calib.quantize(model, calibration, backend, shapes=shapes)
        assert quantized.integer_share > 0.99, quantized.float_ops
        with quantized.open(threads=1) as runner:
            yield backend, [runner(batch) for batch in batches]


def drop_repeated_layers(graph):
    """Keep two layers of each dense block. The rest differ only in width, and each needs a kernel.

    In place of such a layer's features, those of the layer before are joined once more.
    """
    before, place = None, 0
    for join in (node for node in graph.node if node.op_type == "Concat"):
        place = place + 1 if before and join.input[0] == before.output[0] else 0
        if place >= 2:
            join.input[1] = before.input[1]
        before = join


def light_network(name):
    """The files hold one number for all weights, which would give every class the same score."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        # The hidden layers of the older classifiers would hold up to 100 million weights.
        [weight], shape = node.output, [256 if n == 4096 else n for n in arrays[node.input[0]]]
        values = random.random(shape, np.float32)
        if len(shape) == 1:
            reader = next(each for each in graph.node if weight in each.input)
            is_bias = reader.op_type in ("Conv", "Gemm") or weight in reader.input[2:4]
            values = (values - 0.5) / 10 if is_bias else values / 2 + 0.75
        else:
            values = (values - 0.5) * np.float32((24 * shape[0] / values.size) ** 0.5)
        graph.node.remove(node)
        graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
    if name == "densenet121":
        drop_repeated_layers(graph)
    model.ir_version = 4  # Before 4, weights had to be inputs.
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"  # Untrained logits would saturate it.
    return model


@pytest.mark.parametrize(
    "name",
    [
        "bvlc_alexnet",
        "densenet121",
        "inception_v1",
        "inception_v2",
        "resnet50",
        "shufflenet",
        "squeezenet",
        "vgg19",
        "zfnet512",
    ],
)
def test_the_light_networks_of_the_onnx_package(name):
    source = light_network(name)
    *seen, unseen = ([normal(1, 3, 224, 224, seed=seed)] for seed in range(3))
    [wanted] = run(source, *unseen)
    for backend, [[got]] in outputs_by_backend(calib.load_model(source), seen, [unseen]):
        assert sqnr(wanted, got) > 20, backend


def test_minilm_embeds_sentences_of_any_number_and_length():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()

    def tokens(sentences):
        rows = [(e.ids, e.attention_mask, e.type_ids) for e in tokenizer.encode_batch(sentences)]
        return list(np.array(rows, np.int64).swapaxes(0, 1))

    def embed(states, mask):
        sums = (states * mask[..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    seen = [tokens(SENTENCES[:3]), tokens(SENTENCES[3:6])]
    unseen = [tokens(SENTENCES[6:9]), tokens(SENTENCES[9:])]
    for backend, outputs in outputs_by_backend(calib.load_model(path), seen, unseen):
        for batch, [got] in zip(unseen, outputs, strict=True):
            [wanted], mask = run(path, *batch), batch[1]
            cosines = (embed(wanted, mask) * embed(got, mask)).sum(1)
            assert cosines.min() > 0.97, backend


def portrait(height, width, mirrored=False):
    """A photograph as DETR takes it, with a mask that says that no pixel is padding."""
    from matplotlib.cbook import get_sample_data

    image = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    pixels = np.asarray(image.resize((width, height)))[:, :: -1 if mirrored else 1] / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {
        "pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32),
        "pixel_mask": np.ones((1, height, width), np.int64),
    }


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_detr_finds_the_person_in_an_image_of_a_new_size(exporter, monkeypatch):
    import torch
    from transformers import DetrForObjectDetection

    # Neither exporter may stand in for the other.
    chosen = getattr(torch_export, f"_with_{exporter}")
    for name in ("_with_dynamo", "_with_torchscript"):
        monkeypatch.setattr(torch_export, name, chosen)
    module = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    del module.model.decoder.layers[2:]  # They are alike, and each was trained to give the answer.
    seen, unseen = [portrait(160, 128), portrait(192, 160)], portrait(176, 144, mirrored=True)
    free = [
        TensorSpec("pixel_values", np.dtype("float32"), ("?", 3, "?", "?")),
        TensorSpec("pixel_mask", np.dtype("int64"), ("?", "?", "?")),
    ]
    with torch.no_grad():
        wanted = module(**{name: torch.from_numpy(array) for name, array in unseen.items()})
    query = int(wanted.logits[0].softmax(-1)[:, PERSON].argmax())
    model = load_module(module, free, seen[0])
    for backend, [[logits, boxes, *_]] in outputs_by_backend(model, seen, [list(unseen.values())]):
        assert sqnr(wanted.logits.numpy(), logits) > 20, backend
        assert logits[0, query].argmax() == PERSON, backend
        np.testing.assert_allclose(boxes[0, query], wanted.pred_boxes[0, query], atol=0.05)
