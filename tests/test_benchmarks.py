"""The benchmark's score and verdicts, on figures that are known."""

import os
from unittest import mock

import numpy as np
import pytest

with mock.patch.dict(os.environ):  # The package sets variables that the other tests must not see.
    from benchmarks import language, targets
    from benchmarks.datasets import single_samples
    from benchmarks.kept import kept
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


def raced(ratio, **figures):
    fps = {targets.OURS: 100 * ratio, "OpenVINO INT8, f32": 100, "ONNX Runtime INT8, min-max": 50}
    return targets.Figures({setting: dict(fps) for setting in targets.SETTINGS}, **figures)


def missed(name, figures):
    return [title for title, each in targets.verdicts(name, figures).items() if each.is_missed]


def test_each_speed_has_its_own_target():
    assert missed("resnet18", raced(1.15, roofline_share=0.5)) == ["x best peer"]
    assert missed("resnet18", raced(1.05)) == ["x best peer", "At batch 8", "On one thread"]
    assert missed("mobilenetv3", raced(1.25, roofline_share=0.5)) == ["Of the roofline"]
    figures = raced(1.25, compile_seconds=11, earlier_compile_seconds=20)
    assert missed("resnet50", figures) == ["x earlier compile"]
    for relay, titles in ((49, ["Relay x ORT INT8"]), (51, [])):
        (figures := raced(1.25)).fps[targets.HEADLINE][targets.RELAY] = relay
        assert missed("resnet50", figures) == titles


def test_the_mean_is_geometric():
    assert targets.are_met({"a": raced(1.25), "b": raced(1.6)})
    models = {"a": raced(1.21), "b": raced(1.6)}
    assert not targets.are_met(models)
    assert "| b | 160.0 | 1.60 | 1.60 | 1.60 |" in targets.table(models)
    assert "over the best peer: **1.39**" in targets.table(models)


def test_a_peer_that_fails_does_not_flatter():
    models = {"a": raced(2), "b": raced(2, failures=["crash"], peer_failed={targets.HEADLINE})}
    assert not targets.are_met(models)
    assert "| b | 200.0 | - | 2.00 | 2.00 |" in targets.table(models)
    assert "over the best peer: -." in targets.table(models)
    assert "FAILED b, crash" in targets.table(models)


def test_a_file_is_kept_until_its_model_its_data_or_its_recipe_changes(tmp_path):
    (source := tmp_path / "model.onnx").write_text("one")
    written = []

    def get(value=1, recipe="a"):
        def write(path):
            written.append(path)
            path.write_text(str(len(written)))

        return kept(source, ".out", [{"x": np.array(value)}], recipe, write).read_text()

    assert [get(), get(), get(value=2), get(value=2, recipe="b")] == ["1", "1", "2", "3"]
    source.write_text("another")
    assert get(value=2, recipe="b") == "4"
    assert len(list((tmp_path / "model").iterdir())) == 1
