"""Which kernels one run calls, and how much each multiplies and moves."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax

from calib.backends.tvm.kernels.choice import Choice
from calib.backends.tvm.kernels.work import Product
from calib.backends.tvm.profile.contents import Call, read_contents

# Kernels that read only a part of an input, by their symbols.
_SELECTS = re.compile("table|take|gather|slice|split|index|roi|resize")


class Step(NamedTuple):
    """One call of a kernel in a run."""

    name: str
    event: int  # The VM reports each call as it begins and ends. This is the end's number.
    multiply_adds: Mapping[Product, int]
    bytes: int
    weights: Mapping[int, int]  # The bytes of each, by its address.
    choice: Choice | None = None


def trace(vm: relax.VirtualMachine, run: Callable[[], object]) -> tuple[list[Step], int]:
    """The steps of one run, and the number of its events."""
    kernels, contents = read_contents(vm)
    steps: list[Step] = []
    turns: Counter[str] = Counter()
    calls, events = {}, 0

    def watch(function: Any, symbol: str, before: bool, result: Any, *arguments: Any) -> None:
        nonlocal events
        if before and symbol in contents:
            calls.update(contents[symbol])
        if not before and symbol in kernels:
            known, turn = calls.get(symbol, ()), turns[symbol]
            call = known[turn] if turn < len(known) else Call(symbol, {}, None, [])
            steps.append(_step(call, symbol, events, arguments))
            turns[symbol] += 1
        events += 1

    vm.set_instrument(watch)
    run()
    return steps, events


def _step(call: Call, symbol: str, event: int, arguments: Sequence[Any]) -> Step:
    tensors = {at: x for at, x in enumerate(arguments) if isinstance(x, tvm.runtime.Tensor)}
    lengths = {at: math.prod(x.shape) for at, x in tensors.items()}
    outputs = lengths[max(lengths)]  # The result comes last.
    most = outputs if _SELECTS.search(symbol) else max(lengths.values())
    sizes = {at: min(lengths[at], most) * x.dtype.itemsize for at, x in tensors.items()}
    return Step(
        call.name,
        event,
        {product: round(count * outputs) for product, count in call.work.items()},
        sum(sizes.values()),
        {tensors[at].data_ptr(): sizes[at] for at in call.constants if at in tensors},
        call.choice,
    )
