"""One build for every shape: the saved library on the plain VM, and `open`."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

import calib
from calib.backends.tvm import TvmBackend, compiler
from calib.backends.tvm.importer.free_shapes import FreeShapes
from calib.graph.model import load_model
from calib.interface.base import Program
from calib.signature import ShapeRange
from tests.backends.tvm.graphs import calls, on_plain_vm
from tests.graphs import normal, parse, run, sqnr

pytestmark = pytest.mark.filterwarnings("error::calib.CalibWarning")

NUMBERS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    **{f"at{n}": np.int64([n]) for n in range(4)},
    "back": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
}


def model_of(text, **weights):
    used = {name: value for name, value in NUMBERS.items() if f" {name}" in text}
    return parse(text, **used, **weights)


def program_of(model, folder, *usual, least=None):
    onnx.save(model, folder / "model.onnx")
    inputs = load_model(model).inputs
    ranges = map(ShapeRange, least or usual, usual, usual)
    shapes = dict(zip((spec.name for spec in inputs), ranges, strict=True))
    return Program(folder / "model.onnx", "fp32", inputs, shapes)


def saved(program):
    TvmBackend().save(program, path := program.graph.with_suffix(".so"))
    return on_plain_vm(tvm.runtime.load_module(str(path)))


def assert_same(machine, model, *shapes):
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    for got, wanted in zip(machine(inputs), run(model, *inputs), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-4)


@pytest.fixture
def builds(monkeypatch):
    """The free axes of each build."""
    seen, compile_model = [], compiler.compile_model

    def noting(graph, coverage, cpu):
        seen.append(coverage.free)
        return compile_model(graph, coverage, cpu)

    monkeypatch.setattr(compiler, "compile_model", noting)
    return seen


@pytest.mark.slow
def test_a_saved_cnn_takes_any_batch_and_image_with_the_bits_of_a_build_for_each(tmp_path):
    model = parse(
        """(float[N, 3, H, W] x) => (float[N, 10] y) {
            a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, stem)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, square)
            d = Add(c, b)
            e = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(d)
            f = Conv<pads = [1, 1, 1, 1], group = 16>(e, depthwise)
            g = Conv(f, pointwise)
            h = GlobalMaxPool(g)
            i = Flatten(h)
            y = MatMul(i, head)
        }""",
        stem=(16, 3, 3, 3),
        square=(16, 16, 3, 3),
        depthwise=(16, 1, 3, 3),
        pointwise=(20, 16, 1, 1),
        head=(20, 10),
    )
    calibration = calib.calibrate(model, normal(2, 3, 32, 32), refine="none")
    calib.quantize(model, calibration, "tvm").save(tmp_path / "cnn.so")
    library = on_plain_vm(tvm.runtime.load_module(str(tmp_path / "cnn.so")))
    for shape in (2, 3, 32, 32), (1, 3, 1, 1), (1, 3, 9, 70), (5, 3, 21, 3):
        x = normal(*shape)
        assert sqnr(run(model, x)[0], library([x])[0]) > 12
    with calib.quantize(model, calibration, "tvm", shapes={"x": shape}).open() as exact:
        np.testing.assert_array_equal(library([x])[0], exact([x])[0])


@pytest.mark.slow
def test_the_library_holds_the_weights_once(tmp_path):
    sizes = []
    for batch in ("8", "N"):
        text = f"(float[{batch}, 1024] x) => (float[{batch}, 1024] y) {{ y = MatMul(x, w) }}"
        model = parse(text, w=(1024, 1024))
        calibration = calib.calibrate(model, normal(8, 1024), refine="none")
        calib.quantize(model, calibration, "tvm").save(tmp_path / "dense.so")
        sizes.append((tmp_path / "dense.so").stat().st_size)
    assert sizes[0] < sizes[1] < 1.2 * sizes[0]


DECODER = model_of(
    """(float[B, T, 8] x, float[B, 2, P, 4] past, float[B, L] mask)
        => (float[B, 1, 8] y, float[B, 2, L, 4] present) {
        shape = Shape(x)
        outer = Slice(shape, at0, at2)
        split = Concat<axis = 0>(outer, at2, back)
        tokens = Gather(shape, one)
        pasts = Shape<start = 2, end = 3>(past)
        first = Squeeze(pasts)
        last = Add(first, tokens)
        places = Range(first, last, one)
        rows = Gather(table, places)
        placed = Add(x, rows)
        projected = MatMul(placed, w)
        heads = Reshape(projected, split)
        q = Transpose<perm = [0, 2, 1, 3]>(heads)
        present = Concat<axis = 2>(past, q)
        k = Transpose<perm = [0, 1, 3, 2]>(present)
        scores = MatMul(q, k)
        bias = Unsqueeze(mask, middle)
        masked = Add(scores, bias)
        weights = Softmax(masked)
        mixed = MatMul(weights, present)
        joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
        whole = Reshape(joined, shape)
        y = Slice(whole, back, end, at1)
    }""",
    table=(4096, 8),
    w=(8, 8),
    middle=np.int64([1, 2]),
)


def step(batch, tokens, past):
    return (batch, tokens, 8), (batch, 2, past, 4), (batch, past + tokens)


def test_a_decoder_is_built_once_for_prompts_and_steps(tmp_path, builds):
    program = program_of(DECODER, tmp_path, *step(1, 1, 5), least=step(1, 1, 0))
    with TvmBackend().open(program, threads=2) as runner:
        for sizes in (1, 1, 5), (1, 19, 0), (3, 1, 40), (2, 1, 0):
            assert_same(runner, DECODER, *step(*sizes))
        assert builds == [("B", "T", "P", "L")]

        # Each step's cache is handed back, and earlier ones stay as they were.
        x, past, mask = (normal(*shape) for shape in step(8, 1, 3500))
        first = past = runner([x, past, mask])[1]
        kept, before = first.copy(), resident_bytes()
        for length in range(3502, 4000):
            past = runner([x, past, np.zeros((8, length), np.float32)])[1]
        assert resident_bytes() - before < 20 * past.nbytes
        np.testing.assert_array_equal(first, kept)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
def test_a_saved_decoder_takes_an_empty_past_and_says_what_else_it_takes(tmp_path):
    library = saved(program_of(DECODER, tmp_path, *step(2, 3, 5)))
    assert_same(library, DECODER, *step(1, 4, 0))
    with pytest.raises(ValueError, match=r"takes only .*\[B, P \+ T\] for 'mask'"):
        library([normal(*shape) for shape in (*step(1, 4, 2)[:2], (1, 7))])


def test_a_table_of_positions_limits_the_length(tmp_path):
    model = model_of(
        """(float[B, T, 4] x) => (float[B, T, 4] y) {
            tokens = Shape<start = 1, end = 2>(x)
            rows = Slice(table, at0, tokens)
            y = Add(x, rows)
        }""",
        table=(12, 4),
    )
    library = saved(program_of(model, tmp_path, (2, 5, 4)))
    for shape in (1, 1, 4), (3, 12, 4):
        assert_same(library, model, shape)
    for shape in (1, 13, 4), (1, 5, 3), (0, 5, 4):
        with pytest.raises(ValueError, match=r"takes only the shape \[B, T, 4\] .* T <= 12"):
            library([normal(*shape)])


@pytest.mark.slow
def test_skips_across_scales_need_even_sizes_and_open_compiles_for_others(tmp_path, builds):
    model = parse(
        """(float[1, 4, H, W] x) => (float[1, 8, H, W] y) {
            small = Conv<strides = [2, 2]>(x, down)
            large = ConvTranspose<strides = [2, 2]>(small, up)
            smooth = Resize<mode = "linear">(small, , twice)
            sum = Add(large, smooth)
            y = Concat<axis = 1>(sum, x)
        }""",
        down=(4, 4, 2, 2),
        up=(4, 4, 2, 2),
        twice=np.float32([1, 1, 2, 2]),
    )
    with TvmBackend().open(program_of(model, tmp_path, (1, 4, 8, 8)), threads=2) as runner:
        for shape in (1, 4, 2, 14), (1, 4, 10, 4):
            assert_same(runner, model, shape)
        assert builds == [(), ("H", "W")]
        with pytest.raises(calib.BackendError, match="Concat"):  # As no runtime can.
            runner([normal(1, 4, 7, 8)])


def test_an_axis_that_is_stretched_only_now_and_then_gets_a_build_of_its_own(tmp_path, builds):
    model = parse("(float[A, 4] a, float[B, 4] b) => (float[A, 4] y) { y = Sub(a, b) }")
    with TvmBackend().open(program_of(model, tmp_path, (3, 4), (3, 4)), threads=1) as runner:
        for rows in (5, 5), (2, 2), (5, 1):
            assert_same(runner, model, *[(count, 4) for count in rows])
    assert builds == [(), ("A", "B"), ()]


def test_squeezing_every_short_axis_keeps_its_meaning(tmp_path):
    model = parse("(float[A, 1, B] x) => (float[A, B] y) { y = Squeeze(x) }")
    with TvmBackend().open(program_of(model, tmp_path, (2, 1, 3)), threads=1) as runner:
        for shape in (4, 1, 2), (1, 1, 2):
            assert runner([normal(*shape)])[0].shape == np.empty(shape).squeeze().shape


def test_a_library_of_one_shape_says_which(tmp_path):
    model = parse("(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    with pytest.raises(ValueError, match=r"takes only the shape \[2, 3\] for 'x'"):
        saved(program_of(model, tmp_path, (2, 3)))([normal(1, 3)])


SHAPE_ARITHMETIC = {
    "a slice that is cut short": "y = Slice(x, at1, at3, at1)",
    "a reversal": "far = Neg(end) y = Slice(x, back, far, at1, back)",
    "padding to a multiple": """length = Shape<start = 1, end = 2>(x) rest = Mod(length, at3)
        more = Sub(at3, rest) pads = Concat<axis = 0>(at0, at0, at0, at0, more, at0)
        y = Pad(x, pads)""",
    "an expansion in PyTorch's words": """length = Shape<start = 1, end = 2>(x)
        asked = Concat<axis = 0>(back, length, length) keeps = Equal(asked, back)
        shape = Where(keeps, at1, asked) column = ReduceSum(x, at2) y = Expand(column, shape)""",
    "a remainder of data": """three = Cast<to = 1>(at3) more = Mul(x, three) a = Cast<to = 7>(more)
        even = Mul(a, at2) odd = Add(even, at1) against = Neg(odd) y = Mod(a, against)""",
    "halves": "both = Concat<axis = 1>(x, x) first, y = Split<axis = 1>(both)",
    "sizes as data": """shape = Shape(x) count = Size(x) all = Mul(shape, count)
        numbers = Cast<to = 1>(all) y = Tile(numbers, at2)""",
}


@pytest.mark.parametrize("body", SHAPE_ARITHMETIC.values(), ids=SHAPE_ARITHMETIC)
def test_shape_arithmetic(tmp_path, builds, body):
    model = model_of(f"(float[B, T, 3] x) => (float y) {{ {body} }}".replace("(", "( "))
    model.graph.output[0].ClearField("type")
    model = onnx.shape_inference.infer_shapes(model)
    with TvmBackend().open(program_of(model, tmp_path, (2, 5, 3), least=[(0, 1, 3)]), 2) as runner:
        for shape in (1, 1, 3), (3, 2, 3), (2, 9, 3):
            assert_same(runner, model, shape)
    assert builds == [("B", "T")]


@pytest.mark.slow
def test_an_axis_that_cannot_be_symbolic_is_named_and_the_batch_stays_free(tmp_path):
    model = parse(
        """(float[N, 2, H, 6] x) => (float[N, 2, M, 3] y) {
            [Resize] y = Resize<mode = "cubic">(x, , half)
        }""",
        half=np.float32([1, 1, 0.5, 0.5]),
    )
    program = program_of(model, tmp_path, (2, 2, 8, 6))
    with pytest.warns(calib.CalibWarning, match="takes only H = 8.*Resize"):
        library = saved(program)
    assert_same(library, model, (3, 2, 8, 6))
    with pytest.raises(ValueError, match=r"takes only the shape \[N, 2, 8, 6\] for 'x'"):
        library([normal(3, 2, 7, 6)])


@pytest.mark.slow
def test_code_that_is_wrong_only_for_other_shapes_is_caught(tmp_path, monkeypatch):
    def mirrored(self, node, x, shape):
        return reshape(self, node, self._builder.emit(relax.op.negative(x)), shape)

    reshape = FreeShapes._reshape
    monkeypatch.setattr(FreeShapes, "_reshape", mirrored)
    model = parse(
        "(float[N, 2, 4] x) => (float[N, 8] y) { a = Reshape(x, flat) y = MatMul(a, w) }",
        flat=np.int64([-1, 8]),
        w=(8, 8),
    )
    quantized = calib.quantize(model, calib.calibrate(model, normal(8, 2, 4)), "tvm")
    with pytest.raises(calib.BackendError, match=r"differs .* input shapes \[\[7, 2, 4\]\]"):
        quantized.save(tmp_path / "model.so")
    with quantized.open() as runner, pytest.warns(calib.CalibWarning, match="by itself"):
        assert sqnr(run(model, normal(3, 2, 4))[0], runner([normal(3, 2, 4)])[0]) > 20


def test_a_relax_module_with_symbolic_sizes_gets_the_kernels():
    weights, builder = normal(8, 4, 3, 3), relax.BlockBuilder()
    batch, side = (tvm.tirx.Var(name, "int64") for name in ("batch", "side"))
    x = relax.Var("x", relax.TensorType([batch, 4, side, side], "float32"))
    with builder.function("main", [x]):
        y = relax.op.nn.conv2d(x, relax.const(weights), strides=2)
        y = relax.op.nn.conv2d(relax.op.nn.relu(y), relax.const(normal(4, 8, 1, 1)))
        builder.emit_func_output(relax.Tuple([relax.op.tanh(y)]))
    module = builder.get()
    for each in calib.relax.pipeline():
        relax.analysis.well_formed(module := each(module))
    assert [kind for kind, _ in calls(module) if kind] == ["float32"] * 2
    model = parse(
        """(float[N, 4, S, S] x) => (float[N, 4, M, M] y) {
            a = Conv<strides = [2, 2]>(x, w) b = Relu(a) c = Conv(b, v) y = Tanh(c)
        }""",
        w=weights,
        v=normal(4, 8, 1, 1),
    )
    assert_same(on_plain_vm(calib.relax.build(builder.get())), model, (3, 4, 6, 6))
