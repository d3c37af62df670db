"""Made-up results, with the names that are hardest to show."""

from dataclasses import replace

import numpy as np

import calib
from calib.comparison.gallery.keep import kept
from calib.comparison.gallery.records import Gallery
from calib.comparison.layers.records import Distribution, Evidence, LayerSensitivity
from calib.comparison.tasks.views import Answer, Box, View
from tests.comparison.test_report import CRASHED, FP32, GATE, INT8, SETUP

HOSTILE = (
    '</title></svg><script>alert(1)</script><img src="x.png" onerror=alert(1)>'
    "$\\frac{$ {{7*7}} | **b** [l](x) `c` &amp; \x1b[31m\u202e\ud800\uffff 卷积层"
)


def report(name=HOSTILE, layers=3, gate=GATE):
    timed = {"accuracy_interval": [0.73, 0.79], "fps_interval": [48.0, 52.0]}
    int8 = replace(INT8, backend=name, accuracy=0.755, drop=0.005, drop_interval=[-0.002, 0.012])
    rows = [
        replace(FP32, **timed),
        replace(int8, **timed, float_ops={f"{name}{n}": name for n in range(layers)}),
        replace(int8, backend="tensorrt", status="simulated", fps=None, reason=name),
        replace(CRASHED, reason=f"{name}\n{name}"),
    ]
    found = [
        LayerSensitivity(f"{name}{n}", "Conv", 35.0, 25.0 + n * 7 % 30, 0.01, 1 / layers, None)
        for n in range(layers)
    ]
    values = Distribution(name, found[0].name, [-1.0, 3.0], [5.0, 900.0, 0.0, 1.0], [-1.0, 1.0])
    setup = replace(SETUP, model=name, metric=name, host=name, shapes={name: [1]})
    evidence = Evidence(name, "asymmetric", 8, found, [values])
    return calib.Report(setup, gate, [gate.judge(row) for row in rows], evidence)


def gallery(name=HOSTILE, picture=None):
    """A sample of each kind: classes, boxes, masks, words and tokens."""
    picture = np.full((60, 80, 3), 128, np.uint8) if picture is None else picture
    classes = [Answer(classes=[(a, 0.7), (b, 0.2)]) for a, b in ((name, "cat"), ("cat", name))]
    dog, lost = Box(0.25, 0.5, 0.75, 1.0, "dog", 0.9), Box(0.7, -0.2, 1.3, 0.3, name, 0.6)
    mask = np.zeros((30, 40), int)
    mask[5:20, 5:20], mask[15:, 25:] = 1, 7
    masks = [Answer(mask=np.roll(mask, shift, axis=1)) for shift in (0, 3, 1)]
    words = [Answer(text=f"{verb} the {name} home") for verb in ("Take", "Bake", "take")]
    tokens = [Answer(tokens=[" sat", " on", " the", last]) for last in (" mat", name, " rug")]
    shown = [
        (View(*classes, Answer(classes=[("cat", None)]), summary=name), picture),
        (View(Answer(boxes=[dog, lost]), Answer(boxes=[dog])), picture),
        (View(*masks, class_names={1: name}, summary="IoU 0.62"), picture),
        (View(*words), None),
        (View(*tokens, prompt=f"The cat sat on the rug {name}"), None),
    ]
    return Gallery(name, [kept(number, *each, None) for number, each in enumerate(shown, 1)])


def sweep(name=HOSTILE):
    shared = {"model": name, "refine": "none", "scheme": "symmetric", "backend": "tvm"}
    shared |= {"status": "measured", "reason": None, "host": name, "reference_accuracy": 0.76}
    records = [
        shared
        | {"calibrator": calibrator, "samples": samples, "seed": seed, "fps": 50.0 + seed}
        | {"sqnr_db": base + samples / 8 + seed, "accuracy": base / 30 + seed / 100}
        for calibrator, base in ((name, 20), ("mse", 22))
        for samples in (8, 32)
        for seed in (0, 1)
    ]
    failed = {"calibrator": "mse", "samples": 64, "seed": 0, "status": "failed", "reason": name}
    return calib.SweepResults([*records, shared | failed])
