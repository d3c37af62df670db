"""New shapes are padded into a few builds, but only where that leaves the outputs as they are."""

import numpy as np
import onnx
import pytest

from calib.backends.buckets import bucket_size
from calib.backends.per_shape import PerShapeRunner
from calib.interface.base import Program
from calib.signature import ShapeRange, TensorSpec
from tests.graphs import normal, parse, run

ATTENTION = """(float[N, T, 4] x, int64[N, T] mask) => (float[N, T, 4] y, float[N, 4] first) {
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64[1] {1}>()
    low = Constant<value = float {-1e30}>()
    none = Constant<value = float {0}>()
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)
    row = Unsqueeze(mask, one)
    hidden = Equal(row, zero)
    bias = Where(hidden, low, none)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    y = MatMul(weights, x)
    first = Gather<axis = 1>(y, zero)
}"""


class Counting(PerShapeRunner):
    """Runs the graph as it is, and notes the shapes that a compiler would be asked for."""

    def __init__(self, model, folder, usual):
        self.model, self.builds = model, []
        onnx.save(model, folder / "model.onnx")
        specs = [
            TensorSpec(value.name, array.dtype, declared(value))
            for value, array in zip(model.graph.input, usual, strict=True)
        ]
        shapes = {s.name: ShapeRange(*[x.shape] * 3) for s, x in zip(specs, usual, strict=True)}
        super().__init__(Program(folder / "model.onnx", "fp32", tuple(specs), shapes))

    def _build(self, inputs):
        self.builds.append(inputs[0].shape)
        return lambda arrays: run(self.model, *arrays)

    def check(self, *inputs):
        for got, wanted in zip(self(inputs), run(self.model, *inputs), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(got, wanted, atol=1e-5)


def declared(value):
    return tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)


def tokens(batch, length):
    return normal(batch, length, 4), np.ones((batch, length), np.int64)


def test_bucket_sizes():
    sizes = sorted(set(map(bucket_size, range(1, 400))))
    assert sizes == [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512]


def test_masked_sequences_of_any_length_need_few_builds(tmp_path):
    with Counting(parse(ATTENTION), tmp_path, tokens(2, 12)) as runner:
        for length in range(5, 33):
            runner.check(*tokens(2, length))
        runner.check(*tokens(3, 20))
    assert runner.builds == [(2, 12, 4), (2, 8, 4), (2, 16, 4), (2, 32, 4), (4, 32, 4)]


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean<axes = [1]>(x)",
        "r = Relu(x)  y = ReduceMax<axes = [1]>(r)",  # Zeros alone would not show.
        "y = Softmax<axis = 1>(x)",
        "y = MaxPool<kernel_shape = [1]>(x)  s = Shape(x)  t = Cast<to = 1>(s)  z = Mul(y, t)",
    ],
)
def test_only_the_batch_is_padded_where_positions_mix(tmp_path, body):
    output = "z" if "z =" in body else "y"
    model = parse(f"(float[N, T, 3] x) => (float[?, ?, 3] {output}) {{ {body} }}")
    with Counting(model, tmp_path, [normal(1, 4, 3)]) as runner:
        runner.check(normal(3, 7, 3))
    assert runner.builds[1] == ((3, 7, 3) if output == "z" else (4, 7, 3))


def test_a_model_with_too_few_positions_for_the_bucket_is_built_exactly(tmp_path):
    model = parse(
        """(float[1, T] x) => (float[1, T] y) {
            start = Constant<value = int64[2] {0, 0}>()
            end = Shape(x)
            used = Slice(positions, start, end)
            y = Add(x, used)
        }""",
        positions=(1, 12),
    )
    with Counting(model, tmp_path, [normal(1, 2)]) as runner:
        runner.check(normal(1, 11))
        runner.check(normal(1, 7))
    assert runner.builds == [(1, 2), (1, 11), (1, 8)]


MEAN, MOST, LEAST = (f"y = Reduce{name}<axes = [1]>(x)" for name in ("Mean", "Max", "Min"))


