"""Holding a backend to random networks. The draw `pooling-7` is that family with that seed."""

import traceback
import warnings

import numpy as np

import calib
from calib.backends.targets import CPU_TARGETS
from tests.graphs import normal, run, sqnr
from tests.operators.families import FAMILIES
from tests.operators.trial import RIGHT, Outcome, judge_error

_AGAINST_FLOAT = 18  # dB
# Rounding could hide a wrong kernel, so a build must also match its own Q/DQ graph, read literally.
_AGAINST_OWN_GRAPH = 32
_FOR_EVERY_TARGET = ("chain", "head")


def draw_names(seeds):
    return [f"{family}-{seed}" for seed in seeds for family in FAMILIES]


def try_draw(name, backend):
    family, seed = name.split("-")
    graph = FAMILIES[family](int(seed))
    if int(seed) % 3 == 0:  # Runtimes choose other kernels when every size is fixed.
        graph.declared = list(graph.shapes["x"])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fault = _fault(graph, backend, CPU_TARGETS if family in _FOR_EVERY_TARGET else [None])
    except calib.CalibError as error:
        operators = {node.op_type for node in graph.model().graph.node}
        verdict, detail = judge_error(operators, str(error))
    except Exception:
        verdict, detail = "crashed", traceback.format_exc(limit=-2)
    else:
        verdict, detail = ("wrong", fault) if fault else (RIGHT, "")
    return Outcome(verdict, detail and f"{detail}\n{graph}")


def _fault(graph, backend, targets):
    source, batch = graph.model(), graph.declared[0]
    samples = normal(8, *graph.sample)
    x = samples[: graph.pick(1, 2, 5) if batch == "N" else batch]
    model, wanted = calib.load_model(source), run(source, x)
    batches = [[samples[:2]], [samples[2:]]]
    # With "auto", a layer that a backend gets wrong in INT8 might not be in INT8.
    calibration = calib.calibrate(model, batches, calibrator="min-max", formats="w8a8")
    scheme = graph.pick(*calib.backend(backend).schemes)
    for target in targets:
        if target is not None and not calib.backend(backend).knows(target):
            continue
        try:
            quantized = calib.quantize(
                model, calibration, backend, scheme=scheme, target=target, shapes={"x": x.shape}
            )
            runner = quantized.open(threads=1)
        except calib.BackendUnavailableError:
            if target in (None, "portable"):
                raise
            continue  # This CPU lacks the target's instructions.
        with runner:
            got = runner([x])
        literal = run(quantized._program.graph, x)
        for other, least, what in (
            (wanted, _AGAINST_FLOAT, "float"),
            (literal, _AGAINST_OWN_GRAPH, "its own graph"),
        ):
            if fault := _shortfall(other, got, least):
                return f"{fault} against {what}, {scheme}, target {target}"
    return None


def _shortfall(wanted, got, least):
    for a, b in zip(wanted, got, strict=True):
        if a.shape != b.shape:
            return f"shape {b.shape} for {a.shape}"
        # A tensor that is all but zero has no signal to measure against.
        if not (np.allclose(a, b, atol=1e-5) or sqnr(a, b) > least):
            return f"{sqnr(a, b):.1f} dB"
    return None
