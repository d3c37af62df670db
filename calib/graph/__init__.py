"""Loading a model, simplifying it to one form, and knowing what its operators do."""

from calib.graph.model import Model, ModelSource, load_model

__all__ = ["Model", "ModelSource", "load_model"]
