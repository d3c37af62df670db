"""How close a model's outputs are to the float model's. None of calib's own scoring is used."""

from collections.abc import Mapping, Sequence

import numpy as np

Outputs = Mapping[str, np.ndarray]  # Of one sample, by name.


def without_padding(output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return output[mask != 0] if mask is not None and output.ndim > mask.ndim else output


def comparable(name: str, output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """What a user reads of an output: no padded position, and no shift that a softmax ignores."""
    values = without_padding(output, mask).astype(np.float64)
    return values - values.mean(axis=-1, keepdims=True) if name == "logits" else values


def worst_sqnr_db(got: Sequence[Outputs], wanted: Sequence[Outputs]) -> float:
    """The lowest SQNR of any output, each over all samples. One that is not finite has none."""
    figures = []
    for name in wanted[0]:
        signal = sum(np.sum(each[name] ** 2) for each in wanted)
        noise = sum(np.sum((q[name] - f[name]) ** 2) for q, f in zip(got, wanted, strict=True))
        with np.errstate(divide="ignore"):
            figures.append(10 * np.log10(signal / noise) if np.isfinite(noise) else -np.inf)
    return float(min(figures))


def answers(outputs: Sequence[Outputs]) -> np.ndarray:
    """A classifier's choice for each sample."""
    return np.array([each["logits"].argmax() for each in outputs])
