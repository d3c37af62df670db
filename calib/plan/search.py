"""Finding the fastest formats that pass a test, in few trials, since each runs the model.

Noise roughly adds up, so this is a knapsack problem. A move raises one layer's precision, and moves
are ranked by noise removed per time added. Trials find how many of the best are needed, and then
whether the slowest of those can be undone.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from calib.formats.format import FLOAT, W8
from calib.plan.costs import layer_times
from calib.plan.decisions import Choice
from calib.plan.noise import Noise, as_decibels, layer_noise, predicted_noise, table_noise
from calib.plan.plan import Plan
from calib.plan.tables import storage_for

# Runs a plan, and gives its noise as a share of what is allowed. A test that only passes or fails
# gives 0 or infinity.
Trial = Callable[[Plan], float]

# Searching stops when it could save less than this share of the float model's time, or when this
# share of the allowed noise is used.
_CLOSE_ENOUGH, _TIGHT = 0.005, 0.7
# No move is free: it makes the file larger, or separates kernels that were fused.
_LEAST_EXTRA_TIME = 0.02  # As a share of the layer's own time in float.
# A table's next format, and what it grows by, as a share of its size in float.
_TO_8_BITS, _TO_FLOAT = (W8.name, 1 / 8), (FLOAT.name, 3 / 4)


class Move(NamedTuple):
    """Raising the precision of some nodes."""

    choices: dict[str, Choice]
    noise: float  # The noise that it removes.
    time: float  # The time that it adds, as a share of the float model's.


def ranked_moves(plan: Plan, noise: Noise, purpose: str, float_cost: float = 1.0) -> list[Move]:
    """All moves up to float for the layers that the user did not name, best value first.

    `float_cost` multiplies the time of float layers, for a model that is bound by memory.
    """
    times = layer_times(plan)
    whole = math.fsum(each[FLOAT.name] for each in times.values()) or 1.0
    for each in times.values():
        each[FLOAT.name] *= float_cost
    moves = [
        move._replace(time=move.time / whole)
        for name, layer in plan.layers.items()
        if layer.kernel and not (name in plan.choices and plan.choices[name].asked)
        for move in _moves_of(plan, name, noise, times[name], purpose)
    ]
    for name, table in plan.tables.items():
        if not (table.tied_to or (name in plan.choices and plan.choices[name].asked)):
            moves += _table_moves(plan, name, noise.get(name, {}), purpose)
    moves.sort(key=lambda move: -move.noise / move.time)
    # Attention has no weights, and so no measured noise. It is the first to be given up.
    products = [name for each in plan.decisions.attentions for name in (each.scores, each.mixing)]
    if moves and products:
        moves.insert(0, Move(dict.fromkeys(products, Choice(FLOAT.name, purpose)), 0.0, 0.0))
    return moves


def _moves_of(
    plan: Plan, name: str, noise: Noise, times: dict[str, float], purpose: str
) -> Iterator[Move]:
    """One layer's moves up to float. Each is worse value than the last, so sorting keeps order."""
    kernels = {format: each.kernel for format, each in plan.outline.layers[name].options.items()}
    noises = {x: layer_noise(noise.get(name, {}), kernels.get(x), plan.scheme) for x in times}
    for table in (x for x in plan.tables.values() if x.tied_to == name):  # It shares the format.
        for format, kernel in kernels.items():
            if format in noises and (stored := storage_for(kernel.weight_format)):
                noises[format] += table_noise(noise.get(table.name, {}), stored.name)
    least_time = _LEAST_EXTRA_TIME * times[FLOAT.name] or 1e-9
    format = plan.layers[name].format
    reason = f"{purpose}: alone in {format} it leaves {as_decibels(noises[format]):.1f} dB"
    bargain = math.inf
    while format != FLOAT.name:
        offers = {
            finer: (noises[format] - noises[finer], max(times[finer] - times[format], least_time))
            for finer in times
            if noises[finer] < noises[format] or finer == FLOAT.name
        }
        format = max(offers, key=lambda finer: offers[finer][0] / offers[finer][1])
        gain, time = offers[format]
        bargain = min(bargain, gain / time)
        yield Move({name: Choice(format, reason)}, gain, max(time, gain / bargain if gain else 0))


