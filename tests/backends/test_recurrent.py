"""LSTM, GRU and RNN as layers of the plan, on every backend."""

import numpy as np
import onnx
import pytest

import calib
from tests.graphs import normal, parse, run, sqnr

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
INPUTS, WIDTH = 10, 19  # Neither fills a vector.
BOTH_WAYS = 'direction = "bidirectional"'


def recurrent(operator, *attributes, width=WIDTH, inputs=INPUTS):
    """One node that reads `x` of [time, batch, inputs], the lengths and the first states."""
    ways, rows = 1 + (BOTH_WAYS in attributes), GATES[operator] * width
    states = "hc" if operator == "LSTM" else "h"
    first, last = ([f"float[{ways}, N, {width}] {x}{end}" for x in states] for end in "01")
    return parse(
        f"""(float[T, N, {inputs}] x, int32[N] lengths, {", ".join(first)})
            => (float[T, {ways}, N, {width}] y, {", ".join(last)}) {{
            y, {", ".join(x + "1" for x in states)} = {operator}
                <{", ".join([f"hidden_size = {width}", *attributes])}>
                (x, w, r, b, lengths, {", ".join(x + "0" for x in states)})
        }}""",
        w=normal(ways, rows, inputs, scale=inputs**-0.5),
        r=normal(ways, rows, width, scale=width**-0.5),
        b=normal(ways, 2 * rows, scale=0.3),
    )


def batch(model, steps, samples, seed=0):
    """Inputs for the model, with sequences of several lengths."""
    sizes = {"T": steps, "N": samples}
    x, _, *states = (
        normal(*(sizes.get(x.dim_param, x.dim_value) for x in dims), seed=seed + index)
        for index, dims in enumerate(x.type.tensor_type.shape.dim for x in model.graph.input)
    )
    return [x, (steps - np.arange(samples, dtype=np.int32)) % steps + 1, *(0.3 * x for x in states)]


def calibrated(model, steps=(6, 9), **options):
    names = [spec.name for spec in model.graph.input]
    data = [dict(zip(names, batch(model, x, 5, x), strict=True)) for x in steps]
    return calib.calibrate(model, data, **options)


def worst_sqnr(model, runner, inputs):
    return min(map(sqnr, run(model, *inputs), runner(inputs)))


def operators_in(path):
    graph = onnx.load(path).graph
    bodies = (x.g.node for node in graph.node for x in node.attribute)
    return {node.op_type for nodes in (graph.node, *bodies) for node in nodes}


