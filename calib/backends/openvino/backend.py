"""The backend. A model is always run from the files that `save` would write."""

import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.backends.openvino.library import compile_model, int8_weights_saturate
from calib.backends.targets import CPU_TARGETS, needs_paired_weights, require_exact_sums
from calib.errors import BackendError, OptionError
from calib.interface.base import Backend, Program, Runner

if TYPE_CHECKING:
    from calib.plan.placement import Placement

_INT32 = np.iinfo(np.int32)


class OpenVinoBackend(Backend):
    """Standard Q/DQ, which OpenVINO lowers to its integer kernels."""

    name = "openvino"
    module = "openvino"
    extra = "openvino"
    targets = CPU_TARGETS
    builds_for_any_shape = True

    def placement(self, target: str | None) -> "Placement":
        from calib.backends import kernel_rows

        return kernel_rows.openvino(needs_paired_weights(target))

    def open(self, program: Program, threads: int | None) -> Runner:
        require_exact_sums(program, int8_weights_saturate)
        folder = tempfile.TemporaryDirectory(prefix="calib-", ignore_cleanup_errors=True)
        path = Path(folder.name, "model.xml")
        try:
            self.save(program, path)
            # The file asks for float32 too, but nodes that OpenVINO fuses may forget that.
            settings = {"INFERENCE_NUM_THREADS": threads or 0, "INFERENCE_PRECISION_HINT": "f32"}
            return OpenVinoRunner(program, path, settings, folder)
        except RuntimeError as error:
            folder.cleanup()
            raise BackendError(f"cannot write {path} (is the disk full?): {error}") from error
        except BaseException:
            folder.cleanup()
            raise

    def open_saved(self, program: Program, path: Path) -> Runner:
        """Load with no settings, so that the check fails a file that would need any."""
        require_exact_sums(program, int8_weights_saturate)
        return OpenVinoRunner(program, path, {})

    def save(self, program: Program, path: Path) -> None:
        from calib.backends.openvino.conversion import convert

        if path.suffix != ".xml":
            raise OptionError(f"OpenVINO's models are named *.xml, not {path.name!r}")
        convert(program.graph, path, needs_paired_weights(program.target))


class OpenVinoRunner(Runner):
    def __init__(
        self,
        program: Program,
        path: Path,
        settings: dict[str, Any],
        folder: "tempfile.TemporaryDirectory[str] | None" = None,
    ) -> None:
        from calib.backends.openvino.conversion import widened_outputs

        super().__init__(program.inputs)
        self._request = compile_model(path, settings).create_infer_request()
        self._folder = folder  # The weights in it are mapped.
        # A model that was saved and is opened again has no ONNX file.
        self._widened = [] if program.graph.suffix == ".xml" else widened_outputs(program.graph)
        self._lock = threading.Lock()

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        for spec, array in zip(self.inputs, inputs, strict=True):
            if _exceeds_int32(array):
                raise BackendError(
                    f"OpenVINO computes integers in 32 bits, and {spec.name!r} holds larger ones"
                )
        with self._lock:
            if self._request is None:
                raise BackendError("This runner is closed.")
            try:
                outputs = list(self._request.infer(inputs).to_tuple())
            except RuntimeError as error:
                raise BackendError(f"OpenVINO cannot run the model: {error}") from error
        for index in self._widened:
            outputs[index] = outputs[index].astype(np.float64)
        return outputs

    def close(self) -> None:
        self._request = None
        if self._folder is not None:
            self._folder.cleanup()


def _exceeds_int32(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iu" or np.can_cast(array.dtype, np.int32) or not array.size:
        return False
    return int(array.min()) < _INT32.min or int(array.max()) > _INT32.max
