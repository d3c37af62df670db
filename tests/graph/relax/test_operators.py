"""Each operator's translation, against TVM's own build of it."""

import numpy as np
import pytest
from tvm import relax

import calib
from calib.graph.relax.translate import translate
from calib.graph.session import Session
from tests.graph.relax.modules import add_function, call, compiled, module_of, nn, op, weights
from tests.graphs import normal

const, resize = relax.const, op.image.resize2d
X = normal(2, 4, 6, 6)  # Every case reads this, with a symbolic batch.
AT, PAIRS = const([[2, 0], [1, 3]]), const([[0, 1], [1, 3]], "int64")
POSITIVE = const([0.5, 1, 2, 3])


def batch(x):
    return x.ty.shape[0]


def line(x):
    return op.reshape(x, (batch(x), 4, 36))


def volume(x):
    return op.reshape(x, (batch(x), 2, 2, 6, 6))


def whole(x):
    return op.astype(x * const(5.0), "int32")


def is_positive(x):
    return op.greater(x, const(0.0))


def stretched(method, sampling, rounding, size):
    return lambda x: resize(x, size, None, "NCHW", method, sampling, rounding)


def last(x, kernel):
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    return nn.conv2d(x, kernel, padding=1, **layouts)


def channels_last(x):
    first = nn.relu(last(x, weights(3, 3, 6, 5)) + weights(5))
    normed = nn.batch_norm(first, *[weights(5)] * 3, op.abs(weights(5)), axis=3, training=False)[0]
    joined = op.concat([first + normed, first * weights(6, 1)], axis=-1)
    return nn.max_pool2d(last(joined, weights(3, 3, 10, 2)), 2, 2, layout="NHWC")


def flattened_linear(x, before=(4, 6)):
    rows = op.reshape(op.reshape(x, (batch(x), *before, 6)), (batch(x) * 24, 6))
    rows = op.matmul(rows, op.permute_dims(weights(3, 6)))
    return op.reshape(weights(3) + rows, (batch(x), *before, 3))


def flattened_product(x):
    flat = op.reshape(x, (batch(x) * 4, 6, 6))
    return op.reshape(op.matmul(flat, flat), (batch(x), 4, 6, 6))


def differently_flattened_product(x):
    other = op.reshape(op.permute_dims(x, [1, 0, 2, 3]), (batch(x) * 4, 6, 6))
    return op.reshape(op.matmul(op.reshape(x, (batch(x) * 4, 6, 6)), other), (batch(x), 4, 6, 6))


def ramp(x, height=6.0):
    return op.clip(op.clip(x + const(3.0), 0, np.inf), -np.inf, height)


