"""Putting cases through calib's public API, beside a small INT8 layer, and judging the outcome."""

import re
import traceback
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import compose

import calib
from tests.graphs import normal, parse, sqnr
from tests.operators.cases import difference

RIGHT, REFUSED = "right", "refused"
# "caught" is a wrong value that the build's own check stopped; "obscure" names no operator.
FAULTS = ("caught", "obscure", "wrong", "crashed")

# These cases run in INT8 themselves.
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
_LEAST_DECIBELS = 25
_SIDE_INPUT, _SIDE_WEIGHTS = normal(1, 8), normal(8, 4)


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def try_cases(cases, backend):
    """An outcome for each case. They share a model, so an error is the outcome of them all."""
    model, inputs = _side_by_side(cases), [*(case.input for case in cases), _SIDE_INPUT]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = calib.load_model(model)
            calibration = calib.calibrate(loaded, [list(map(_finite, inputs))])
            with calib.quantize(loaded, calibration, backend).open(threads=1) as runner:
                *outputs, side = runner(inputs)
    except calib.CalibError as error:
        return [judge_error(case.operators, str(error)) for case in cases]
    except Exception:
        return [Outcome("crashed", traceback.format_exc(limit=-2))] * len(cases)
    if fault := _int8_difference(_SIDE_INPUT @ _SIDE_WEIGHTS, side):
        return [Outcome("wrong", f"the layer beside it: {fault}")] * len(cases)
    remaining = iter(outputs)
    return [_judge_values(case, [next(remaining) for _ in case.expected]) for case in cases]


def _finite(array):
    """Calibration refuses data with NaN, but the model must take it when it runs."""
    return np.where(np.isfinite(array), array, array.dtype.type(1))


def _side_by_side(cases):
    side = parse("(float[1, 8] a) => (float[1, 4] b) { b = MatMul(a, w) }", w=_SIDE_WEIGHTS)
    graphs = [*(case.model.graph for case in cases), side.graph]
    whole = onnx.GraphProto(name="cases")
    for index, graph in enumerate(graphs):
        renamed = compose.add_prefix_graph(graph, f"c{index}_")
        renamed.ClearField("name")
        whole.MergeFrom(renamed)
    opsets = {"": 17}
    opsets.update((each.domain, each.version) for case in cases for each in case.model.opset_import)
    return onnx.helper.make_model(
        whole,
        ir_version=max(case.model.ir_version for case in cases),
        opset_imports=[onnx.helper.make_opsetid(*each) for each in opsets.items()],
    )


def judge_error(operators, message):
    if "differs from" in message:
        return Outcome("caught", message)
    is_named = any(re.search(rf"\b{operator}\b", message) for operator in operators)
    return Outcome(REFUSED if is_named else "obscure", message)


def _judge_values(case, outputs):
    compare = _int8_difference if _LAYERS.intersection(case.operators) else difference
    for index, (wanted, got) in enumerate(zip(case.expected, outputs, strict=True)):
        if fault := compare(wanted, got):
            return Outcome("wrong", f"output {index}: {fault}")
    return Outcome(RIGHT)


def _int8_difference(wanted, got):
    is_alike = (wanted.shape, wanted.dtype) == (got.shape, got.dtype)
    return None if is_alike and sqnr(wanted, got) > _LEAST_DECIBELS else difference(wanted, got)
