"""A Hugging Face model in the form that calib works on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from calib.errors import CalibrationError
from calib.graph import Model
from calib.huggingface.card import Card
from calib.huggingface.feeds import feeds_for


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A model's float graphs, with its configuration and processor. Get one from `load`."""

    card: Card
    graphs: Mapping[str, Model] = field(repr=False)  # "model", or an encoder's and a decoder's.

    def graph(self, name: str) -> Model:
        """One of the graphs, which takes texts or clips wherever calib takes data."""
        if name not in self.graphs:
            raise CalibrationError(
                f"the calibration was made for another model: {self.card.name} has no graph "
                f"{name!r}, but {' and '.join(map(repr, self.graphs))}. Calibrate it again"
            )
        feeds = partial(feeds_for, self.card, self.graphs, name)
        return replace(self.graphs[name], feeds=feeds, card=replace(self.card, graph=name))
