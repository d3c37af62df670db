"""Rounding to 4 bits layer by layer, on the inputs that the quantized layers before produce."""

import numpy as np
import onnx_ir as ir
from scipy import linalg

from calib import progress
from calib.data import Batch
from calib.formats import Encoding, Format
from calib.graph.editing import Editor, name_of
from calib.graph.outputs import token_layers
from calib.graph.rules import Layer, as_layer
from calib.refine import rangeless, tokens
from calib.refine.adjustments import Rounding
from calib.refine.base import Refinement
from calib.refine.blocks import round_blocks, rounding_order
from calib.refine.constants import bias_slot
from calib.refine.drift import Moments
from calib.refine.stages import Column, Stages
from calib.refine.workspace import Workspace

_MOST_ROWS = 32768  # Tokens or samples. More would add little but time.
_OUTPUTS_AT_ONCE = 4096
# A layer with n inputs needs four float32 n x n matrices. They may take this many bytes, plus half
# the size of the model's weights.
_SPARE_BYTES = 5 * 2**27
# The output layer's weights may also be the embedding table, where errors cannot cancel. So its
# covariance gets this share of extra diagonal, which keeps each weight near its own value.
_AS_A_TABLE = 0.3


class BlockRounding(Refinement):
    """Choose 4-bit weights and block scales that compensate for all earlier errors."""

    def refine(self, workspace: Workspace) -> None:
        if not (readers := _readers(workspace)):
            return
        chosen: dict[str, tuple[Format, Rounding]] = {}

        def as_rounded(part: ir.Graph) -> None:
            editor = Editor(part)
            for layer in [x for x in map(as_layer, part) if x and x.node.name in chosen]:
                format, rounding = chosen[name_of(layer.node)]
                rounding.apply(layer, editor, format)

        inputs, last = list(readers), token_layers(workspace.graph)
        batches = rangeless.batches_with(workspace, inputs[0], _MOST_ROWS)
        with Stages(workspace.runnable(), as_rounded) as stages:
            pieces = []
            for piece in workspace.sampler.pieces(batches, "Reading data"):
                stages.feed(piece.inputs)
                pieces.append(workspace.sampler.padding.masks_of(piece))
            with progress.task("Rounding layer by layer", len(inputs)) as task:
                for number, name in enumerate(inputs, start=1):
                    columns = stages.advance(name, inputs[number:])
                    moments = _moments(workspace, readers[name][0], pieces, columns)
                    if moments.is_usable:
                        chosen |= _round_layers(workspace, readers[name], moments, last)
                    del moments
                    task.advance()


def _readers(workspace: Workspace) -> dict[str, list[Layer]]:
    """The layers that are to be in blocks, by their input, in the order in which they run."""
    if not any(x.weights and x.weights.block_size for x in workspace.rangeless.values()):
        return {}
    tensors = (value.const_value for value in workspace.graph.initializers.values())
    room = _SPARE_BYTES + sum(tensor.nbytes for tensor in tensors if tensor is not None) / 2

    def takes(layer: Layer) -> bool:
        fits = 16 * layer.shape[1 - layer.channel_axis] ** 2 <= room
        return fits and any(format.block_size for format in workspace.weight_formats(layer))

    found = ((name, list(filter(takes, x))) for name, x in rangeless.readers(workspace).items())
    return {name: layers for name, layers in found if layers}


def _moments(
    workspace: Workspace, layer: Layer, pieces: list[Batch], columns: tuple[Column, Column]
) -> Moments:
    moments, name = Moments(layer.shape[1 - layer.channel_axis]), name_of(layer.input)
    pairs = (
        np.stack([tokens.as_rows(workspace.unpadded(piece, name, x)) for x in pair])
        for piece, *pair in zip(pieces, *columns, strict=True)
        if pair[0].shape == pair[1].shape  # Rounding may change how many rows the model picks.
    )
    with np.errstate(all="ignore"):
        for exact, drifted in tokens.regrouped(pairs):
            moments.add(exact, drifted)
    return moments


def _round_layers(
    workspace: Workspace, layers: list[Layer], moments: Moments, last: set[ir.Node]
) -> dict[str, tuple[Format, Rounding]]:
    """Round layers that share an input. Returns each one's first format and its rounding.

    Later layers are fitted to that one.
    """
    alike: dict[tuple[int | None, bool, bool], list[Layer]] = {}
    for layer in layers:
        size, is_last = workspace.weight_formats(layer)[0].block_size, layer.node in last
        alike.setdefault((size, bias_slot(layer) is not None, is_last), []).append(layer)
    chosen: dict[str, tuple[Format, Rounding]] = {}
    for (size, has_bias, is_last), group in alike.items():
        covariance = moments.covariance(has_bias, _AS_A_TABLE * is_last)
        blocks = rounding_order(covariance.diagonal(), size or 1)
        order = np.concatenate(blocks)
        covariance = covariance[np.ix_(order, order)].T  # In Fortran's order, to work in place.
        try:
            factor = linalg.cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            continue
        for layer in group:
            for format in workspace.weight_formats(layer):
                name = name_of(layer.node)
                follows_drift = name not in chosen and not is_last
                rounding = _rounding(layer, format, moments, blocks, factor, follows_drift)
                workspace.roundings_in(format)[name] = rounding
                chosen.setdefault(name, (format, rounding))
    return chosen


def _rounding(
    layer: Layer,
    format: Format,
    moments: Moments,
    blocks: list[np.ndarray],
    factor: np.ndarray,
    follows_drift: bool,
) -> Rounding:
    def terms_first(array: np.ndarray) -> np.ndarray:
        return array if layer.channel_axis else array.T

    weights, has_bias = terms_first(layer.weights), bias_slot(layer) is not None
    integers = np.empty(weights.shape, np.int8)
    scales = np.empty((len(blocks), layer.channels), np.float32)
    shift = np.empty(layer.channels, np.float32)
    for start in range(0, layer.channels, _OUTPUTS_AT_ONCE):
        some = np.s_[..., start : start + _OUTPUTS_AT_ONCE]
        wanted = np.array(weights[some], order="C")
        shift[some] = (moments.mean + follows_drift * moments.mean_drift) @ wanted
        if follows_drift:
            wanted += moments.correction(wanted, has_bias, np.concatenate(blocks), factor)
        integers[some], scales[some] = round_blocks(wanted, blocks, factor, format)
        if has_bias:
            restored = Encoding(format, scales[some], 0, 0).restore(integers[some])
            shift[some] -= moments.mean @ restored
    integers, scales = (np.ascontiguousarray(terms_first(x)) for x in (integers, scales))
    return Rounding(integers, shift if has_bias else None, scales)
