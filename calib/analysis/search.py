"""Finding few multiply-adds to keep in float, in few trials: each builds and scores a model."""

from collections.abc import Callable, Sequence

from calib.comparison.layers.records import LayerSensitivity, noise

Choice = frozenset[LayerSensitivity]

MAX_RETURNS = 12  # The trials spent on giving layers back to INT8.


def cheapest_choice(
    layers: Sequence[LayerSensitivity], passes: Callable[[Choice], bool]
) -> Choice | None:
    """The layers to keep in float, which are never all; `None` if no choice that was tried passes.

    The noise that layers cause at the output roughly adds up, so this is a knapsack: take those
    with the most noise for their work until it is enough, then give back what was not needed.
    """
    ranked = sorted(layers, key=_noise_for_work, reverse=True)
    kept = _shortest_prefix(ranked, passes)
    if kept is None:
        kept = frozenset(layers) - {min(layers, key=noise)}
        if not passes(kept):
            return None
    dearest = sorted(ranked, key=lambda layer: layer.compute_share, reverse=True)
    for layer in [each for each in dearest if each in kept][:MAX_RETURNS]:
        if passes(kept - {layer}):
            kept -= {layer}
    return kept


def _shortest_prefix(
    ranked: Sequence[LayerSensitivity], passes: Callable[[Choice], bool]
) -> Choice | None:
    """Double, then bisect: few layers are the usual answer."""
    too_few, enough, most = -1, 0, len(ranked) - 1
    while not passes(frozenset(ranked[:enough])):
        if enough == most:
            return None
        too_few, enough = enough, min(max(2 * enough, 1), most)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if passes(frozenset(ranked[:middle])):
            enough = middle
        else:
            too_few = middle
    return frozenset(ranked[:enough])


def _noise_for_work(layer: LayerSensitivity) -> float:
    return noise(layer) / layer.compute_share if layer.compute_share else 0.0
