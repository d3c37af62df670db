"""Running a graph node by node, as ONNX defines it, with no optimiser and no integer kernel."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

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
    # It runs only once, and dequantizes each layer's weights in turn, so keep no memory pools.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spare the compiler.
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


class Scales(NamedTuple):
    """The scale constants, by name, that can be perturbed to make activations round differently."""

    steps: dict[str, np.ndarray]  # The scale of each quantized activation.
    # Weight scales, for kernels that choose their input's scale themselves.
    weights: dict[str, np.ndarray]


def scales_of(graph: Path) -> Scales:
    import onnx_ir as ir  # Late, since most builds are so close that nobody asks.

    from calib.graph.storage import read_onnx

    def named(values: Iterable[ir.Value | None]) -> dict[str, np.ndarray]:
        return {x.name: x.const_value.numpy() for x in values if x and x.name and x.const_value}

    nodes = list(read_onnx(graph).graph)
    rounding = (x.inputs for x in nodes if x.op_type == "QuantizeLinear")
    return Scales(
        named(scale for source, scale, *_ in rounding if source and not source.const_value),
        named(x.inputs[2] for x in nodes if x.op_type == "MatMulNBits"),
    )


def rounds_nan(graph: Path, feed: Feed) -> bool:
    """Whether these inputs make the graph quantize NaN, for which ONNX defines no result."""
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
