"""Which layers leave `w8a8` because a runtime would run them slower than in float."""

import pytest

import calib
from calib.plan.costs import layer_times, never_slower_than_float
from tests.graphs import normal, parse

SILU = "{0}_gate = Sigmoid({1})  {0} = Mul({1}, {0}_gate)"
RELU = "{0} = Relu({1})"


def block_plan(activation, backend="onnxruntime", side=64, **options):
    """An inverted residual block, and a wide convolution after it."""
    model = parse(
        f"""(float[1, 16, {side}, {side}] x) => (float[1, 64, ?, ?] y) {{
            [expand] a = Conv(x, w1)
            {activation.format("b", "a")}
            [depthwise] c = Conv<group = 96, pads = [1, 1, 1, 1]>(b, w2)
            {activation.format("d", "c")}
            [project] e = Conv(d, w3)
            {activation.format("f", "e")}
            [wide] y = Conv(f, w4)
        }}""",
        w1=(96, 16, 1, 1),
        w2=(96, 1, 3, 3),
        w3=(64, 96, 1, 1),
        w4=(64, 64, 3, 3),
    )
    calibration = calib.calibrate(model, normal(1, 16, side, side), refine="none", **options)
    return calibration.plan(model, backend)


def moved(plan):
    return {name: x for name, x in never_slower_than_float(plan).formats.items() if x != "w8a8"}


@pytest.fixture(scope="module")
def gated():
    return block_plan(SILU)


def test_thin_layers_between_float_operators_keep_only_their_8_bit_weights(gated):
    assert moved(gated) == dict.fromkeys(["expand", "depthwise", "project"], "w8")
    reason = never_slower_than_float(gated).layers["expand"].reason
    assert reason == "onnxruntime would run it slower in w8a8 than in float"


@pytest.mark.parametrize(
    ("activation", "options"),
    [(RELU, {}), (SILU, {"backend": "openvino"}), (SILU, {"backend": "tvm"}), (SILU, {"side": 12})],
)
def test_nothing_moves_where_converting_is_free_or_the_model_is_tiny(activation, options):
    assert moved(block_plan(activation, **options)) == {}


def test_a_format_that_was_asked_for_stays(gated):
    assert moved(gated.with_formats({"depthwise": "w8a8"})).keys() == {"expand", "project"}


def test_a_float_layer_does_not_take_its_integer_neighbours_along():
    assert moved(block_plan(RELU, exclude="expand")) == {"expand": "float"}


def test_a_stretch_leaves_as_a_whole_if_its_two_ends_cost_more_than_it_gains():
    formats = moved(block_plan(RELU, exclude="wide"))
    assert formats == {"expand": "w8", "depthwise": "w8", "project": "w8", "wide": "float"}


def test_leaving_a_stretch_of_integers_costs_what_the_neighbours_must_convert(gated):
    inside, alone = layer_times(block_plan(RELU))["depthwise"], layer_times(gated)["depthwise"]
    assert inside["w8a8"] == alone["w8"] == alone["float"]
    assert inside["w8"] == alone["w8a8"] > alone["float"]
