"""The benchmark's score and verdicts, on figures that are known."""

import os
from unittest import mock

import numpy as np
import pytest

with mock.patch.dict(os.environ):  # The package sets variables that the other tests must not see.
    from benchmarks import language
    from benchmarks.datasets import single_samples
    from benchmarks.score import comparable, worst_sqnr_db
    from benchmarks.scorecard import Row, Scorecard


def sqnr(got, wanted, mask=None):
    def read(outputs):
        return [{name: comparable(name, np.array(x), mask) for name, x in outputs.items()}]

    return worst_sqnr_db(read(got), read(wanted))


def test_the_worst_output_counts_and_only_logits_are_centred():
    wanted = {"logits": [[101.0, 99.0]], "boxes": [[10.0, 10.0]]}
    assert sqnr({"logits": [[1.1, -1.1]], "boxes": [[10.1, 10.1]]}, wanted) == pytest.approx(20)
    assert sqnr({"logits": [[1.1, -1.1]], "boxes": [[20.0, 20.0]]}, wanted) == pytest.approx(0)
    assert sqnr({"logits": [[1.1, -1.1]], "boxes": [[np.nan, 10.0]]}, wanted) == -np.inf


def test_padding_is_left_out():
    [[mask]] = single_samples([[np.ones((1, 1), int)]], [(1, 2)])
    got, wanted = {"hidden": [[[1.1], [500.0]]]}, {"hidden": [[[1.0], [7.0]]]}
    assert sqnr(got, wanted, mask) == pytest.approx(20)


def verdicts(rows, **facts):
    return {title: str(each) for title, each in Scorecard(rows, **facts).verdicts().items()}


def test_the_better_peer_sets_the_target():
    rows = {
        "nncf": Row(sqnr_db=10, fps=50, seconds=10),
        "nncf, exact sums": Row(sqnr_db=16),
        "ort-min-max": Row(sqnr_db=12, fps=100),
        "calibrate": Row(seconds=20),
        "tvm": Row(sqnr_db=19, fps=90),
        "openvino": Row(sqnr_db=18),
    }
    found = verdicts(rows)
    assert found["SQNR, TVM"] == "19.0 dB, +3.0 on the peers: met"
    assert found["SQNR, OpenVINO"] == "18.0 dB, +2.0 on the peers: MISSED"
    assert found["Speed, TVM"] == "0.90 x the peers: MISSED"
    assert found["Time to calibrate"] == "2.00 x NNCF: MISSED"
    assert verdicts(rows, searched=True)["Time to calibrate"].endswith(": met")


def test_nothing_is_met_without_its_figures():
    assert set(verdicts({}).values()) == {"not run"}
    rows = {"nncf": Row(failed=True), "ort-min-max": Row(sqnr_db=1), "tvm": Row(sqnr_db=30)}
    assert verdicts(rows)["SQNR, TVM"] == "30.0 dB: not run"


def test_a_language_model_is_held_to_each_peer_and_to_its_memory():
    rows = {
        "calib auto, tvm": language.Row(0.01, 0.89, 0.005, 80),
        "calib w4, tvm": language.Row(0.1, 0.8, 0.1, 50),
        "ort": language.Row(0.19, 0.7, 0.2, 50),
        "nncf-all": language.Row(0.11, 0.8, 0.1, 50),
    }
    assert list(language.misses(rows, {"calib w4, tvm": 2.1}, 0.5)) == [
        "calib auto, tvm keeps under 90% of next tokens",
        "calib w4, tvm diverges over 0.5 times as much as ort",
        "calib w4, tvm takes over twice the float weights plus 1 GB",
    ]
