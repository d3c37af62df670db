"""Accuracy recovery: passes that adjust weights, biases and ranges, without labels."""

from collections.abc import Iterable

from calib.errors import OptionError
from calib.refine.activation_scaling import ActivationScaling
from calib.refine.affine import AffineFolding
from calib.refine.base import Refinement
from calib.refine.bias import BiasCorrection
from calib.refine.block_rounding import BlockRounding
from calib.refine.depthwise import DepthwiseScales
from calib.refine.ranges import DownstreamRanges
from calib.refine.rescaling import Equalization, Smoothing
from calib.refine.rounding import CompensatedRounding, QuickRounding, StemRounding
from calib.refine.workspace import Workspace
from calib.registry import Registry

__all__ = [
    "ActivationScaling",
    "AffineFolding",
    "BiasCorrection",
    "BlockRounding",
    "CompensatedRounding",
    "DepthwiseScales",
    "DownstreamRanges",
    "Equalization",
    "QuickRounding",
    "Refinement",
    "Smoothing",
    "StemRounding",
    "Workspace",
]

_BUILT_IN: dict[str, type[Refinement]] = {
    "affine-folding": AffineFolding,
    "depthwise-scales": DepthwiseScales,
    "equalization": Equalization,
    "smoothing": Smoothing,
    "activation-scaling": ActivationScaling,
    "block-rounding": BlockRounding,
    "stem-rounding": StemRounding,
    "quick-rounding": QuickRounding,
    "compensated-rounding": CompensatedRounding,
    "bias-correction": BiasCorrection,
    "downstream-ranges": DownstreamRanges,
}
_RESCALING = ("affine-folding", "depthwise-scales", "equalization", "smoothing")
_SHARED = (*_RESCALING, "activation-scaling", "block-rounding")
PRESETS = {
    "none": (),
    "fast": (*_SHARED, "quick-rounding", "bias-correction", "downstream-ranges"),
    "best": (*_SHARED, "compensated-rounding", "bias-correction", "downstream-ranges"),
}
PASSES = Registry[Refinement]("calib.refinements", Refinement, _BUILT_IN, reserved=PRESETS)
Refine = str | Refinement | Iterable[str | Refinement]


def as_passes(refine: Refine) -> list[Refinement]:
    """The passes that a preset, a pass, a name or a list of any of these stands for."""
    if isinstance(refine, Refinement):
        return [refine]
    if isinstance(refine, str):
        if kind := PASSES.find(refine):
            try:
                return [kind()]
            except Exception as error:  # A plugin may raise anything.
                raise OptionError(f"the pass {refine} cannot start: {error!r}") from error
        if refine in PRESETS:
            return as_passes(PRESETS[refine])
    elif isinstance(refine, Iterable):
        return [each for item in refine for each in as_passes(item)]
    raise OptionError(
        f"unknown refine={refine!r}; choose from {', '.join(PRESETS)}, "
        f"or give a list of the passes {', '.join(PASSES)}"
    )
