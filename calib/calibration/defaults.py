"""Inputs that have a default value: a constant, unless the calibration data gives other values."""

from typing import Any

from calib.data.adapt import open_stream
from calib.data.conform import refuse_fixed_inputs
from calib.data.peek import peek_names
from calib.data.stream import Stream, StreamLoader
from calib.graph import Model


def feed_named_defaults(model: Model, stream: Stream) -> tuple[Model, Stream]:
    """Make inputs of the defaults that the data names. Returns the model and the rewound data."""
    if not model.fixed_inputs:
        return model, stream
    named, stream = peek_names(stream, model.fixed_inputs)
    return model.with_inputs([*named, *(spec.name for spec in model.inputs)]), stream


def refuse_feeding_defaults(model: Model, data: Any) -> Any:
    """Refuse data for an input that was folded into a constant. Returns the rewound data."""
    if not model.fixed_inputs:
        return data
    named, stream = peek_names(open_stream(data), model.fixed_inputs)
    refuse_fixed_inputs(named)
    return StreamLoader(stream)
