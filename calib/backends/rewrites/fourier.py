"""Fourier transforms, as products with a matrix."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import (
    UnsupportedError,
    attribute,
    known,
    length,
    operand,
    rank,
)
from calib.graph.editing import input_at

_LONGEST = 4096  # The matrix of a complex transform of this length takes 268 MB.
AXIS_AS_INPUT = 20  # From this opset on, the default axis is the last but one, and not the second.


def dft_axis(node: ir.Node, opset: int) -> int:
    axis = known(node, 2, -2) if opset >= AXIS_AS_INPUT else attribute(node, "axis", 1)
    return int(np.ravel(axis)[0]) % rank(operand(node))


@rewrites("DFT")
def dft_by_matrix(node: ir.Node, build: Builder) -> ir.Value:
    x, axis = operand(node), dft_axis(node, build.opset)
    inverse, onesided = (bool(attribute(node, name)) for name in ("inverse", "onesided"))
    given, last = length(x, axis), rank(x) - 1
    points = int(np.ravel(known(node, 1, 2 * (given - 1) if inverse and onesided else given))[0])
    used = min(given, points // 2 + 1 if inverse and onesided else points)
    if used < given:
        x = build.slice(x, axis, 0, used)
    order = [*(each for each in range(last) if each != axis), axis, last]
    if axis != last - 1:
        x = build.Transpose(x, perm=order)
    y = _transform(build, x, _matrix(used, points, inverse, onesided), length(operand(node), -1))
    return y if axis == last - 1 else build.Transpose(y, perm=np.argsort(order).tolist())


@rewrites("STFT")
def stft_by_matrix(node: ir.Node, build: Builder) -> ir.Value:
    signal, window = operand(node), input_at(node, 2)
    parts, step = length(signal, 2), int(np.ravel(known(node, 1))[0])
    points = int(np.ravel(known(node, 3))[0]) if window is None else length(window, 0)
    starts = build.Range(0, build.Sub(build.size(signal, 1), points - 1), step)
    frames = build.Gather(
        signal, build.Add(build.Unsqueeze(starts, [1]), list(range(points))), axis=1
    )
    if window is not None:
        frames = build.Mul(frames, build.Unsqueeze(window, [1]))
    matrix = _matrix(points, points, False, bool(attribute(node, "onesided", 1)))
    return _transform(build, frames, matrix, parts)


def _matrix(inputs: int, points: int, inverse: bool, onesided: bool) -> np.ndarray:
    """What each part of each input adds to each part of each output: [input, 2, output, part]."""
    if points > _LONGEST:
        raise UnsupportedError(f"it has {points} points, and the most is {_LONGEST}")
    units = np.stack([np.eye(inputs), 1j * np.eye(inputs)], axis=1)
    if inverse and onesided:
        return np.fft.irfft(units, points)[..., None]
    spectra = (np.fft.ifft if inverse else np.fft.fft)(units, points)
    spectra = spectra[..., : points // 2 + 1] if onesided else spectra
    return np.stack([spectra.real, spectra.imag], axis=-1)


def _transform(build: Builder, x: ir.Value, matrix: np.ndarray, parts: int) -> ir.Value:
    """Transform the last two axes, which hold the points and their real and imaginary parts."""
    kept = [0] * (rank(x) - 2)
    rows = len(matrix) * parts
    weights = build.constant(matrix[:, :parts].reshape(rows, -1), like=x)
    flat = build.MatMul(build.Reshape(x, [*kept, rows]), weights)
    return build.Reshape(flat, [*kept, *matrix.shape[2:]])
