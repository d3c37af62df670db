"""A model quantized for one backend."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from calib.backends.check import open_checked, save_checked
from calib.backends.export import Export, export
from calib.backends.process.handle import save_in_child
from calib.backends.quantized_pretrained import QuantizedPretrained
from calib.calibration import Calibration
from calib.calibration.planning import choose_backend
from calib.calibration.pretrained import calibrated_as_pretrained, calibrations_by_graph
from calib.errors import check_count
from calib.files import PathLike, atomic_write
from calib.graph import Model, ModelSource
from calib.graph.relax.convention import Convention
from calib.interface.base import Backend, Runner
from calib.plan.plan import Plan
from calib.text import counted


class QuantizedModel:
    """Run it with `open`, or write it out with `save`. Get one from `quantize`.

    Attributes:
        plan: The `Plan` that it follows. A Relay `(mod, params)` has none.
        scheme: How ranges were turned into scales and zero-points.
        float_ops: For each node that stayed float, why.
        integer_share: The share of the multiply-adds with weights that run in INT8, if known.
    """

    def __init__(
        self,
        backend: Backend,
        exported: Export,
        fixed_inputs: Sequence[str] = (),
        convention: Convention | None = None,
    ) -> None:
        self._fixed_inputs, self._convention = fixed_inputs, convention
        self._backend, self._program = backend, exported.program
        self.plan = exported.plan
        self.scheme = exported.scheme
        self.float_ops = dict(exported.float_ops)
        self.integer_share = exported.integer_share

    def open(self, threads: int | None = None) -> Runner:
        """Build the model in this process. Use the result in a `with` block, and call it.

        Each build is checked on a synthetic input, and raises `BackendError` if it is wrong.
        """
        check_count("threads", threads, optional=True)
        self._backend.require()
        runner = open_checked(self._backend, self._program, threads)
        runner._fixed_inputs = self._fixed_inputs
        return runner

    def save(self, path: PathLike) -> None:
        """Write the file to deploy: ONNX for ONNX Runtime, a shared library for TVM.

        If this machine can run the file, it is checked before it replaces an existing one.
        """
        save = save_in_child if self._backend.interpreter() else save_checked
        with atomic_write(path) as scratch:
            save(self._backend, self._program, scratch)

    def relax_module(self, stage: Literal["before", "after"] = "after") -> Any:
        """The `tvm.IRModule` for the opt shapes, `"before"` or `"after"` calib's passes.

        Before them it is the Q/DQ graph in plain Relax operators; after, what `open` compiles.
        If the model was a Relax module, this one is called in the same way.
        """
        module = self._backend.relax_module(self._program, stage)
        return module if self._convention is None else self._convention.apply(module)

    def __str__(self) -> str:
        share, nodes = self.integer_share, counted(len(self.float_ops), "float node")
        work = "" if share is None else f"{share:.1%} of the weight multiply-adds in INT8, "
        return f"{self._backend.label}, {self.scheme}: {work}{nodes}"


def quantize(
    model: ModelSource,
    calibration: Calibration,
    backend: str | Backend | None = None,
    *,
    plan: Plan | None = None,
    scheme: str | None = None,
    target: str | None = None,
    shapes: Mapping[str, Any] | None = None,
    processor: Any = None,
) -> Any:
    """Apply a calibration to its model. No data is needed.

    The result is a `QuantizedModel`, or for a Hugging Face model a `QuantizedPretrained`.

    Args:
        model: The model that was calibrated.
        calibration: From `calibrate` or `Calibration.load`.
        backend: A name, or what `calib.backend` makes of one. By default the plan's, or
            `"onnxruntime"`.
        plan: From `calibration.plan`, changed or not. It sets the scheme and the target.
        scheme: `"asymmetric"` or `"symmetric"`; by default the best that the backend can run.
        target: The one kind of CPU to build for. Without it, an ONNX or OpenVINO file suits any
            CPU, and a TVM library this machine's.
        shapes: For each input a shape or `(min, opt, max)`; by default those of the calibration.
        processor: As for `calibrate`.
    """
    if not (pretrained := calibrated_as_pretrained(model, calibration, processor)):
        return _quantize_graph(model, calibration, backend, plan, scheme, target, shapes)
    graphs = calibrations_by_graph(calibration, plan=plan, shapes=shapes)
    if graphs.keys() < pretrained.graphs.keys():  # The user picked one graph of several.
        return _quantize_graph(pretrained, calibration, backend, plan, scheme, target, shapes)
    quantized = {
        name: _quantize_graph(pretrained, each, backend, plan, scheme, target, shapes)
        for name, each in graphs.items()
    }
    return QuantizedPretrained(pretrained, quantized)


def _quantize_graph(
    model: ModelSource,
    calibration: Calibration,
    backend: str | Backend | None,
    plan: Plan | None,
    scheme: str | None,
    target: str | None,
    shapes: Mapping[str, Any] | None,
) -> QuantizedModel:
    chosen, loaded = choose_backend(backend, plan, target), calibration.model_for(model)
    folder = Path(tempfile.mkdtemp(prefix="calib-"))
    try:
        exported = export(
            chosen,
            loaded,
            calibration,
            folder,
            precision="int8",
            scheme=scheme,
            target=target,
            shapes=shapes,
            plan=plan,
        )
    except BaseException:
        shutil.rmtree(folder)
        raise
    # The program outlives the quantized model for as long as a runner still holds it.
    weakref.finalize(exported.program, shutil.rmtree, folder, ignore_errors=True)
    convention = loaded.convention if isinstance(loaded, Model) else None
    return QuantizedModel(chosen, exported, loaded.fixed_inputs, convention)