@pytest.mark.parametrize("body", [MEAN, MOST, LEAST])
@pytest.mark.parametrize("first", [0, 1, 5, -5])
def test_a_constant_first_input_hides_nothing(tmp_path, body, first):
    model = parse(f"(float[1, T] x) => (float[1, 1] y) {{ {body} }}")
    with Counting(model, tmp_path, [normal(1, 2)]) as runner:
        for values in (first, 1, 0, normal(1, 7) - 9, normal(1, 7) + 9):
            runner.check(np.full((1, 7), values, np.float32))


@pytest.mark.parametrize("first", [0, 1, 3])
@pytest.mark.parametrize("pooling", [MEAN, MOST])
def test_constant_first_ids_hide_nothing(tmp_path, pooling, first):
    text = f"(int64[1, T] ids) => (float[1, 1, 4] y) {{ x = Gather(table, ids)  {pooling} }}"
    with Counting(parse(text, table=(9, 4)), tmp_path, [np.ones((1, 2), np.int64)]) as runner:
        for ids in (first, 1, np.arange(1, 8)):
            runner.check(np.full((1, 7), ids, np.int64))


def test_a_mask_that_marks_the_padding_is_not_padded_with_zeros(tmp_path):
    model = parse(ATTENTION.replace("Where(hidden, low, none)", "Where(hidden, none, low)"))
    x, ones = tokens(3, 7)
    with Counting(model, tmp_path, tokens(1, 2)) as runner:
        runner.check(0 * x, 0 * ones)
        runner.check(x, 0 * ones)
    assert runner.builds[1:] == [(4, 7, 4)]


def test_a_sample_that_is_wholly_masked_does_not_attend_to_padding(tmp_path):
    x, mask = tokens(2, 7)
    with Counting(parse(ATTENTION), tmp_path, tokens(1, 2)) as runner:
        runner.check(x, mask)
        runner.check(x, mask * [[1], [0]])


def test_a_class_that_happens_to_stay_hides_nothing(tmp_path):
    model = parse(
        """(float[1, T, 2] x) => (int64[1, 1] y) {
            mean = ReduceMean<axes = [1], keepdims = 0>(x)
            scores = Add(mean, bias)
            y = ArgMax<axis = 1>(scores)
        }""",
        bias=np.float32([0, 100]),
    )
    with Counting(model, tmp_path, [normal(1, 2, 2)]) as runner:
        runner.check(normal(1, 7, 2))
        runner.check(np.full((1, 7, 2), [105, 0], np.float32))


def test_masked_scores_do_not_widen_the_tolerance(tmp_path):
    text = f"(float[1, T] x) => (float[1, 2] z) {{ {MEAN}  z = Add(y, banned) }}"
    with Counting(parse(text, banned=np.float32([0, -1e9])), tmp_path, [normal(1, 2)]) as runner:
        runner.check(normal(1, 7))


def test_outputs_whose_size_depends_on_the_values_are_not_cropped(tmp_path):
    text = "(float[T] x) => (float[?] y) { kept = Greater(x, least)  y = Compress(x, kept) }"
    with Counting(parse(text, least=np.float32(0.5)), tmp_path, [normal(2)]) as runner:
        runner.check(np.float32([2, 0, 0, 0, 0]))
        runner.check(np.float32([2, 3, 4, 5, 0]))


def test_ids_that_can_only_be_zero_still_share_builds(tmp_path):
    text = "(int64[N, T] types) => (float[N, T, 4] y) { y = Gather(table, types) }"
    with Counting(parse(text, table=(1, 4)), tmp_path, [np.zeros((4, 8), np.int64)]) as runner:
        runner.check(np.zeros((3, 7), np.int64))
    assert runner.builds == [(4, 8)]


def test_tokens_before_the_first_unmasked_one_do_not_attend_to_padding(tmp_path):
    causal = """size = Shape(scores)
        all = Expand(row, size)
        earlier = Trilu<upper = 0>(all)
        hidden = Equal(earlier, zero)"""
    model = parse(ATTENTION.replace("hidden = Equal(row, zero)", causal))
    x, mask = tokens(1, 7)
    with Counting(model, tmp_path, tokens(1, 8)) as runner:
        runner.check(x, mask)
        assert len(runner.builds) == 1
        runner.check(x, mask * (np.arange(7) > 1))
