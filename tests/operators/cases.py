"""ONNX's own operator tests, as files that any Python can read."""

import json
import shutil
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tests.graphs import run

FOLDER = Path(__file__).parents[2] / "build/operators"
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "ConvInteger", "MatMulInteger")


@dataclass(frozen=True)
class Case:
    """A model with one input; the others have become constants."""

    name: str
    model: onnx.ModelProto
    input: np.ndarray
    expected: list[np.ndarray]

    @classmethod
    def load(cls, path):
        with np.load(path.with_suffix(".npz")) as stored:
            first, *expected = stored.values()
        return cls(path.stem, onnx.load(path), first, expected)

    def save(self, folder):
        onnx.save(self.model, folder / f"{self.name}.onnx")
        np.savez(folder / f"{self.name}.npz", self.input, *self.expected)

    @property
    def operators(self):
        return list(dict.fromkeys(node.op_type for node in self.model.graph.node))

    @property
    def opset(self):
        return max((each.version for each in self.model.opset_import if not each.domain), default=0)

    def at_opset(self, newest):
        """Newer opsets mostly add types, so a case may mean the same under an older one."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for opset in model.opset_import:
            if not opset.domain and opset.version > newest:
                opset.version = newest
                model.ir_version = onnx.helper.find_min_ir_version_for([opset])
        return replace(self, model=model)

    def passes_on_plain_runtime(self):
        try:
            outputs = run(self.model, self.input)
        except Exception:  # ONNX Runtime's errors share no base class.
            return False
        return not any(map(difference, self.expected, outputs))


@dataclass(frozen=True)
class Entry:
    """What is known of a case without reading it."""

    path: Path
    operator: str
    opset: int
    dtype: str


def difference(wanted, got):
    """How `got` differs by more than floating-point rounding, if it does."""
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind == "f":
        rtol, atol = (4e-3, 1e-3) if wanted.dtype == np.float16 else (1e-3, 1e-5)
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        same = np.isclose(got, wanted, rtol, atol * min(max(largest, 0.1), 100), equal_nan=True)
    else:
        same = got == wanted
    if same.all():
        return None
    return f"{np.sum(~same)} of {same.size} values, as {got[~same][0]} for {wanted[~same][0]}"


def catalogue():
    """Every case by name. They are collected once for each release of onnx and ONNX Runtime."""
    folder = FOLDER / f"onnx-{onnx.__version__}-onnxruntime-{onnxruntime.__version__}"
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=FOLDER))
        index = {}
        for case in _collect():
            case.save(scratch)
            operator = next(op for op in reversed(case.operators) if op != "Constant")
            index[case.name] = [operator, case.opset, str(case.input.dtype)]
        (scratch / "index.json").write_text(json.dumps(index, sort_keys=True))
        try:
            scratch.replace(folder)
        except OSError:  # Another process collected them meanwhile.
            shutil.rmtree(scratch)
    index = json.loads((folder / "index.json").read_text())
    return {name: Entry(folder / f"{name}.onnx", *facts) for name, facts in index.items()}


def _collect():
    """The cases on tensors of NumPy's own numbers that plain ONNX Runtime passes."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose.
        tests = collect_testcases(None)
    for test in tests:
        inputs, outputs = (list(map(_as_array, each)) for each in test.data_sets[0])
        if (
            not inputs
            or not all(map(_is_ordinary, (*inputs, *outputs)))
            or inputs[0].shape[:1] == (0,)  # There would be no sample to calibrate on.
            or "_expanded" in test.name  # The same case again, as the operator's function body.
            or any(part in node.op_type for node in test.model.graph.node for part in _QUANTIZED)
        ):
            continue
        graph = test.model.graph
        for value, array in zip(graph.input[1:], inputs[1:], strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        del graph.input[1:]
        test.model.ir_version = max(test.model.ir_version, 4)  # Before 4, weights had to be inputs.
        case = Case(test.name.removeprefix("test_"), test.model, inputs[0], outputs)
        # ONNX Runtime refuses the opset that ONNX has only just released.
        forms = (case, case.at_opset(onnx.defs.onnx_opset_version() - 1))
        yield from [form for form in forms if form.passes_on_plain_runtime()][:1]


def _as_array(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def _is_ordinary(array):
    is_numpy = isinstance(array, np.ndarray)
    return is_numpy and array.dtype.kind in "fiub" and array.dtype.type.__module__ == "numpy"