SMOOTH = "abs ceil floor round sign exp erf sigmoid sin cos tan atan sinh cosh tanh asinh negative"
CASES = {
    "unary": lambda x: [getattr(op, name)(x) for name in [*SMOOTH.split(), "square", "trunc"]],
    "in a domain": lambda x: [
        f(op.sigmoid(x)) for f in (op.log, op.sqrt, op.rsqrt, op.asin, op.acos, op.atanh)
    ],
    "activations": lambda x: [
        *(f(x) for f in (nn.relu, nn.relu6, nn.gelu, nn.gelu_tanh, nn.silu, nn.selu, nn.softplus)),
        *(nn.leakyrelu(x, 0.3), nn.softplus(x, 2.0, 1.0), nn.prelu(x, POSITIVE), nn.dropout(x)[0]),
        *(nn.softmax(x, 1), nn.log_softmax(x)),
    ],
    "hard gates": lambda x: [
        *(ramp(x) / const(6.0), x * ramp(x) / const(6.0), ramp(x) / const(6.0) * x),
        *(x * ramp(x, 4.0) / const(4.0), ramp(x) / const(5.0), op.tanh(x) * ramp(x) / const(6.0)),
        op.clip(const(0.2) * x + const(0.5), 0, 1),
    ],
    "binary": lambda x: [
        f(x, weights(6))
        for f in (
            *(op.subtract, op.divide, op.maximum, op.minimum, op.floor_divide, op.floor_mod),
            *(op.mod, op.log_add_exp, op.less, op.less_equal, op.greater_equal, op.not_equal),
        )
    ],
    "integers": lambda x: [f(whole(x), const(-3)) for f in (op.floor_divide, op.floor_mod, op.mod)],
    "booleans": lambda x: [
        op.where(is_positive(x), op.isnan(x), op.logical_not(op.isinf(x))),
        op.bitwise_and(is_positive(x), op.isfinite(x)),
        op.logical_xor(is_positive(x), op.less(x, const(1.0))),
        op.where(is_positive(x), op.power(x, const(2.0)), x),
    ],
    "conv1d": lambda x: nn.conv1d(line(x), weights(6, 2, 3), 2, (1, 2), 2, groups=2),
    "conv2d": lambda x: nn.conv2d(x, weights(4, 1, 3, 2), (2, 1), (0, 1, 2, 3), groups=4),
    "conv3d": lambda x: nn.conv3d(volume(x), weights(3, 2, 2, 3, 3), padding=(0, 1, 2, 1, 0, 1)),
    "transposed": lambda x: [
        nn.conv1d_transpose(line(x), weights(4, 3, 3), 2, 1, 1),
        nn.conv2d_transpose(x, weights(4, 3, 3, 3), 2, 1, 1, groups=2) + weights(6, 1, 1),
    ],
    "no bias": lambda x: nn.conv2d(x, weights(6, 4, 1, 1)) + weights(6),
    "channels last": channels_last,
    "products": lambda x: [
        *(flattened_linear(x), flattened_product(x), differently_flattened_product(x)),
        op.matmul(x, op.broadcast_to(weights(6, 2), (batch(x), 4, 6, 2))),
        op.einsum([x, weights(6, 3)], "abcd,de->aeb"),
    ],
    "attention": lambda x: [
        nn.attention(x, op.tanh(x), op.sin(x), weights(1, 6, 4, 4)),
        nn.attention(x, op.tanh(x), x, scale=0.3, causal_mask="TopLeft"),
        nn.attention(op.strided_slice(x, [1], [0], [2]), x, x, causal_mask="BottomRight"),
    ],
    "norms": lambda x: [
        nn.batch_norm(x, *[POSITIVE] * 4, axis=1, center=False, scale=False, training=False)[0],
        nn.layer_norm(x, weights(6, 6), weights(6, 6), [-2, -1]),
        nn.layer_norm(x, POSITIVE, weights(4), [1]),
        nn.rms_norm(x, weights(6)),
        nn.group_norm(x, POSITIVE, weights(4), 2, 1, [2, 3]),
        nn.group_norm(x, weights(6), weights(6), 3, 3, [1, 2]),
        nn.instance_norm(x, POSITIVE, weights(4), 1, [2, 3]),
        nn.instance_norm(x, POSITIVE, weights(4), 1, [0, 2, 3]),
    ],
    "pooling": lambda x: [
        nn.max_pool1d(line(x), 3, 2, 1, 2),
        nn.max_pool2d(x, 3, 2, ceil_mode=True),
        nn.avg_pool2d(x, 3, 2, (0, 1, 1, 0)),
        nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True),
        nn.avg_pool3d(volume(x), 2),
        *(nn.adaptive_avg_pool2d(x, size) for size in (1, (2, 3), (4, 5))),
        nn.adaptive_avg_pool2d(x, 2, layout="NHWC"),
    ],
    "resizing": lambda x: [
        stretched(*how)(x)
        for how in (
            ("nearest_neighbor", "half_pixel", "round", 12),
            ("nearest_neighbor", "half_pixel", "round", (3, 2)),
            ("nearest_neighbor", "align_corners", "round", 11),
            ("nearest_neighbor", "asymmetric", "floor", (9, 4)),
            ("linear", "half_pixel", "round", (12, 5)),
            ("linear", "align_corners", "round", 9),
        )
    ],
    "images": lambda x: [
        op.image.grid_sample(x, op.broadcast_to(weights(2, 3, 3), (batch(x), 2, 3, 3))),
        op.vision.roi_align(x, const([[1, 0.5, 1, 4, 5.0]]), (2, 2), 1.0, 2),
    ],
    "reductions": lambda x: [
        *(f(x, [1, -1]) for f in (op.sum, op.mean, op.max, op.min, op.prod, op.variance, op.std)),
        *(op.sum(x), op.mean(x, 2, True), op.argmax(x, 1), op.argmin(x, None, True)),
    ],
    "rearranging": lambda x: [
        *(op.permute_dims(x), op.flatten(x), nn.batch_flatten(x), op.flip(x, 2)),
        *(op.squeeze(op.expand_dims(x, [1, -1]), [1]), op.stack([x, x * x], 2)),
        *(op.repeat(x, 2, 1), op.tile(x, [2, 1, 3]), op.tril(x, 1), op.triu(x, -1)),
        *(op.split(x, 3, 2)[1], op.split(x, [1, 3], 1)[2], op.split(x, 2, 0)[1]),
        op.meshgrid([POSITIVE, op.flatten(x)], "xy")[0],
    ],
    "padding": lambda x: [
        nn.pad(x, [0, 0, 0, 1, 2, 0, 1, 2], mode, 1.5)
        for mode in ("constant", "reflect", "replicate", "circular")
    ],
    "making": lambda x: [
        *(op.zeros_like(x), op.ones((batch(x), 2), "int32"), op.full_like(x, const(2.0))),
        *(op.arange(1, batch(x) * 3, 2), op.eye(3, 4, 1), op.shape_to_tensor(op.shape_of(x))),
    ],
    "indexing": lambda x: [
        *(op.take(x, AT, 1), op.take(x, AT * const(-3), 2, "wrap")),
        *(op.take(x, AT * const(3), 3, "clip"), op.take(POSITIVE, AT), op.gather_nd(x, PAIRS)),
        op.strided_slice(x, [0, 2, 3], [0, 1, -1], [batch(x) - 1, 9, 0], [1, 2, -2]),
        op.index_tensor(x, [const([[1], [0]]), const([3, 0, 2])]),
        op.gather_elements(x, op.argmax(x, 1, True), 1),
        op.one_hot(op.argmax(x, 1), relax.prim_value(2.0), relax.prim_value(-1.0), 4, 1),
    ],
}
# TVM builds these only with passes of their own, if at all.
NUMPY_CASES = {
    "pixel_shuffle": (
        lambda x: nn.pixel_shuffle(x, 2),
        X.reshape(2, 2, 2, 6, 6).transpose(0, 3, 1, 4, 2).reshape(2, 1, 12, 12),
    ),
    "cumsum": (lambda x: op.cumsum(x, 2), np.cumsum(X, 2)),
    "cumsum of flags": (lambda x: op.cumsum(is_positive(x), 3), np.cumsum(X > 0, 3) > 0),
    "sort": (lambda x: op.sort(x, 1, descending=True), -np.sort(-X, 1)),
    "argsort": (op.argsort, np.argsort(X).astype(np.int32)),
    "topk": (lambda x: op.topk(x, 2, 1, largest=False)[0], np.sort(X, 1)[:, :2]),
    "nonzero": (lambda x: op.nonzero(is_positive(x)), np.array(np.nonzero(X > 0))),
    "slice_scatter": (
        lambda x: op.slice_scatter(x, -op.strided_slice(x, [3], [1], [6], [2]), 1, 6, 2, 3),
        X * np.float32([1, -1] * 3),
    ),
    "index_put": (
        lambda x: op.index_put(POSITIVE, (const([3, 1]),), const([7.0]), accumulate=True),
        np.float32([0.5, 8, 2, 10]),
    ),
    "scatter_elements": (
        lambda x: op.scatter_elements(POSITIVE, const([2]), const([7.0])),
        np.float32([0.5, 1, 7, 3]),
    ),
    "scatter_nd": (
        lambda x: op.scatter_nd(POSITIVE, const([[2]]), const([7.0]), "mul"),
        np.float32([0.5, 1, 14, 3]),
    ),
    "suppression": (
        lambda x: op.vision.all_class_non_max_suppression(
            const([[[0, 0, 2, 2.0], [0, 0, 2, 2.1], [5, 5, 6, 6]]]),
            const([[[0.5, 0.9, 0.7]]]),
            *(const(3, "int64"), const(0.5), const(0.1)),
        )[0],
        np.int64([[0, 0, 1], [0, 0, 2]]),
    ),
}


