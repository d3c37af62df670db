"""Giving a plan the formats that the user named, and those that `calibrate` or `tune` found."""

from dataclasses import replace

from calib.calibration.goal import AUTO, Findings, Goal, mix_key
from calib.formats.format import FLOAT, W8A8, W8A8_DYNAMIC
from calib.plan import search
from calib.plan.costs import never_slower_than_float
from calib.plan.decisions import Choice, obstacle_to
from calib.plan.noise import Noise, as_noise
from calib.plan.plan import Plan

# A search aims this far above the target, since it stops at whatever mix suits its own samples.
MARGIN_DB = 1.0
# Decoding is bound by memory, and float weights are four times the bytes of 8-bit ones.
_FLOAT_STEP = 4


def with_chosen_formats(plan: Plan, goal: Goal | None, findings: Findings) -> Plan:
    """The plan with the user's formats, and calib's choices for the other layers.

    If `calibrate` verified this very plan, its choices are reused. Otherwise they are predicted
    from the noise measured for each layer.
    """
    plan = _with_named_formats(plan, goal) if goal else plan
    mix = findings.mixes.get(mix_key(plan.backend, plan.scheme))
    if mix is None:  # Another backend's plan may compute exactly the same thing.
        mix = next((x for x in findings.mixes.values() if x.signature == plan.signature), None)
    if mix is not None:
        if mix.signature is None:
            return plan.with_choices(mix.choices)
        stored = replace(plan, choices={**mix.choices, **plan.choices})
        if stored.signature == mix.signature:
            return replace(stored, sqnr_db=mix.sqnr_db, optimistic=findings.optimistic)
        plan = plan if findings.noise else stored
    if goal is None:
        return plan
    plan = never_slower_than_float(_with_dynamic_scales(plan) if goal.language else plan)
    if not findings.noise:
        return plan
    moves = moves_for(goal, plan, findings.noise)
    allowed = as_noise(goal.floor_db + MARGIN_DB) / findings.excess
    return search.apply(plan, moves[: search.predicted_count(plan, findings.noise, moves, allowed)])


def moves_for(goal: Goal, plan: Plan, noise: Noise) -> list[search.Move]:
    return search.ranked_moves(plan, noise, goal.purpose, _FLOAT_STEP if goal.language else 1)


def _with_dynamic_scales(plan: Plan) -> Plan:
    choice = Choice(W8A8_DYNAMIC.name, "later texts have other lengths and larger outliers")
    free = (name for name in plan.outline.layers if name not in plan.choices)
    able = (name for name in free if not obstacle_to(plan.outline, name, choice.format, {}))
    return plan.with_choices(dict.fromkeys(able, choice))


def has_free_layers(plan: Plan) -> bool:
    """Whether the user left any layer's format to calib."""
    asked = {name for name, choice in plan.choices.items() if choice.asked}
    return any(layer.kernel and name not in asked for name, layer in plan.layers.items())


def kept_float(plan: Plan) -> dict[str, str]:
    """The nodes that are float by choice, each with the reason."""
    return {name: each.reason for name, each in plan.choices.items() if each.format == FLOAT.name}


def gave_up(plan: Plan) -> bool:
    """Whether a search, and not the user, left no layer quantized."""
    return plan.is_float and not all(each.asked for each in plan.choices.values())


def _with_named_formats(plan: Plan, goal: Goal) -> Plan:
    """The plan with the formats that the user named. Excluded nodes stay float regardless."""
    pinned = Choice(W8A8.name, "the range of its input was fixed by an override", True)
    named = replace(plan, choices=dict.fromkeys(goal.pinned, pinned))
    for pattern, format in goal.formats:
        if format == AUTO:
            freed = named.matching(pattern)
            named = replace(
                named, choices={k: v for k, v in named.choices.items() if k not in freed}
            )
        else:
            named = named.with_formats({pattern: format})
    return replace(plan, choices={**named.choices, **plan.choices})
