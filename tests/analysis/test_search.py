import math

import pytest

from calib import LayerSensitivity
from calib.analysis.search import cheapest_choice


def search(costs, allowed):
    """`costs` are each layer's noise and work. Noise adds up."""
    noise = {
        LayerSensitivity(name, "Conv", 0, -10 * math.log10(power), 0, work, None): power
        for name, (power, work) in costs.items()
    }

    def passes(choice):
        assert len(choice) < len(noise)
        return sum(power for layer, power in noise.items() if layer not in choice) <= allowed

    choice = cheapest_choice(list(noise), passes)
    return choice if choice is None else "".join(sorted(layer.name for layer in choice))


@pytest.mark.parametrize(
    ("allowed", "kept"), [(21, ""), (17, "a"), (13, "ab"), (10, "c"), (2, "abc"), (0.5, None)]
)
def test_cheap_layers_come_first_and_go_back_if_not_needed(allowed, kept):
    assert search({"a": (4, 0.01), "b": (4, 0.02), "c": (11, 0.5), "d": (1, 0.47)}, allowed) == kept


def test_the_quietest_layer_alone_is_tried_before_giving_up():
    assert search({"a": (1, 0.01), "b": (10, 0.99)}, 2) == "b"
