"""Running a float model on ONNX Runtime, to see inside it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from calib.errors import ModelError
from calib.graph.editing import QDQ, name_of, prune
from calib.graph.memory import return_pages
from calib.graph.storage import weight_bytes, write_onnx
from calib.logs import quiet_session_options

_NEWEST_QUANTIZER_OPSET = 27  # ONNX Runtime has no QuantizeLinear kernel for later opsets.
_OWN_DOMAIN = "com.microsoft"
LARGE_MODEL, _LARGE_MATRIX = 2**27, 2**18  # In bytes.


class Session:
    """Gives the named tensors of a model for one batch at a time."""

    def __init__(
        self,
        model: ir.Model,
        tensors: Sequence[str],
        *,
        optimise: bool = True,
        literal: bool = False,
        feed_weights: bool = False,
        threads: int | None = None,
    ) -> None:
        """Load the model on ONNX Runtime, with `tensors` as its outputs.

        If `literal`, Q/DQ pairs are computed as written, and never become integer kernels. With
        `feed_weights`, and in any large model, matrices are fed as inputs and read in place. The
        runtime would otherwise hold two more copies: the file, and its packed weights.
        `threads` counts the caller, and several callers at once share the others.
        """
        probed = model.clone()
        values = ir.convenience.create_value_mapping(probed.graph, include_subgraphs=False)
        probed.graph.outputs.clear()
        probed.graph.outputs.extend(values[name] for name in tensors)
        prune(probed.graph)
        use_known_quantizers(probed)
        self._inputs = [name_of(v) for v in probed.graph.inputs if not v.is_initializer()]
        self._weights = _matrices_as_inputs(probed.graph, 0 if feed_weights else LARGE_MODEL)

        options = quiet_session_options()
        options.intra_op_num_threads = threads or 0
        options.enable_mem_pattern = False  # It allocates a second time, after the first run.
        # Idle threads must not spin between runs, while NumPy needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if literal:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        types = {value.dtype for value in probed.graph.initializers.values()}
        if not optimise or ir.DataType.FLOAT8E4M3FN in types:  # Its optimiser miscomputes fp8.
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
        return_pages(weight_bytes(model))  # Its runs set the peak, in memory of their own.

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            feed = dict(zip(self._inputs, inputs, strict=True))
            return self._session.run(None, feed | self._weights)
        except Exception as error:
            shapes = ", ".join(str(list(array.shape)) for array in inputs)
            raise ModelError(f"the float model fails on inputs of {shapes}: {error}") from error

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        del self._session, self._weights
        self._folder.cleanup()


def _matrices_as_inputs(graph: ir.Graph, fewest_bytes: int) -> dict[str, np.ndarray]:
    """Turn the large matrices of dense layers and tables into inputs, and give their values."""
    tensors = {
        value: tensor
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype == ir.DataType.FLOAT
        and tensor.nbytes >= _LARGE_MATRIX
        and not (value.is_graph_input() or value.is_graph_output())
        and all(node.op_type in ("Gather", "Gemm", "MatMul") for node in value.consumers())
    }
    if sum(tensor.nbytes for tensor in tensors.values()) < fewest_bytes:
        return {}
    arrays = {}
    for value, tensor in tensors.items():
        array, fed = tensor.numpy(), ir.Value(name=f"{value.name}:fed")
        graph.initializers.pop(name_of(value)).const_value = None
        restored = fed
        if not array.flags.c_contiguous:  # A tied table's transpose: feed it uncopied.
            order = {"perm": list(reversed(range(array.ndim)))}
            graph.insert_before(graph[0], node := ir.node("Transpose", [fed], order))
            array, restored = array.T, node.outputs[0]
        fed.type, fed.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
        value.replace_all_uses_with(restored)
        graph.inputs.append(fed)
        arrays[name_of(fed)] = np.ascontiguousarray(array)
    return arrays


def use_known_quantizers(model: ir.Model) -> None:
    """In opsets too new for ONNX Runtime's Q/DQ kernels, use its own `com.microsoft` ones."""
    if model.opset_imports.get("", 0) <= _NEWEST_QUANTIZER_OPSET:
        return
    model.opset_imports[_OWN_DOMAIN] = 1
    for node in model.graph.all_nodes():
        if node.op_type in QDQ:
            node.domain = _OWN_DOMAIN
