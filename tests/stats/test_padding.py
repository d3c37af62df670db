import numpy as np
import pytest

import calib
from calib.calibrators import MinMax
from calib.data import record
from calib.refine.workspace import Workspace
from calib.stats import collect, padding
from tests.graphs import normal, parse

WIDTH, HEADS = 4, 2
SENTENCES = [[1, 2, 3], [4], [5, 6], [7, 3, 1, 2]]  # As many as the channels, and as the tokens.
PAD, OTHER_PAD = 0, 9

# How each kind of mask is declared, marks real and padded tokens, and becomes a bias.
_AS_BIAS = "m = Cast<to = 1>(mask) less = Sub(m, one) bias = Mul(less, large)"
MASKS = {
    "int": ("int64", np.int64([0, 1]), _AS_BIAS),
    "float": ("float", np.float32([0, 1]), _AS_BIAS),
    "true-for-padding": ("bool", np.array([True, False]), "bias = Where(mask, never, zero)"),
    "additive": ("float", np.float32([-1e9, 0]), "bias = Mul(mask, one)"),
}


def encoder(kind="int", sizes="B, T"):
    """Attention, then dense layers on [B*T, C] and [T, B, C]. Padding has huge embeddings."""
    table = normal(10, WIDTH)
    table[[PAD, OTHER_PAD]] *= 100
    dtype, _, bias = MASKS[kind]
    return parse(
        f"""(int64[{sizes}] ids, int64[{sizes}] types, {dtype}[{sizes}] mask)
            => (float[{sizes}, {WIDTH}] y) {{
            {bias}
            keys = Unsqueeze(bias, middle)
            words = Gather(table, ids)
            kinds = Gather(type_table, types)
            x = Add(words, kinds)
            [project] q = MatMul(x, w1)
            split = Reshape(q, by_head)
            heads = Transpose<perm = [0, 2, 1, 3]>(split)
            turned = Transpose<perm = [0, 2, 3, 1]>(split)
            products = MatMul(heads, turned)
            scores = Tanh(products)
            masked = Add(scores, keys)
            p = Softmax(masked)
            mixed = MatMul(p, heads)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            shape = Shape(x)
            joined = Reshape(back, shape)
            sum = Add(joined, x)
            flat = Reshape(sum, rows)
            [wide] h = Gemm(flat, w2, b2)
            r = Relu(h)
            unflat = Reshape(r, shape)
            time_first = Transpose<perm = [1, 0, 2]>(unflat)
            [last] z = MatMul(time_first, w3)
            y = Transpose<perm = [1, 0, 2]>(z)
        }}""",
        table=table,
        type_table=(2, WIDTH),
        **dict.fromkeys(["w1", "w2", "w3"], (WIDTH, WIDTH)),
        b2=(WIDTH,),
        middle=np.int64([1, 2]),
        by_head=np.int64([0, 0, HEADS, WIDTH // HEADS]),
        rows=np.int64([-1, WIDTH]),
        one=np.float32(1),
        zero=np.float32(0),
        large=np.float32(1e4),
        never=np.float32(-np.inf),
    )


def padded(length, kind="int", pad=PAD, left=False, sentences=SENTENCES):
    ids, types = np.full((len(sentences), length), pad), np.zeros((len(sentences), length), int)
    for row, words in enumerate(sentences):
        place = slice(length - len(words), None) if left else slice(len(words))
        ids[row, place], types[row, place] = words, np.arange(len(words)) >= 2
    return [ids, types, MASKS[kind][1][(ids != pad).astype(int)]]


def statistics(model, batches):
    loaded = calib.load_model(model)
    with record(batches, loaded.inputs) as recording:
        return collect.collect(loaded, recording)


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name, x in got.items():
        figures = [(each.size, each.low, each.high) for each in (x, wanted[name])]
        assert figures[0] == pytest.approx(figures[1], abs=1e-4), name
        assert x.quantile(0.7) == pytest.approx(wanted[name].quantile(0.7), abs=0.02), name


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_padding_leaves_the_statistics_of_the_sentences_alone(kind, left):
    model = encoder(kind)
    alone = statistics(model, [padded(len(x), kind, sentences=[x]) for x in SENTENCES])
    assert (alone["x"].size, alone["p"].size) == (10 * WIDTH, HEADS * (9 + 1 + 4 + 16))
    assert_same(statistics(model, [padded(4, kind, left=left)]), alone)
    assert_same(statistics(model, [padded(9, kind, OTHER_PAD, left)]), alone)


@pytest.mark.parametrize("sizes", ["4, 4", "1, 4", "3, 8", "B, 4"])
def test_fixed_sizes_may_equal_each_other_and_the_channels(sizes):
    wanted = statistics(encoder(), [padded(5)])
    got = statistics(encoder(sizes=sizes), [padded(int(sizes[-1]))])
    for name in ("x", "heads", "scores", "masked", "p", "flat", "r", "time_first", "y"):
        assert_same({name: got[name]}, {name: wanted[name]})


def test_refinement_sees_the_real_tokens_alone():
    def seen(batch):
        model = calib.load_model(encoder())
        with record([batch], model.inputs) as recording:
            workspace = Workspace(model, recording, MinMax(), {}, [])
            workspace.amplify_input(workspace.layers[-1:], np.float32([1, 2, 3, 4]))
            [tensors] = workspace.run([x.input.name for x in workspace.layers], "Looking")
            return [*tensors.values(), *(workspace.survey(x).power for x in workspace.layers)]

    short, long = seen(padded(4)), seen(padded(7, pad=OTHER_PAD, left=True))
    assert [x.shape for x in short[:3]] == [(10, WIDTH)] * 3
    for got, wanted in zip(long, short, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("sizes", ["B, {}", "4, {}", "B, T"])
def test_features_that_are_convolved_and_pooled_calibrate_alike(sizes):
    def ranges(length):
        shape = sizes.format(length)
        model = parse(
            f"""(float[{shape}, 4] x, float[{shape}, 1] m) => (float[{shape[0]}, 4] y) {{
                h = MatMul(x, w1)
                kept = Mul(h, m)
                channels_first = Transpose<perm = [0, 2, 1]>(kept)
                c = Conv(channels_first, w2)
                r = Relu(c)
                back = Transpose<perm = [0, 2, 1]>(r)
                again = Mul(back, m)
                pooled = ReduceSum<keepdims = 0>(again, time)
                y = MatMul(pooled, w1)
            }}""",
            w1=(4, 4),
            w2=(4, 4, 1),
            time=np.int64([1]),
        )
        mask, x = padded(length, "float")[2][..., None], normal(4, length, 4, scale=100)
        x[mask[..., 0] == 1] = normal(10, 4)
        found = calib.calibrate(model, [[x, mask]], refine="best")
        assert found.statistics["channels_first"].size == 40
        return [found.ranges[name] for name in ("x", "channels_first", "pooled")]

    np.testing.assert_allclose(ranges(7), ranges(4), atol=1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Add(x, m) y = MatMul(h, w)",
        "h = Add(x, m) so_far = CumSum(h, time) y = MatMul(so_far, w)",
        "h = Mul(x, m) mean = ReduceMean<axes = [1]>(h) g = Add(h, mean) y = MatMul(g, w)",
    ],
    ids=["token types", "token types in a causal model", "gaps to fill in"],
)
@pytest.mark.parametrize("sizes", ["B, T", "4, 4"])
def test_other_inputs_of_zeros_and_ones_are_no_padding(nodes, sizes):
    model = parse(
        f"(float[{sizes}, 4] x, float[{sizes}, 1] m) => (float[{sizes}, 4] y) {{ {nodes} }}",
        w=(4, 4),
        time=np.int64(1),
    )
    found = statistics(model, [[normal(4, 4, 4), padded(4, "float")[2][..., None]]])
    assert found["x"].size == found["h"].size == 64


def test_a_model_without_a_mask_is_not_run_for_one(monkeypatch):
    model = calib.load_model(
        parse("(float[B, T] a, float[B, T] b) => (float[B, T] y) { y = Add(a, b) }")
    )
    monkeypatch.setattr(padding, "Session", None)
    with record([[normal(2, 3), normal(2, 3)]], model.inputs) as recording:
        assert not padding.find_padding(model, recording).layouts


def test_padded_outputs_are_clipped_and_not_judged():
    model, data = encoder(), [padded(8)]
    calibration = calib.calibrate(model, data)
    assert calibration.ranges["x"][1] < 5
    rounds = {"warmup": 0, "iterations": 1, "repetitions": 1}
    report = calib.compare(
        model, calibration, data, backends=["onnxruntime"], precisions=["int8"], **rounds
    )
    assert report.rows[0].sqnr_db > 25
    assert report.passed
    layers = calib.inspect(model, calibration, data, backend="onnxruntime").layers
    assert min(min(x.sqnr_db, x.output_sqnr_db) for x in layers) > 25
