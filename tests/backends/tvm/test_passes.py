"""Each pass from module to module. What it leaves must compute the same under TVM's own build."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import calib
from tests.backends.tvm.graphs import calls, kernels, operators, values
from tests.backends.tvm.modules import (
    assert_same,
    by_calib,
    by_tvm,
    int8_weights,
    module_of,
    rounded,
    weights,
)
from tests.graphs import normal

IMAGE = normal(1, 3, 6, 6)


def network(x):
    x = op.nn.conv2d(rounded(x, zero_point=-8, dtype="int8"), int8_weights(4, 3, 1, 1))
    x = op.nn.max_pool2d(rounded(op.nn.relu(x + weights(4, 1, 1))), 2, 2)
    return [op.nn.conv2d(rounded(x), int8_weights(4, 4, 1, 1)) + x]


@pytest.fixture(scope="module")
def stages():
    """The network before the passes, and after each by name."""
    module = module_of(network, IMAGE)
    found = {"before": module}
    for step in calib.relax.pipeline():
        module = found[step.info.name] = step(module)
    return found


@pytest.fixture(scope="module")
def expected(stages):
    return by_tvm(stages["before"], IMAGE)


def groups(module):
    callees = (each.op for each in values(module) if isinstance(each, relax.Call))
    return [each.name_hint for each in callees if isinstance(each, tvm.ir.GlobalVar)]


def test_canonicalize_pools_the_integers_and_makes_them_unsigned(stages):
    module = stages["Canonicalize"]
    assert [type(block) for block in module["main"].body.blocks] == [relax.DataflowBlock]
    made = [each for each in values(module) if isinstance(each, relax.Call)]
    in_bytes = [call.op.name for call in made if str(call.ty.dtype) == "uint8"]
    assert in_bytes == ["relax.quantize", "relax.quantize", "relax.nn.max_pool2d"]


def test_fuse_quantized_moves_each_layer_into_a_function_of_plain_operators(stages):
    module = stages["FuseQuantized"]
    assert operators(module) == ["quantize", "group", "nn.max_pool2d", "group"]
    convolution = ["dequantize", "dequantize", "nn.conv2d"]
    assert [operators(module, name) for name in groups(module)] == [
        [*convolution, "add", "nn.relu", "quantize"],
        [*convolution, "dequantize", "add"],
    ]


def test_plan_layout_keeps_the_channels_last_from_one_layer_to_the_next(stages):
    module = stages["PlanLayout"]
    shapes = [tuple(module[name].params[0].ty.shape.values) for name in groups(module)]
    assert shapes == [(1, 6, 6, 3), (1, 3, 3, 4)]
    assert operators(module).count("store") == 3  # The input, the pooling and the output.


def test_lower_to_kernels_leaves_no_function_but_main(stages):
    module = stages["LowerToKernels"]
    assert sum(isinstance(each, relax.Function) for each in module.functions.values()) == 1
    assert operators(module).count("layer_int") == 2
    assert "nn.max_pool2d" in operators(module)


def test_schedule_loops_fuses_as_far_as_each_store(stages):
    bytes_, floats = (None, "uint8"), (None, "float32")
    wanted = [bytes_, ("int8", "uint8"), bytes_, ("int8", "float32"), floats]
    assert calls(stages["ScheduleLoops"]) == wanted


@pytest.mark.parametrize("name", ["Canonicalize", "FuseQuantized", "PlanLayout", "LowerToKernels"])
def test_the_module_runs_after_each_pass(stages, expected, name):
    relax.analysis.well_formed(stages[name])
    assert_same(by_tvm(stages[name], IMAGE), expected)


@pytest.mark.parametrize("name", ["FuseQuantized", "PlanLayout", "LowerToKernels", "ScheduleLoops"])
def test_the_pipeline_finishes_what_it_has_begun(stages, name):
    again = tvm.transform.Sequential(calib.relax.pipeline())(stages[name])
    assert calls(again) == calls(stages["ScheduleLoops"])


def test_passes_may_be_left_out(stages, expected):
    passes = [calib.relax.Canonicalize(), calib.relax.FuseQuantized(), calib.relax.LowerToKernels()]
    assert_same(by_calib(stages["before"], IMAGE, passes=passes), expected)


def test_a_group_that_a_pass_has_changed_beyond_its_kernel_is_still_computed(stages):
    module = stages["FuseQuantized"].clone()
    first = groups(module)[0]
    x = relax.dpl.wildcard()
    relu = relax.dpl.is_op("relax.nn.relu")(x)
    module[first] = relax.dpl.rewrite_call(relu, lambda _, got: op.abs(got[x]), module[first])
    passes = [calib.relax.PlanLayout(), calib.relax.LowerToKernels()]
    assert len(groups(tvm.transform.Sequential(passes)(module))) == 1
    assert_same(by_calib(module, IMAGE, passes=passes), by_tvm(module, IMAGE))


def test_weights_that_fold_constant_made_float_are_int8_again(stages, expected):
    folded = relax.transform.FoldConstant()(stages["Canonicalize"])
    assert len(operators(folded)) == len(operators(stages["Canonicalize"])) - 2
    assert kernels(folded) == ["int8", "int8"]
    assert_same(by_calib(folded, IMAGE), expected)


def conv(x):
    return op.nn.conv2d(rounded(x), int8_weights(4, 3, 1, 1))


def normalised(x):
    statistics = [weights(4, seed=seed) for seed in range(3)]
    variance = relax.const(np.float32([1, 2, 3, 4]))
    return op.nn.batch_norm(conv(x), *statistics, variance, axis=1, training=False)[0]


def channels_last(x):
    x, w = rounded(op.permute_dims(x, [0, 2, 3, 1])), int8_weights(2, 3, 3, 4, axis=3)
    return op.nn.conv2d(x, w, padding=[1, 0, 0, 2], data_layout="NHWC", kernel_layout="HWIO")


def number(value):
    return relax.const(value, "float32")


LAYERS = {
    "batch norm": (normalised, "int8"),
    "two bounds": (lambda x: op.minimum(op.maximum(number(-0.2), conv(x)), number(0.3)), "int8"),
    "bounds apart": (lambda x: op.clip(op.nn.relu(conv(x)), -2.0, -1.0), "int8"),
    "channels last": (channels_last, "int8"),
    "uint8 weights": (
        lambda x: op.matmul(rounded(x), int8_weights(6, 5, axis=1, dtype="uint8", zero_point=128)),
        "int8",
    ),
    "scales along the sum": (lambda x: op.matmul(rounded(x), int8_weights(6, 5)), "float32"),
    "16-bit input": (
        lambda x: op.matmul(rounded(x, 0.001, 0, "int16"), int8_weights(6, 5, axis=1)),
        "w8a16",
    ),
    "16 bits with a zero-point": (
        lambda x: op.matmul(rounded(x, 0.001, 9, "int16"), int8_weights(6, 5, axis=1)),
        "w8",
    ),
    "weights never rounded": (lambda x: op.matmul(rounded(x), weights(6, 5)), "float32"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_which_kernel_a_layer_gets(name):
    layer, kind = LAYERS[name]
    module = module_of(lambda x: [layer(x)], IMAGE)
    assert kernels(module) == [kind]
    fused = calib.relax.FuseQuantized()(calib.relax.Canonicalize()(module))
    assert operators(fused)[-1] == "group"


def test_all_those_layers_are_right_and_so_is_what_cannot_be_fused():
    def body(x):
        others = [weights(4, 1, 1) - conv(x), number(2) / op.clip(conv(x), 1.0, 3.0)]
        return [*(layer(x) for layer, _ in LAYERS.values()), *others]

    module = module_of(body, IMAGE)
    assert_same(by_calib(module, IMAGE), by_tvm(module, IMAGE))


def test_fusion_stops_at_a_store_even_beside_another_function_that_only_copies():
    def body(x):
        copied = relax.BlockBuilder.current().emit_te(tvm.topi.identity, x)
        return [op.nn.softmax(op.nn.softmax(copied))]

    module = tvm.transform.Sequential(calib.relax.pipeline())(module_of(body, IMAGE))
    assert operators(module).count("fused_softmax_store") == 2
