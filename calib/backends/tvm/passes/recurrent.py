"""Calling the kernel for recurrent steps.

Relax has no loop, so even the plain module calls it, in a form that runs on any CPU.
`LowerToKernels` writes that anew for the target's instructions.
"""

from collections.abc import Sequence

import numpy as np
import tvm
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import constant, operator_of, shape_of, tensor_type
from calib.backends.tvm.kernels.recurrent import Steps, build_steps
from calib.backends.tvm.passes.folding import as_array
from calib.backends.tvm.passes.groups import LAYER

_PORTABLE = "portable"
_STEPS = "calib.steps"  # An attribute of the portable kernel, which says what it computes.


def call_portable_steps(
    builder: relax.BlockBuilder,
    steps: Steps,
    driven: relax.Expr,
    weights: np.ndarray,
    others: Sequence[relax.Expr],
) -> relax.Expr:
    return _call(builder, steps, driven, weights, others, _PORTABLE, {_STEPS: steps.text})


def steps_for_target(
    module: tvm.IRModule, builder: relax.BlockBuilder, call: relax.Expr, cpu: Cpu
) -> relax.Expr | None:
    """Rebuild a call from `call_portable_steps` for this CPU. Anything else gives `None`."""
    if operator_of(call) != "call_tir" or _STEPS not in module[call.args[0]].attrs:
        return None
    steps = Steps.read(str(module[call.args[0]].attrs[_STEPS]))
    driven, packed, *others = (x for x in call.args[1] if isinstance(x.ty, relax.TensorType))
    if (panels := as_array(packed)) is None:
        return None
    # Portable panels are [matrix, panel, input, output in the panel].
    matrices, lanes = len(steps.backwards) * steps.gates, steps.dot(_PORTABLE).width
    panels = panels.reshape(matrices, -1, steps.width, lanes).swapaxes(2, 3)
    weights = panels.reshape(matrices, -1, steps.width)[:, : steps.width]
    return _call(builder, steps, driven, weights, others, cpu.name, {LAYER: steps.kind})


def _call(
    builder: relax.BlockBuilder,
    steps: Steps,
    driven: relax.Expr,
    weights: np.ndarray,
    others: Sequence[relax.Expr],
    instructions: str,
    attributes: dict[str, str],
) -> relax.Expr:
    time, batch, _ = shape_of(driven)
    kernel = build_steps(steps, weights, (time, batch), instructions)
    function = kernel.function.without_attr("global_symbol").with_attr(attributes)
    symbol = builder.add_func(function, f"{steps.operator.lower()}_steps_{steps.kind}")
    state = (len(steps.backwards), batch, steps.width)
    results = [tensor_type(x, "float32") for x in ((time, *state), *[state] * steps.states)]
    arguments = [*kernel.sizes, driven, *map(constant, kernel.constants), *others]
    return relax.call_tir(symbol, arguments, results)