@pytest.mark.parametrize(
    ("name", "format", "operator", "attributes"),
    [
        ("onnxruntime", None, "LSTM", [BOTH_WAYS]),
        ("onnxruntime", None, "GRU", [BOTH_WAYS, "linear_before_reset = 1"]),
        ("onnxruntime", None, "RNN", []),
        ("onnxruntime", "w8a8", "GRU", ['direction = "reverse"']),
        ("onnxruntime", "w8a8", "LSTM", ['direction = "reverse"']),
        ("onnxruntime", "w8", "LSTM", [BOTH_WAYS]),
        pytest.param("tvm", "w8", "GRU", ["linear_before_reset = 1"], marks=pytest.mark.slow),
        pytest.param("tvm", "w8a8", "RNN", ['direction = "reverse"'], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_build_takes_any_length_and_batch(name, format, operator, attributes):
    model = recurrent(operator, *attributes)
    quantized = calib.quantize(model, calibrated(model, formats=format), name)
    assert list(quantized.plan.formats.values()) == [format or "w8a8-dynamic"]
    assert quantized.plan.integer_share == (format != "w8")
    with quantized.open() as runner:
        for steps, samples in [(1, 1), (7, 6), (40, 3)]:
            assert 25 < worst_sqnr(model, runner, batch(model, steps, samples)) < 60


@pytest.mark.slow
def test_a_saved_library_takes_any_length_and_refuses_a_longer_sequence(tmp_path):
    import tvm

    model = recurrent("LSTM", BOTH_WAYS)
    calib.quantize(model, calibrated(model), "tvm").save(tmp_path / "m.so")
    module = tvm.runtime.load_module(str(tmp_path / "m.so"))
    main = tvm.relax.VirtualMachine(module, tvm.cpu())["main"]

    def runner(inputs):
        return [y.numpy() for y in main(*map(tvm.runtime.tensor, inputs))]

    for steps, samples in [(2, 1), (300, 9)]:
        assert worst_sqnr(model, runner, batch(model, steps, samples)) > 25
    x, lengths, *states = batch(model, 4, 2)
    with pytest.raises(ValueError, match="length beyond its sequence"):
        runner([x, lengths + 4, *states])


@pytest.mark.parametrize("target", ["avx2", pytest.param("portable", marks=pytest.mark.slow)])
def test_tvm_computes_what_its_graph_defines(target, tmp_path):
    from calib.backends.export import export

    model, backend = recurrent("GRU", BOTH_WAYS), calib.backend("tvm")
    loaded, calibration = calib.load_model(model), calibrated(model, steps=(3, 3))
    exported = export(backend, loaded, calibration, tmp_path, precision="int8", target=target)
    inputs = batch(model, 3, 5)
    try:
        runner = backend.open(exported.program, None)
    except calib.BackendUnavailableError as error:
        pytest.skip(str(error))
    with runner:
        assert worst_sqnr(exported.program.graph, runner, inputs) > 70


@pytest.mark.parametrize(
    ("operator", "kernel"), [("LSTM", "DynamicQuantizeLSTM"), ("GRU", "MatMulInteger")]
)
def test_onnxruntime_gets_integer_products_that_cannot_overflow(operator, kernel, tmp_path):
    model = recurrent(operator, width=64, inputs=64)
    for weights in model.graph.initializer[:2]:  # All at their largest, and of one sign.
        full = np.full(weights.dims, 0.01, np.float32)
        weights.CopyFrom(onnx.numpy_helper.from_array(full, weights.name))
    calib.quantize(model, calibrated(model, formats="w8a8-dynamic")).save(tmp_path / "m.onnx")
    assert operators_in(tmp_path / "m.onnx") & {operator, kernel} == {kernel}
    assert (tmp_path / "m.onnx").stat().st_size < 0.45 * model.ByteSize()
    x, lengths, *states = batch(model, 3, 2)
    inputs = [np.ones_like(x), lengths, *map(np.ones_like, states)]
    assert sqnr(run(model, *inputs)[0], run(tmp_path / "m.onnx", *inputs)[0]) > 35


def test_a_narrow_gru_with_much_work_is_kept_from_onnxruntimes_slow_scan():
    model = recurrent("GRU", width=128, inputs=128)
    calibration = calibrated(model, steps=(250,))
    [layer] = calibration.plan(model, "onnxruntime").layers.values()
    assert (layer.format, layer.reason) == (
        "w8",
        "onnxruntime would run it slower in w8a8-dynamic than in float",
    )
    assert list(calibration.plan(model, "tvm").formats.values()) == ["w8a8-dynamic"]


STACK = parse(
    """(float[N, 5, 10] x) => (float[N, 3] y) {
        [lower] a = LSTM<hidden_size = 8, layout = 1>(x, w1, r1)
        b = Squeeze(a, ways)
        c, h = GRU<hidden_size = 8, layout = 1>(b, w2, r2)
        d = Flatten(h)
        [head] y = MatMul(d, w3)
    }""",
    w1=normal(1, 32, 10, scale=0.4),
    r1=normal(1, 32, 8, scale=0.4),
    w2=normal(1, 24, 8, scale=0.6),
    r2=normal(1, 24, 8, scale=0.4),
    w3=(8, 3),
    ways=np.int64([2]),
)
STACK.graph.node[2].name = "upper"
X = normal(32, 5, 10)


def test_every_backend_runs_a_stack_with_the_batch_first(backend):
    time_first = parse(
        """(float[5, N, 10] x) => (float[1, N, 3] y) {
            a = LSTM<hidden_size = 8>(x, w1, r1)
            b = Squeeze(a, second)
            c, h = GRU<hidden_size = 8>(b, w2, r2)
            y = MatMul(h, w3)
        }""",
        second=np.int64([1]),
    )
    time_first.graph.initializer.extend(STACK.graph.initializer)
    [[wanted]] = run(time_first, X[:4].swapaxes(0, 1))
    quantized = calib.quantize(STACK, calib.calibrate(STACK, X), backend)
    with quantized.open() as runner:
        assert sqnr(wanted, runner([X[:4]])[0]) > 25
    floats = {name: quantized.float_ops.get(name) for name in ("lower", "upper")}
    assert floats == {
        name: None if backend.name in ("onnxruntime", "tvm") else f"the backend has no integer {x}"
        for name, x in (("lower", "LSTM"), ("upper", "GRU"))
    }


def test_they_are_named_like_any_layer():
    calibration = calib.calibrate(STACK, X, formats={"GRU": "w8"}, exclude="lower")
    plan = calibration.plan(STACK, "tvm")
    assert plan.formats == {"lower": "float", "upper": "w8", "head": "w8a8"}
    with pytest.raises(calib.OptionError, match="'upper' cannot be w4"):
        plan.with_formats({"upper": "w4"})


def test_auto_and_inspect_find_the_recurrence_that_rounding_ruins():
    model, x = onnx.ModelProto.FromString(STACK.SerializeToString()), X.copy()
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    x[..., 0], weights[..., 0] = 1000, 0  # A huge feature that the model ignores.
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w1"))
    calibration = calib.calibrate(model, x)
    wanted = {"lower": "float", "upper": "w8a8-dynamic", "head": "w8a8"}
    assert calibration.plan(model, "onnxruntime").formats == wanted
    assert calibration.sqnr_db > 18
    layers = calib.inspect(model, calibration, x).layers
    assert min(layers, key=lambda layer: layer.output_sqnr_db).name == "lower"


def test_an_unusual_cell_stays_float_and_says_why():
    model = recurrent("LSTM", "clip = 0.5")
    [layer] = calibrated(model).plan(model, "tvm").layers.values()
    assert (layer.format, layer.reason) == ("float", "it clips its gates")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("LSTM", "tvm"), ("GRU", "onnxruntime")])
def test_a_torch_module_keeps_its_free_length(kind, name):
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = getattr(torch.nn, kind)(8, 16, 2, batch_first=True, bidirectional=True)
            self.head = torch.nn.Linear(32, 4)

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    torch.manual_seed(0)
    module = Tagger()
    calibration = calib.calibrate(module, [normal(4, steps, 8) for steps in (5, 9, 12)])
    quantized, x = calib.quantize(module, calibration, name), normal(3, 31, 8)
    assert list(quantized.plan.formats.values()) == ["w8a8-dynamic", "w8a8-dynamic", "w8a8"]
    with quantized.open() as runner:
        assert sqnr(module(torch.tensor(x)).detach().numpy(), runner([x])[0]) > 25
