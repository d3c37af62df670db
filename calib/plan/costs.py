"""An estimate of each layer's time in each format, from its kernel's row and its neighbours.

The unit is the time of one multiply-add in the backend's float kernel for a dense layer.
"""

from collections.abc import Iterator
from typing import NamedTuple

from calib.formats.format import FLOAT, W8A8
from calib.plan.decisions import Choice, obstacle_to
from calib.plan.placement import Kernel
from calib.plan.plan import Plan

# A depthwise layer is bound by memory, so each multiply-add takes this many times as long.
_DEPTHWISE_SLOWDOWN = 3
# Below this many multiply-adds per sample, call overhead dominates and estimates mean nothing.
_SMALLEST_TIMED_MODEL = 20e6


class _Load(NamedTuple):
    """What a layer does for one sample."""

    work: float
    float_values: float  # Input and output values exchanged with float operators.
    integer_values: float  # Those exchanged with integer operators.

    def time(self, kernel: Kernel) -> float:
        """The layer's own time. Any format but `w8a8` must convert integer values too."""
        converted = self.float_values + self.integer_values * (kernel.format != W8A8)
        return self.work * kernel.cost + converted * kernel.conversion


def layer_times(plan: Plan) -> dict[str, dict[str, float]]:
    """For each layer, its time in each format that it can have, beside the plan's other layers.

    A layer that leaves `w8a8` also pays for the values that its neighbours must then convert.
    """
    times = {}
    for name, load in _loads(plan).items():
        kernels = _kernels(plan, name)
        own = {format: load.time(kernel) for format, kernel in kernels.items()}
        own[FLOAT.name] = load.work
        others = load.integer_values * kernels[W8A8.name].conversion if W8A8.name in kernels else 0
        times[name] = {
            format: time + others * (format != W8A8.name) for format, time in own.items()
        }
    return times


def never_slower_than_float(plan: Plan) -> Plan:
    """Give the fastest format to each layer that would be slower than float, unless named.

    Its neighbours then have more values to convert, so this repeats until nothing changes.
    """
    if not plan.work or sum(plan.work.values()) < _SMALLEST_TIMED_MODEL:
        return plan
    while moves := dict(_slow_stretches(plan)) or dict(_slow_layers(plan)):
        plan = plan.with_choices(moves)
    return plan


def _slow_layers(plan: Plan) -> Iterator[tuple[str, Choice]]:
    formats = plan.formats
    for name, times in layer_times(plan).items():
        if name not in plan.choices and times[formats[name]] > times[FLOAT.name]:
            yield name, _fastest(plan, times, formats[name])


def _slow_stretches(plan: Plan) -> Iterator[tuple[str, Choice]]:
    """Faster formats for chains of integer layers that together are slower than float.

    No single layer gains by leaving such a chain, so `_slow_layers` would miss them.
    """
    loads, layers = _loads(plan), plan.layers
    for stretch in _stretches(plan):
        if not plan.choices.keys().isdisjoint(stretch):
            continue
        kernels = {name: kernel for name in stretch if (kernel := layers[name].kernel)}
        if sum(loads[name].time(kernels[name]) - loads[name].work for name in stretch) > 0:
            for name in stretch:
                load, options = loads[name], _kernels(plan, name)
                times = {format: load.time(x) for format, x in options.items() if x.format != W8A8}
                yield name, _fastest(plan, times | {FLOAT.name: load.work})


def _fastest(plan: Plan, times: dict[str, float], slow: str = W8A8.name) -> Choice:
    """The fastest format. Float is last in `times`, so a smaller format wins a tie."""
    reason = f"{plan.backend} would run it slower in {slow} than in float"
    return Choice(min(times, key=times.__getitem__), reason)


def _kernels(plan: Plan, layer: str) -> dict[str, Kernel]:
    """By format, the kernels that a search may choose for the layer, and its present one."""
    own = plan.decisions.layers[layer].format
    return {
        format: kernel
        for format, (kernel, _) in plan.outline.layers[layer].options.items()
        if format == own or not kernel.format.on_request
        if not obstacle_to(plan.outline, layer, format, {})
    }


def _float_nodes(plan: Plan) -> set[str]:
    """The nodes that cannot take statically quantized 8-bit inputs."""
    return {*plan.float_ops, *(name for name, x in plan.formats.items() if x != W8A8.name)}


def _stretches(plan: Plan) -> list[list[str]]:
    """The groups of `w8a8` layers that are connected with no float operator between them."""
    floating = _float_nodes(plan)
    joined_to: dict[str, str] = {}

    def leader(tensor: str) -> str:
        while joined_to.get(tensor, tensor) != tensor:
            tensor = joined_to[tensor]
        return tensor

    steps = [step for step in plan.outline.steps.values() if step.name not in floating]
    for step in steps:
        for tensor in (each for each in step.operands if each in plan.sizes):
            joined_to[leader(step.output)] = leader(tensor)
    stretches: dict[str, list[str]] = {}
    for step in (step for step in steps if step.name in plan.outline.layers):
        stretches.setdefault(leader(step.output), []).append(step.name)
    return list(stretches.values())


def _loads(plan: Plan) -> dict[str, _Load]:
    steps, floating = plan.outline.steps, _float_nodes(plan)
    made_in_integers: set[str] = set()
    for step in steps.values():
        is_source = step.name in plan.outline.layers or not made_in_integers.isdisjoint(step.reads)
        if is_source and step.name not in floating and step.output in plan.sizes:
            made_in_integers.add(step.output)
    read_in_integers: set[str] = set()
    for step in reversed(list(steps.values())):
        is_sink = step.name in plan.outline.layers or step.output in read_in_integers
        if is_sink and step.name not in floating:
            read_in_integers.update(step.operands)
    loads = {}
    for name, layer in plan.outline.layers.items():
        # Where the work is unknown, as in a model with a loop, all layers count the same.
        if not plan.work:
            loads[name] = _Load(1, 0, 0)
            continue
        x, y = steps[name].operands[0], steps[name].output
        taken, given = plan.sizes.get(x, 0), plan.sizes.get(y, 0)
        integers = taken * (x in made_in_integers) + given * (y in read_in_integers)
        work = plan.work[name] * (_DEPTHWISE_SLOWDOWN if layer.is_depthwise else 1)
        loads[name] = _Load(work, taken + given - integers, integers)
    return loads