def as_results(case):
    def compute(emit, x):
        results = case(x)
        return relax.Tuple(results if isinstance(results, list) else [results])

    return compute


def translated(case):
    model, _ = translate(module_of(as_results(case), x=("n", 4, 6, 6)))
    with Session(model, [value.name for value in model.graph.outputs]) as session:
        return session([X])


@pytest.fixture(scope="module")
def built_by_tvm():
    builder = relax.BlockBuilder()
    for name, case in CASES.items():
        add_function(builder, name.replace(" ", "_"), as_results(case), x=X.shape)
    return compiled(builder.get())


@pytest.mark.parametrize("name", CASES)
def test_operators_give_what_tvm_gives(name, built_by_tvm):
    wanted = call(built_by_tvm, name.replace(" ", "_"), X)

    for index, pair in enumerate(zip(translated(CASES[name]), wanted, strict=True)):
        np.testing.assert_allclose(*pair, 1e-4, 1e-5, err_msg=f"result {index}", strict=True)


@pytest.mark.parametrize("name", NUMPY_CASES)
def test_operators_give_what_numpy_gives(name):
    case, wanted = NUMPY_CASES[name]

    np.testing.assert_allclose(*translated(case), wanted, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("case", "operators"),
    [
        (flattened_linear, "MatMul Add"),
        (flattened_product, "MatMul"),
        (
            lambda x: flattened_linear(x, before=[24]),
            "Reshape MatMul Add",
        ),
        (lambda x: x * ramp(x) / const(6.0), "HardSwish"),
        (lambda x: ramp(nn.conv2d(x, weights(2, 4, 1, 1))) / const(6.0), "Conv HardSigmoid"),
        (
            lambda x: last(nn.relu(last(x, weights(3, 3, 6, 5)) + weights(5)), weights(3, 3, 5, 2)),
            "Transpose Conv Relu Conv Transpose",
        ),
    ],
)
def test_what_relax_spells_in_steps_is_joined_up(case, operators):
    model = calib.load_model(module_of(lambda emit, x: op.exp(case(x)), x=("n", 4, 6, 6)))

    assert [node.op_type for node in model.onnx.graph] == [*operators.split(), "Exp"]