def _table_moves(
    plan: Plan, name: str, measured: Mapping[str, float], purpose: str
) -> Iterator[Move]:
    """One table's moves up to float. They take no time, so growth in file size is the cost."""
    format, share = plan.tables[name].format, plan.outline.tables[name].share
    left, bargain = table_noise(measured, format), math.inf
    reason = f"{purpose}: alone in {format} it leaves {as_decibels(left):.1f} dB"
    steps = {FLOAT.name: [], W8.name: [_TO_FLOAT]}.get(format, [_TO_8_BITS, _TO_FLOAT])
    for finer, growth in steps:
        gain = max(left - table_noise(measured, finer), 0)
        left, bargain = left - gain, min(bargain, gain / (growth * share))
        time = gain / bargain if bargain else growth * share
        yield Move({name: Choice(finer, reason)}, gain if bargain else 0.0, time)


def apply(plan: Plan, moves: Sequence[Move]) -> Plan:
    return plan.with_choices({k: v for move in moves for k, v in move.choices.items()})


def predicted_count(plan: Plan, noise: Noise, moves: Sequence[Move], allowed: float) -> int:
    """How many of the first moves bring the predicted noise down to `allowed`."""
    excess = predicted_noise(plan, noise) - allowed
    removed = accumulate((move.noise for move in moves), initial=0.0)
    return next((count for count, each in enumerate(removed) if each >= excess), len(moves))


def fastest_passing(
    plan: Plan, noise: Noise, moves: Sequence[Move], trial: Trial, guess: int, most_returns: int
) -> Plan:
    """The plan with the cheapest moves that trials find to pass.

    The plan is assumed to fail as it is, and to pass with every move. `guess` is the number of
    moves to try first, and `most_returns` limits the trials that undo one.
    """
    failing, enough, use = _bracket(plan, noise, moves, trial, guess)
    made = list(moves[:enough])
    too_much = predicted_noise(apply(plan, moves[:failing]), noise)
    if use:  # The noise that is allowed, in the terms of the prediction.
        too_much = min(too_much, predicted_noise(apply(plan, made), noise) / use)
    for move in sorted(made, key=lambda move: -move.time):
        later = made[made.index(move) + 1 :]
        if not most_returns or move.time < 2 * _CLOSE_ENOUGH:
            break
        if any(each.choices.keys() & move.choices for each in later):
            continue
        rest = [each for each in made if each is not move]
        if (left := predicted_noise(fewer := apply(plan, rest), noise)) < too_much:
            most_returns -= 1
            made, too_much = (rest, too_much) if trial(fewer) <= 1 else (made, left)
    return apply(plan, made)


def _bracket(
    plan: Plan, noise: Noise, moves: Sequence[Move], trial: Trial, count: int
) -> tuple[int, int, float]:
    """Search for the number of moves. Returns one that fails, one that passes, and its trial."""
    times = list(accumulate((move.time for move in moves), initial=0.0))
    failing, enough, use, stride = 0, len(moves), 0.0, 1
    count = min(max(count, 1), enough - 1)
    while enough - failing > 1 and use < _TIGHT:
        # A measured margin is itself uncertain, so each further trial must promise twice as much.
        if times[enough] - times[failing] <= _CLOSE_ENOUGH * (stride if use else 1):
            break
        if not failing < count < enough:
            count = (failing + enough) // 2
        found = trial(tried := apply(plan, moves[:count]))
        # Try next the count that the prediction suggests, corrected by this trial, but take a
        # longer step each time.
        aim = count
        if 0 < found < math.inf:
            allowed = predicted_noise(tried, noise) / found * (1 + _TIGHT) / 2
            aim = predicted_count(plan, noise, moves, allowed)
        if found <= 1:
            enough, use, count = count, found, min(aim, count - stride)
        else:
            failing, count = count, max(aim, count + stride)
        stride *= 2
    return failing, enough, use
