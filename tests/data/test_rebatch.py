import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.data import Batch, as_loader, random_loader
from calib.data.rebatch import first_samples, fit_batch, rebatch
from tests.data.helpers import ramp, recorded, spec


def test_a_free_batch_axis_takes_the_batch_itself():
    batch = Batch([ramp(5, 1)], None, 5)
    [piece] = fit_batch(batch, [spec("x", "N", 1)])
    assert piece is batch


def test_a_short_piece_is_padded_with_its_first_sample():
    pieces = list(fit_batch(Batch([ramp(10, 1)], np.arange(10), 10), [spec("x", 4, 1)]))
    assert [piece.samples for piece in pieces] == [4, 4, 2]
    assert pieces[-1].inputs[0].ravel().tolist() == [8, 9, 8, 8]
    assert pieces[-1].labels.tolist() == [8, 9]


def test_inputs_without_a_batch_axis_stay_whole():
    specs = [spec("size", 2), spec("scale"), spec("x", 1, 3)]
    batch = Batch([np.array([4, 5]), np.array(0.5), ramp(2, 3)], None, 2)
    assert [[x.tolist() for x in piece.inputs] for piece in fit_batch(batch, specs)] == [
        [[4, 5], 0.5, [[0, 1, 2]]],
        [[4, 5], 0.5, [[3, 4, 5]]],
    ]
    [both] = rebatch([batch, batch], 4, [*specs[:2], spec("x", "N", 3)])
    assert [x.shape for x in both.inputs] == [(2,), (), (4, 3)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 9))
def test_regrouping_keeps_every_sample_with_its_label(sizes, size):
    total = sum(sizes)
    parts = np.split(np.arange(total), np.cumsum(sizes)[:-1])
    batches = list(rebatch((Batch([p[:, None]], p, len(p)) for p in parts), size))
    assert [b.samples for b in batches] == [min(size, total - i) for i in range(0, total, size)]
    assert np.concatenate([b.labels for b in batches]).tolist() == list(range(total))
    assert all(np.array_equal(b.inputs[0][:, 0], b.labels) for b in batches)


def test_batches_that_differ_are_not_joined():
    lengths = [Batch([ramp(1, n)], None, 1) for n in (3, 3, 7, 5)]
    assert [b.inputs[0].shape for b in rebatch(lengths, 4)] == [(2, 3), (1, 7), (1, 5)]
    settings = [Batch([ramp(1, 2), np.array(scale)], None, 1) for scale in (1, 1, 2)]
    assert [(b.samples, b.inputs[1].item()) for b in rebatch(settings, 4)] == [(2, 1), (1, 2)]


def test_a_loader_may_reuse_its_buffer():
    def batches():
        buffer = np.zeros((1, 1))
        for value in range(3):
            buffer[:] = value
            yield Batch([buffer], None, 1)

    [batch] = rebatch(batches(), 3)
    assert batch.inputs[0].ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("size", "sizes"), [(1, [1] * 7), (3, [3, 3, 1]), (8, [7])])
def test_a_state_is_regrouped_along_its_own_batch_axis(order, size, sizes):
    x, state = ramp(8, 8), ramp(2, 8, 8)
    specs = [spec("x", "N", 8), spec("state", 2, "N", 8)][::order]
    fours = [{"x": x[i : i + 4], "state": state[:, i : i + 4]} for i in (0, 4)]
    batches = recorded(as_loader(fours, batch_size=size, labels=np.arange(8), limit=7), *specs)
    assert [batch.samples for batch in batches] == sizes
    for batch in batches:
        got_x, got_state = batch.inputs[::order]
        assert np.array_equal(got_x, x[batch.labels])
        assert np.array_equal(got_state, state[:, batch.labels])


def test_noise_follows_a_states_batch_axis():
    specs = [spec("x", "N", 8), spec("state", 2, "N", 8)]
    [inputs] = random_loader(specs, samples=3)
    assert [x.shape for x in inputs] == [(3, 8), (2, 3, 8)]


@pytest.mark.parametrize(("declared", "shape"), [(("N", "N"), (4, 4)), ((2, "?", 8), (2, 4, 8))])
def test_a_batch_that_another_axis_may_count_stays_whole(declared, shape):
    specs = [spec("x", "N", 8), spec("other", *declared)]
    batch = Batch([ramp(4, 8), ramp(*shape)], None, 4)
    regrouped = [*rebatch([batch], 1, specs), *rebatch([batch, batch], 8, specs)]
    pieces = [*regrouped, *first_samples([batch], 2, specs)]
    assert [piece is batch for piece in pieces] == [True] * 4
