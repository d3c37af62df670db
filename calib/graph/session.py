"""Running a float model on ONNX Runtime, to see inside it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from calib.errors import ModelError
from calib.graph.editing import QDQ, name_of, prune
from calib.graph.storage import write_onnx
from calib.logs import quiet_session_options

_NEWEST_QUANTIZER_OPSET = 27  # It has no kernel for a QuantizeLinear that is stamped later.
_OWN_DOMAIN = "com.microsoft"


class Session:
    """Gives the named tensors of a model for one batch at a time."""

    def __init__(
        self,
        model: ir.Model,
        tensors: Sequence[str],
        *,
        optimise: bool = True,
        literal: bool = False,
    ) -> None:
        """If `literal`, Q/DQ pairs are computed as written, and never become integer kernels."""
        probed = model.clone()
        values = ir.convenience.create_value_mapping(probed.graph, include_subgraphs=False)
        probed.graph.outputs.clear()
        probed.graph.outputs.extend(values[name] for name in tensors)
        prune(probed.graph)
        use_known_quantizers(probed)
        self._inputs = [name_of(v) for v in probed.graph.inputs if not v.is_initializer()]

        options = quiet_session_options()
        options.enable_mem_pattern = False  # It allocates a second time, after the first run.
        # Between runs the cores belong to NumPy.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if literal:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The session may map the weights from this folder, so it lives as long.
        self._folder = tempfile.TemporaryDirectory(prefix="calib-", ignore_cleanup_errors=True)
        path = Path(self._folder.name, "model.onnx")
        write_onnx(probed, path, split=True)
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            self._folder.cleanup()
            raise ModelError(f"ONNX Runtime cannot load the float model: {error}") from error

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(None, dict(zip(self._inputs, inputs, strict=True)))
        except Exception as error:
            shapes = ", ".join(str(list(array.shape)) for array in inputs)
            raise ModelError(f"the float model fails on inputs of {shapes}: {error}") from error

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        del self._session
        self._folder.cleanup()


def use_known_quantizers(model: ir.Model) -> None:
    """Where one operator needs the newest opset, take the runtime's own Q/DQ, which has none."""
    if model.opset_imports.get("", 0) <= _NEWEST_QUANTIZER_OPSET:
        return
    model.opset_imports[_OWN_DOMAIN] = 1
    for node in model.graph.all_nodes():
        if node.op_type in QDQ:
            node.domain = _OWN_DOMAIN
