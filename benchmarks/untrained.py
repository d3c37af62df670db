"""Usual architectures with random weights, which serve to measure speed but not accuracy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np


def unet(widths: Sequence[int] = (32, 64, 128, 256, 512), classes: int = 4) -> Any:
    import torch
    from torch import nn

    def block(inputs: int, width: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (inputs, width):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(width), nn.ReLU()]
        return nn.Sequential(*layers)

    class Level(nn.Module):
        """One resolution, around all the coarser ones."""

        def __init__(self, inputs: int, width: int, *coarser: int) -> None:
            super().__init__()
            self.down = block(inputs, width)
            inner = Level(width, *coarser) if len(coarser) > 1 else block(width, *coarser)
            up = nn.ConvTranspose2d(coarser[0], width, 2, stride=2)
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, up)
            self.up = block(2 * width, width)

        def forward(self, x: Any) -> Any:
            skip = self.down(x)
            return self.up(torch.cat([skip, self.below(skip)], dim=1))

    return nn.Sequential(Level(3, *widths), nn.Conv2d(widths[0], classes, 1))


def regnet() -> Any:
    import timm

    return timm.create_model("regnety_016", zero_init_last=False)


def shufflenet() -> Any:
    import torchvision

    return torchvision.models.shufflenet_v2_x1_0()


def initialised(build: Callable[[], Any], batches: Iterable[Sequence[np.ndarray]]) -> Any:
    """The module with batch-norm statistics from data, or its activations would fade or explode."""
    import torch

    torch.manual_seed(0)
    module = build()
    with torch.no_grad():
        torch.optim.swa_utils.update_bn((torch.tensor(x) for [x] in batches), module)
    return module
