import tracemalloc

import numpy as np
import pytest

import calib
from calib.comparison.tasks.neighbours import Recall
from tests.comparison.models import calibrate, compare, features, graph
from tests.comparison.test_gate import judged, noisy
from tests.graphs import normal

VECTORS = normal(200, 64)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embedded(wanted, got, **options):
    return judged({"y": wanted}, {"y": got}, **{"task": "embedding", **options})


@pytest.mark.parametrize("samples", [1, 5, 200])
def test_a_sound_embedding_passes_and_a_ruined_one_fails(samples):
    vectors = VECTORS[:samples]
    assert embedded(vectors, noisy(vectors, 18)).passed
    assert "1 - cosine is" in embedded(vectors, noisy(vectors, 6)).reason
    assert embedded(vectors, 0 * vectors).passed is False


def test_the_figures_are_the_mean_cosine_and_the_recall_of_neighbours():
    def neighbours(vectors):
        return np.argsort(-unit(vectors) @ unit(vectors).T, axis=1)[:, 1:11]

    got = noisy(VECTORS, 12)
    cosine = (unit(got) * unit(VECTORS)).sum(axis=1).mean()
    kept = [len({*a} & {*b}) for a, b in zip(neighbours(got), neighbours(VECTORS), strict=True)]
    row = embedded(VECTORS, got)
    expected = {"cosine": cosine, "recall_at_10": np.mean(kept) / 10}
    assert row.metrics == pytest.approx(expected, abs=1e-3)
    assert row.drop_interval[0] < row.drop == pytest.approx(1 - cosine, abs=1e-6)
    assert row.drop < row.drop_interval[1]


def test_length_does_not_count():
    assert embedded(VECTORS, VECTORS * 0.75).passed


def test_a_direction_that_all_vectors_share_hides_no_noise():
    row = embedded(VECTORS + 30, noisy(VECTORS, -3) + 30)
    assert (row.metrics["cosine"] > 0.99, row.passed) == (True, False)


def test_copies_of_a_sample_are_equally_good_neighbours():
    vectors = np.repeat(VECTORS[:4], 20, axis=0)
    assert embedded(vectors, noisy(vectors, 30)).metrics["recall_at_10"] == 1


def test_max_drop_bounds_the_cosine():
    assert not embedded(VECTORS, noisy(VECTORS, 20), max_drop=0.001).passed
    assert embedded(VECTORS, noisy(VECTORS, 10), max_drop=0.1).passed


@pytest.mark.parametrize(("pooling", "token"), [("first", 0), ("last", -1)])
def test_one_token_may_stand_for_the_sample(pooling, token):
    tokens = normal(8, 3, 16)
    got = -tokens
    got[:, token] = tokens[:, token]
    assert embedded(tokens, got, task=calib.task("embedding", pooling=pooling)).drop == 0
    assert embedded(tokens, got).drop > 0.5


def test_padded_tokens_are_left_out_of_the_mean():
    model = graph(
        "(float[N, T, 16] x, int64[N, T] attention_mask) => (float[N, T, 10] last_hidden_state)",
        """mask = Cast<to = 1>(attention_mask)  weights = Unsqueeze(mask, last)
        real = Mul(x, weights)  context = ReduceMean<axes = [1]>(real)
        mixed = Add(x, context)  last_hidden_state = MatMul(mixed, w)""",
        last=np.int64([2]),
    )
    x, mask = features(24, 6), np.tile(np.int64([1, 1, 1, 1, 0, 0]), (24, 1))
    calibration = calibrate(model, [{"x": x, "attention_mask": mask}])
    x[:, 4:] = 1000  # Far beyond the calibrated range.
    report = compare(model, calibration, [{"x": x, "attention_mask": mask}], precisions=["int8"])
    assert (report.setup.task, report.setup.task_choice) == ("embedding", "evident")
    assert report.rows[0].metrics["cosine"] > 0.999


def test_the_neighbours_take_no_more_memory_for_more_samples():
    def peak(batches):
        recall = Recall()
        tracemalloc.start()
        for _ in range(batches):
            recall.update(unit(VECTORS), unit(VECTORS))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(50) < 1.05 * peak(5)
