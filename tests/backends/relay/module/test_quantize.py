import tracemalloc

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule

import calib
from calib.backends.relay.library import host_target
from calib.backends.relay.module import expressions
from tests.backends.relay.module import networks
from tests.backends.relay.module.networks import SHAPE, images, layer_types, run, sqnr_db

pytestmark = [pytest.mark.slow, pytest.mark.relay_case]


def test_average_max_scales_end_up_in_the_module():
    mod, params = networks.plain()
    data = images(6)
    loader = calib.as_loader(data, batch_size=2)
    module, thresholds = calib.relay.quantize(mod, params, loader, calib.AverageMax())
    assert list(thresholds) == ["x", "nn.relu#0"]
    assert thresholds["x"] == pytest.approx(np.abs(data).reshape(3, -1).max(1).mean())
    wanted = [threshold / 127 for threshold in thresholds.values()]
    assert networks.input_scales(module) == pytest.approx(wanted, rel=1e-6)


def test_the_callers_module_is_unchanged():
    mod, params = networks.awkward()
    before, names = mod.astext(), list(params)
    calib.relay.quantize(mod, params, images(2))
    assert (mod.astext(), list(params)) == (before, names)


def test_two_inputs_stay_near_float():
    mod, params = networks.two_inputs()
    data = {"large": 100 * images(16, seed=2), "small": images(16)}
    module, thresholds = calib.relay.quantize(mod, params, data, "minmax")
    assert thresholds["large"] == pytest.approx(np.abs(data["large"]).max())
    assert thresholds["small"] == pytest.approx(np.abs(data["small"]).max())
    unseen = {"large": 100 * images(2, seed=3), "small": images(2, seed=4)}
    assert layer_types(module) == ["int32"] * 3
    assert 28 < sqnr_db(run(module, **unseen), run(mod, params, **unseen)) < 60


def test_every_layer_of_an_awkward_network_is_integer_and_accurate():
    mod, params = networks.awkward()
    module, thresholds = calib.relay.quantize(mod, params, images(32), "minmax")
    assert layer_types(module) == ["int32"] * 6
    assert "split#0[1]" in thresholds
    x = images(2, seed=5)
    assert sqnr_db(run(module, x=x), run(mod, params, x=x)) > 25


@pytest.mark.parametrize("options", [{}, {"dtype_input": "int8", "dtype_weight": "int8"}])
def test_the_module_does_not_overflow_in_relays_own_build(options):
    mod, params = networks.plain()
    params = {name: np.sign(value.numpy()) for name, value in params.items()}
    x = images(2)
    with host_target("avx2") as target:
        module, _ = calib.relay.quantize(mod, params, x, "minmax", **options)
        with tvm.autotvm.apply_history_best([]), tvm.transform.PassContext(3):
            executor = GraphModule(relay.build(module, target)["default"](tvm.cpu()))
    executor.run(x=x)
    assert sqnr_db(executor.get_output(0).numpy(), run(mod, params, x=x)) > 30


def test_a_large_bias_does_not_round_away_the_small_ones():
    net = networks.Builder()
    bias = np.array([1000, 0.3, -0.7, 2.1])
    mod, params = net.finish(
        relay.nn.bias_add(net.conv(relay.var("x", shape=SHAPE)), net.param(bias))
    )
    module, _ = calib.relay.quantize(mod, params, images(2))
    assert run(module, x=np.zeros(SHAPE, np.float32))[0, :, 0, 0] == pytest.approx(bias)


@pytest.mark.parametrize(("layout", "kernel"), [("NCHW", "OIHW"), ("NHWC", "HWIO")])
def test_a_large_channel_does_not_round_away_the_small_ones(layout, kernel):
    weights = networks.noise(4, 4, 1, 1) * np.float32([1000, 1, 0.001, 0]).reshape(4, 1, 1, 1)
    constant = relay.const(weights.transpose(["OIHW".index(axis) for axis in kernel]).copy())
    x = networks.noise(1, 4, 4, 4, seed=1)
    layer = relay.nn.conv2d(
        relay.var("x", shape=x.shape), constant, data_layout=layout, kernel_layout=kernel
    )
    module, _ = calib.relay.quantize(tvm.IRModule.from_expr(layer), {}, x, "minmax")
    got = np.moveaxis(run(module, x=x), layout.index("C"), 0)
    wanted = np.einsum(f"{layout},OC->ONHW", x, weights[:, :, 0, 0])
    assert all(sqnr_db(got[channel], wanted[channel]) > 30 for channel in range(3))
    assert not got[3].any()


def test_a_product_of_two_activations_takes_a_threshold_for_each():
    a, b = relay.var("a", shape=(2, 8)), relay.var("b", shape=(2, 8))
    data = {"a": networks.noise(2, 8), "b": 9 * networks.noise(2, 8, seed=1)}
    module, _ = calib.relay.quantize(tvm.IRModule.from_expr(relay.nn.dense(a, b)), None, data)
    assert layer_types(module) == ["int32"]
    assert sqnr_db(run(module, **data), data["a"] @ data["b"].T) > 30


def test_padding_of_a_short_batch_is_not_counted():
    data = images(3)
    data[2] *= 5  # The sample that fills the last batch.
    statistics = calib.calibrate(networks.plain(), calib.as_loader(data, batch_size=2)).statistics
    assert statistics["x"].histogram.counts.sum() == data.size


