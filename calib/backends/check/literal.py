"""Running a graph node by node, as ONNX defines it, with no optimiser and no integer kernel."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from calib.errors import ModelError
from calib.logs import quiet_session_options

Feed = Mapping[str, np.ndarray]


def run_literally(
    graph: Path, feed: Feed, replaced: Mapping[str, np.ndarray] | None = None
) -> list[np.ndarray]:
    """The graph's outputs, with some of its constants replaced."""
    import onnxruntime  # Late, since a build that comes checked from a cache does not need it.

    options = quiet_session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # A build may be on.
    # The options do not keep these alive.
    constants = {
        n: onnxruntime.OrtValue.ortvalue_from_numpy(x) for n, x in (replaced or {}).items()
    }
    for name, constant in constants.items():
        options.add_initializer(name, constant)
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return session.run(None, dict(feed))
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise ModelError(f"ONNX Runtime cannot run the graph: {error}") from error


def activation_scales(graph: Path) -> dict[str, np.ndarray]:
    """The constants that set the step of each rounded activation."""
    import onnx  # Late, since most builds are so close that nobody asks.

    proto = onnx.load(graph, format="protobuf", load_external_data=False).graph
    constants = {tensor.name: tensor for tensor in proto.initializer}
    return {
        node.input[1]: onnx.numpy_helper.to_array(constants[node.input[1]])
        for node in proto.node
        if node.op_type == "QuantizeLinear"
        and node.input[0] not in constants
        and node.input[1] in constants
    }


def rounds_nan(graph: Path, feed: Feed) -> bool:
    """Whether these inputs ask the graph to round NaN, for which ONNX defines no result."""
    from calib.graph.editing import name_of
    from calib.graph.session import Session
    from calib.graph.storage import read_onnx

    model = read_onnx(graph)
    nodes = [node for node in model.graph if node.op_type == "QuantizeLinear"]
    names = list({name_of(value) for node in nodes if (value := node.inputs[0])})
    if not names:
        return False
    with Session(model, names, optimise=False) as session:
        return any(np.isnan(tensor).any() for tensor in session(list(feed.values())))
