"""An estimate of each layer's time in each format, from its kernel's row and its neighbours.

The unit is the time of one multiply-add in the backend's float kernel for a dense layer.
"""

from collections.abc import Iterator

from calib.formats.format import FLOAT
from calib.plan.decisions import Choice, obstacle_to
from calib.plan.plan import Plan

# A depthwise layer does so little with each value that it waits for memory.
_DEPTHWISE_SLOWDOWN = 8
# With fewer multiply-adds for a sample, a model's time goes into calling its kernels.
_SMALLEST_TIMED_MODEL = 20e6


def layer_times(plan: Plan) -> dict[str, dict[str, float]]:
    """For each layer, its time in each format that it can have, beside the plan's other layers."""
    outline, converted, times = plan.outline, _converted_values(plan), {}
    for name, layer in outline.layers.items():
        # Where the work is unknown, as in a model with a loop, all layers count the same.
        work = plan.work[name] if plan.work else 1.0
        work *= _DEPTHWISE_SLOWDOWN if layer.is_depthwise else 1
        times[name] = {
            format: work * kernel.cost + converted[name] * kernel.conversion
            for format, (kernel, _) in layer.options.items()
            if not obstacle_to(outline, name, format, {})
        } | {FLOAT.name: work}
    return times


def never_slower_than_float(plan: Plan) -> Plan:
    """Move each free layer that is slower than in float to its fastest format.

    That leaves its neighbours with values to convert, so they are looked at again.
    """
    if not plan.work or sum(plan.work.values()) < _SMALLEST_TIMED_MODEL:
        return plan
    while moves := dict(_faster_formats(plan)):
        plan = plan.with_choices(moves)
    return plan


def _faster_formats(plan: Plan) -> Iterator[tuple[str, Choice]]:
    formats = plan.formats
    for name, times in layer_times(plan).items():
        format = formats[name]
        if name not in plan.choices and times[format] > times[FLOAT.name]:
            # Float comes last, so a format that is as fast and smaller wins.
            fastest = min(times, key=times.__getitem__)
            yield name, Choice(fastest, f"{plan.backend} runs it slower in {format} than in float")


def _converted_values(plan: Plan) -> dict[str, float]:
    """How many values each layer takes from float operators, and gives to them."""
    steps, float_ops = plan.outline.steps, plan.float_ops
    integer = {name for name, layer in plan.layers.items() if layer.input}
    floating = {*float_ops, *plan.outline.layers} - integer
    made_in_float: set[str] = set()
    for step in steps.values():
        if step.name in floating or (step.keeps_values and step.operands[0] in made_in_float):
            made_in_float.add(step.output)
    read_in_float: set[str] = set()
    for step in reversed(list(steps.values())):
        passes_on = step.name not in integer and step.output in read_in_float
        if step.name in floating or passes_on:
            read_in_float.update(step.reads)
    return {
        name: plan.sizes.get(steps[name].operands[0], 0)
        * (steps[name].operands[0] in made_in_float)
        + plan.sizes.get(steps[name].output, 0) * (steps[name].output in read_in_float)
        for name in plan.outline.layers
    }
