"""The form of Q/DQ graph that TensorRT parses and fuses."""

from calib.plan.placement import Placement

PLACEMENT = Placement(
    layers=Placement.layers | {"ConvTranspose"},
    spatial_axes=3,
    bridges=Placement.bridges - {"ReduceMean"},
    fuses_residual=True,
    propagates_grids=True,
    signed_activations=True,
    float_weights=True,
    # Releases disagree on which axis holds a ConvTranspose's channels.
    per_tensor_weights=frozenset({"ConvTranspose"}),
    attention=True,
)
