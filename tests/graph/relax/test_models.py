"""Whole modules, as front ends and users make them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.relax.frontend import detach_params
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.torch import from_exported_program, from_fx
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import calib
from tests.graph.relax.modules import classifier, module_of, nn, op, outputs_of, weights
from tests.graphs import normal, parse, run, small_resnet, sqnr

IMAGES = normal(8, 3, 8, 8)


def operators(source):
    return [node.op_type for node in calib.load_model(source).onnx.graph]


def test_layers_and_tensors_have_the_names_of_the_modules_variables():
    module = classifier()
    text = tvm.ir.save_json(module)

    calibration = calib.calibrate(module, IMAGES, exclude="head")
    quantized = calib.quantize(module, calibration)

    assert tvm.ir.save_json(module) == text
    assert [(x.name, x.shape) for x in calibration.inputs] == [("image", ("n", 3, 8, 8))]
    assert {"image", "features", "pooled", "scores"} <= set(calibration.ranges)
    assert calibration.excluded == ("head",)
    assert "stem" not in quantized.float_ops
    with quantized.open() as runner:
        assert sqnr(*outputs_of(module, IMAGES), *runner([IMAGES])) > 30


def test_a_saved_calibration_fits_the_module_that_another_process_makes(tmp_path):
    code = (
        "import sys; sys.modules['torch'] = None  # TVM would import it, which takes seconds.\n"
        "import calib; from tests.graph.relax.modules import classifier, normal\n"
        "calib.calibrate(classifier(), normal(8, 3, 8, 8)).save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.calib"], check=True)

    calibration = calib.Calibration.load(tmp_path / "model.calib")
    assert calib.quantize(classifier(), calibration).integer_share == 1
    with pytest.raises(calib.CalibrationError, match="Relax module have changed"):
        calib.quantize(classifier(pack=lambda scores, features: features), calibration)


@pytest.mark.parametrize("keep", [False, True])
def test_the_onnx_front_end_leads_back_to_the_same_layers(keep):
    source = small_resnet()
    x = normal(3, *calib.load_model(source).inputs[0].shape[1:])
    module = from_onnx(source, keep_params_in_input=keep)

    np.testing.assert_allclose(*outputs_of(module, x), *run(source, x), atol=1e-5)
    assert operators(module) == [each.replace("Flatten", "Reshape") for each in operators(source)]


@pytest.mark.parametrize(
    "step",
    [
        "Pad(x, pads, filling)",
        *(f'Pad<mode = "{mode}">(x, pads)' for mode in ("reflect", "edge")),
        'Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, kernel)',
        "Tile(x, repeats)",
        'Einsum<equation = "abcd,de->aeb">(x, matrix)',
    ],
)
def test_what_the_onnx_front_end_lowers_at_once_is_recognised(step):
    source = parse(
        f"(float[2, 3, 8, 8] x) => (float[] y) {{ y = {step} }}",
        pads=np.int64([0, 0, 3, 0, 0, 0, 1, 2]),
        filling=np.array(1.5, np.float32),
        kernel=normal(2, 3, 3, 3),
        repeats=np.int64([1, 2, 1, 3]),
        matrix=normal(8, 2),
    )
    source.graph.output[0].type.tensor_type.ClearField("shape")

    got = outputs_of(from_onnx(source), IMAGES[:2])

    np.testing.assert_allclose(*got, *run(source, IMAGES[:2]), atol=1e-4)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = torch.nn.Embedding(20, 8), torch.nn.LayerNorm(8)
        self.project, self.head = torch.nn.Linear(8, 24), torch.nn.Linear(8, 3)

    def forward(self, ids):
        parts = self.project(self.norm(self.embed(ids))).unflatten(2, (3, 2, 4))
        mixed = torch.nn.functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
        return self.head(torch.nn.functional.gelu(mixed.transpose(1, 2).flatten(2)))[:, 0]


@pytest.fixture(scope="module")
def encoder():
    model, ids = Encoder().eval(), torch.zeros(2, 5, dtype=torch.int64)
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (ids,), dynamic_shapes=[free])
    return model, from_exported_program(program, keep_params_as_input=True)


def test_a_transformer_keeps_its_free_axes_and_its_attention(encoder):
    model, module = encoder
    ids = np.arange(21).reshape(3, 7) % 20

    got = outputs_of(module, ids)

    np.testing.assert_allclose(*got, model(torch.tensor(ids)).detach(), atol=1e-5)
    assert "MatMul Softmax IsNaN Where MatMul" in " ".join(operators(module))


def test_weights_may_be_attached_detached_listed_or_named(encoder):
    _, module = encoder
    detached, params = detach_params(module)
    names = [each.name for each in module["main"].params[1:]]
    named = {name: x.numpy() for name, x in zip(names, params["main"], strict=True)}

    forms = [module, (detached, params), (detached, params["main"]), (detached, named)]

    assert len({calib.load_model(each).fingerprint for each in forms}) == 1
    for source, message in [
        (detached, "no value for its weight 'p_embed_weight'"),
        ((detached, params["main"][1:]), "params has 6 tensors, but .* takes 7"),
        ((detached, params["main"][::-1]), "the weight 'p_embed_weight' is .* float32.3."),
        ((detached, {"other": 1}), "no parameter 'other'"),
    ]:
        with pytest.raises(calib.ModelError, match=message):
            calib.load_model(source)


def test_batch_norm_from_fx_is_folded_as_in_eval_mode():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    model(torch.tensor(IMAGES) * 9 + 4)
    module = from_fx(torch.fx.symbolic_trace(model.eval()), [(IMAGES.shape, "float32")])

    wanted = model(torch.tensor(IMAGES)).detach()

    np.testing.assert_allclose(*outputs_of(module, IMAGES), wanted, atol=1e-5)
    assert operators(module) == ["Conv"]


@I.ir_module
class Scripted:
    @R.function(private=True)
    def block(x: R.Tensor(("n", 4), "float32"), w: R.Tensor((4, 4), "float32")):
        dense = R.matmul(x, w)
        return dense, R.nn.relu(dense)

    @R.function
    def forward(x: R.Tensor(dtype="float32", ndim=2), w: R.Tensor((4, 4), "float32")):
        n = T.int64()
        rows = R.match_cast(x, R.Tensor((n, 4), "float32"))
        first = Scripted.block(rows, w)
        second = Scripted.block(R.concat([first[1], rows]), w)
        return second[0], (x, first[0])


def test_calls_are_inlined_in_a_function_of_another_name():
    x, w = normal(3, 4), normal(4, 4, seed=1)

    got = outputs_of((Scripted, [w]), x)

    wanted = [np.concatenate([np.maximum(x @ w, 0), x]) @ w, x, x @ w]
    for pair in zip(got, wanted, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    graph = calib.load_model((Scripted, [w])).onnx.graph
    assert [x.name for x in graph if x.op_type == "MatMul"] == ["first/dense", "second/dense"]


@I.ir_module
class Branching:
    @R.function
    def main(x: R.Tensor((2,), "float32"), flag: R.Tensor((), "bool")):
        if flag:  # noqa: SIM108
            y = R.exp(x)
        else:
            y = x
        return y


def one_step(step):
    return module_of(lambda emit, x: emit(step(x), "y"), "forward", x=(2, 4, 4, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Branching, "function 'main': at 'y', if is control flow"),
        (lambda: one_step(op.cumprod), "function 'forward': at 'y', relax.cumprod is not among"),
        (
            lambda: relax.transform.LegalizeOps()(one_step(nn.relu)),
            "function 'forward': at 'y', relax.call_tir runs the TIR function 'relu'",
        ),
        (
            lambda: relax.transform.LegalizeOps()(
                one_step(lambda x: nn.pad(x, [1] * 8, "reflect"))
            ),
            "relax.call_tir runs the TIR function 'reflect_pad'",
        ),
        (
            lambda: one_step(lambda x: op.quantize(x, weights(), relax.const(0, "int8"))),
            "function 'forward' is already quantized .it has a relax.quantize",
        ),
        (
            lambda: one_step(lambda x: nn.avg_pool2d(x, 2, dilation=2)),
            "relax.nn.avg_pool2d is dilated",
        ),
        (lambda: one_step(op.shape_of), "'forward' must return tensors"),
        (
            lambda: tvm.IRModule(
                {x: one_step(op.exp)["forward"].with_attr("global_symbol", x) for x in "ab"}
            ),
            "one named 'main'; it has 'a', 'b'",
        ),
    ],
)
def test_a_refusal_names_the_function_and_the_operator(make, message):
    with pytest.raises(calib.ModelError, match=message):
        calib.calibrate(make(), IMAGES)
