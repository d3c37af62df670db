"""Where a compiled model's time goes."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx

from calib.backends.tvm.entry import SHAPE_CHECK, USUAL_SHAPE
from calib.backends.tvm.importer.free_graph import ANY_SHAPE
from calib.backends.tvm.passes.groups import LAYER


def profile_kernels(
    module: tvm.IRModule, vm: relax.VirtualMachine, run: Callable[[], object], runs: int
) -> list[tuple[str, float]]:
    """Each kernel call's name and median milliseconds, in order, for a VM built from `module`."""
    names = _names_by_function(module)
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    calls: Counter[str] = Counter()
    start = 0.0

    def watch(function: Any, symbol: str, before: bool, *values: Any) -> int:
        nonlocal start
        if not before and symbol in names:
            seconds[symbol, calls[symbol]].append(time.perf_counter() - start)
            calls[symbol] += 1
        start = time.perf_counter()
        return 0  # Do not skip the call.

    vm.set_instrument(watch)
    for _ in range(runs):
        calls.clear()
        run()
    return [
        (names[symbol].get(call, symbol), 1000 * statistics.median(times))
        for (symbol, call), times in seconds.items()
    ]


def _names_by_function(module: tvm.IRModule) -> dict[str, dict[int, str]]:
    """Each kernel's layer names, by call number, since layers of one shape share a function."""
    names: dict[str, dict[int, str]] = {
        name.name_hint: {}
        for name, function in module.functions_items()
        if isinstance(function, tirx.PrimFunc) and name.name_hint != SHAPE_CHECK
    }
    (model,) = (module[name] for name in (ANY_SHAPE, USUAL_SHAPE) if name in module)
    for block in model.body.blocks:
        for binding in block.bindings:
            call = binding.value
            is_kernel = isinstance(call, relax.Call) and call.op == tvm.ir.Op.get("relax.call_tir")
            if is_kernel and LAYER in module[call.args[0]].attrs:
                known = names[call.args[0].name_hint]
                known[len(known)] = binding.var.name
    return names
