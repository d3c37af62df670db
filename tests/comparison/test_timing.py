import pytest

from calib.comparison import timing
from calib.errors import BackendError, CalibWarning


class Scripted:
    """Reports 1 ms, 2 ms and so on for the runs of a turn, so that no clock is involved."""

    def __init__(self, name, log, turns=99):
        self.name, self.log, self.turns = name, log, turns

    def time(self, inputs, iterations):
        if self.log.count(self.name) == self.turns:
            raise BackendError("worn out")
        self.log.append(self.name)
        return [(run + 1) / 1000 for run in range(iterations)]


@pytest.fixture
def log(monkeypatch):
    events = []
    monkeypatch.setattr(timing, "wait_until_idle", lambda: events.append(".") or True)
    return events


def test_runners_take_turns_with_a_rest_between(log):
    runners = {name: Scripted(name, log) for name in "abc"}
    timings = timing.time_side_by_side(runners, [], warmup=2, iterations=3, repetitions=2)
    assert "".join(log) == "...a.b.c.b.c.a."
    assert timings["a"].rounds == [[0.003, 0.004, 0.005]] * 2
    assert (timings["a"].median_ms, timings["a"].p95_ms) == pytest.approx((4, 5))


def test_a_failing_runner_leaves_the_rounds(log):
    runners = {"a": Scripted("a", log, turns=1), "b": Scripted("b", log)}
    timings = timing.time_side_by_side(runners, [], repetitions=3)
    assert len(timings["b"].rounds) == 3
    with pytest.raises(BackendError, match="worn out"):
        _ = timings["a"].median_ms


def test_a_pool_that_never_sleeps_is_reported_once(monkeypatch):
    monkeypatch.setattr(timing, "wait_until_idle", lambda: False)
    with pytest.warns(CalibWarning, match="a keeps the CPU busy") as caught:
        timing.time_side_by_side({"a": Scripted("a", [])}, [])
    assert len(caught) == 1
