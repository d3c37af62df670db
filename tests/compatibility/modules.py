"""The torch module that the stored calibrations were made for."""

import torch

from tests.graphs import normal


def clamped(bound=6.0):
    module = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.Hardtanh(-bound, bound), torch.nn.Linear(8, 4)
    )
    for seed, weight in enumerate(module.parameters()):
        weight.data = torch.tensor(normal(*weight.shape, seed=seed, scale=0.4))
    return module