def test_memory_does_not_grow_with_the_data():
    net = networks.Builder()
    mod, params = net.finish(net.conv(net.conv(relay.var("x", shape=(1, 4, 128, 128)))))

    def peak(count):
        data = (networks.noise(1, 4, 128, 128, seed=seed) for seed in range(count))
        tracemalloc.start()
        try:
            calib.relay.quantize(mod, params, data, "minmax")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < peak(4) + 8e6  # The activations of 100 batches are 52 MB.


def test_options_override_an_enclosing_qconfig_which_overrides_our_defaults():
    def types(**options):
        return layer_types(calib.relay.quantize(*networks.plain(), images(2), **options).module)

    assert types(skip_conv_layers=[1]) == ["int32", "float32"]
    with relay.quantize.qconfig():
        assert types() == ["float32", "int32"]
        assert types(skip_conv_layers=[]) == ["int32", "int32"]


@pytest.mark.parametrize(
    ("target", "options", "dtype"),
    [("avx2", {}, "int16"), ("avx2", {"dtype_input": "int8"}, "int8"), ("avx512-vnni", {}, "int8")],
)
def test_inputs_are_widened_only_where_relays_kernel_would_saturate(target, options, dtype):
    with host_target(target):
        module, _ = calib.relay.quantize(*networks.plain(), images(2), **options)
    assert expressions.layers(module["main"])[0].args[0].checked_type.dtype == dtype


@pytest.mark.parametrize(("weight_scale", "largest"), [("max", 127), ("power2", 96)])
def test_weight_scale(weight_scale, largest):
    weights = relay.const(np.array([[3, 1]], np.float32))
    mod = tvm.IRModule.from_expr(relay.nn.dense(relay.var("x", shape=(1, 2)), weights))
    module, _ = calib.relay.quantize(mod, {}, networks.noise(4, 2), weight_scale=weight_scale)
    [layer] = expressions.layers(module["main"])
    assert layer.args[1].data.numpy().max() == largest


def test_a_fully_integral_module_has_no_float_between_its_layers():
    mod, params = networks.plain()
    module, _ = calib.relay.quantize(mod, params, images(8), partition_conversions="fully_integral")
    assert "float32" not in relay.analysis.all_dtypes(module["quantized_main"])
    x = images(2, seed=5)
    result = x
    for part in ("quantize_inputs", "quantized_main", "dequantize_outputs"):
        result = run(
            tvm.IRModule.from_expr(module[part]), **{module[part].params[0].name_hint: result}
        )
    assert sqnr_db(result, run(mod, params, x=x)) > 25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_conv_layer": []}, "'skip_conv_layers'"),
        ({"calibrate_mode": "kl_divergence"}, "no qconfig option 'calibrate_mode'"),
        ({"weight_scale": "mean"}, "max, power2"),
    ],
)
def test_options_that_relay_would_ignore_are_refused(options, message):
    with pytest.raises(calib.OptionError, match=message):
        calib.relay.quantize(*networks.plain(), images(2), **options)


def test_modules_that_cannot_be_quantized_are_refused():
    def refused(mod, message):
        with pytest.raises(calib.ModelError, match=message):
            calib.relay.quantize(mod, None, images(2))

    refused("model.onnx", "expected a tvm.IRModule")
    refused(tvm.IRModule.from_expr(relay.exp(relay.var("x", shape=SHAPE))), "nothing to quantize")
    refused(tvm.IRModule.from_expr(relay.exp(relay.var("x", shape=(relay.Any(),)))), "static")
    refused(calib.relay.quantize(*networks.plain(), images(2)).module, "conv2d in int")


def test_nan_inside_the_module_names_its_tensor():
    net = networks.Builder()
    mod, params = net.finish(net.conv(relay.sqrt(relay.var("x", shape=SHAPE))))
    with pytest.raises(calib.DataError, match="'sqrt#0' holds NaN in batch 1"):
        calib.relay.quantize(mod, params, images(2))


def test_a_dataset_replays_a_generator_in_the_modules_batches():
    mod, params = networks.plain()
    data = images(5)
    dataset = calib.relay.dataset((sample[None] for sample in data), mod, params)
    for _ in range(2):
        assert np.array_equal([batch["x"] for batch in dataset], data[[[0, 1], [2, 3], [4, 4]]])


def test_relays_own_calibration_takes_a_dataset():
    mod, params = networks.plain()
    x = images(2, seed=5) / 100  # Far below the scale that Relay assumes without data.
    wanted = run(mod, params, x=x)
    dataset = calib.relay.dataset(images(8) / 100, mod, params)
    config = relay.quantize.qconfig(
        calibrate_mode="percentile",
        dtype_input="int16",  # Relay's 8-bit kernel saturates on x86 without VNNI.
        dtype_weight="int16",
        weight_scale="max",
        skip_conv_layers=[],
        calibrate_chunk_by=2,
    )
    no_downloads = tvm.autotvm.apply_history_best([])
    with host_target(), no_downloads, config:
        module = relay.quantize.quantize(mod, params, dataset)
    assert sqnr_db(run(module, x=x), wanted) > 25
