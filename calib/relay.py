"""For those who already hold a Relay module (TVM 0.14 to 0.19). See docs/relay.md."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from calib.backends.relay.library import has_relay
from calib.calibrators import Calibrator, as_calibrator, choose_ranges
from calib.data import Recording, record
from calib.data.batch import batch_dimension
from calib.data.rebatch import fit_batch, rebatch
from calib.errors import BackendUnavailableError
from calib.signature import TensorSpec

__all__ = ["Quantized", "dataset", "quantize"]


class Quantized(NamedTuple):
    """An integer module, and each quantized tensor's threshold: 127 times its scale."""

    module: Any
    thresholds: dict[str, float]


def quantize(
    mod: Any,
    params: Mapping[str, Any] | None,
    loader: Any,
    calibrator: Calibrator | str | None = None,
    *,
    limit: int | None = None,
    **qconfig: Any,
) -> Quantized:
    """Quantize a module with `relay.quantize`, at the thresholds that a calibrator chooses.

    Args:
        mod: A float32 `IRModule` with static shapes. It is left unchanged.
        params: Its parameters, which become constants of the result.
        loader: A loader, or anything that `as_loader` takes.
        calibrator: A method or its name; by default `MSE()`.
        limit: The most samples to draw.
        qconfig: Options of `relay.quantize.qconfig`, such as `skip_conv_layers=[0]`.
    """
    _require_relay()
    from calib.backends.relay.module.config import choose_config, saturates
    from calib.backends.relay.module.model import RelayModel
    from calib.backends.relay.module.passes import Annotated, threshold

    calibrator, config = as_calibrator(calibrator), choose_config(None, qconfig)
    model = RelayModel(mod, params)
    annotated = Annotated(model.function, config)
    with record(loader, model.inputs, limit=limit) as recording:
        ranges = choose_ranges(model.measure(recording, annotated.tensors), calibrator)
    thresholds = {name: threshold(limits) for name, limits in ranges.items()}
    return Quantized(annotated.realize(ranges, saturates=saturates()), thresholds)


def dataset(
    loader: Any, mod: Any, params: Mapping[str, Any] | None = None
) -> Iterable[dict[str, np.ndarray]]:
    """A loader as the `dataset` of `relay.quantize.quantize`: the same dicts on every pass.

    Give `params` if the weights are among the arguments of the module's `main`.
    """
    _require_relay()
    from calib.backends.relay.module.model import bind, input_specs

    specs = input_specs(bind(mod, params)["main"])
    return _Dataset(record(loader, specs), specs)


class _Dataset:
    def __init__(self, recording: Recording, specs: tuple[TensorSpec, ...]) -> None:
        self._recording = recording
        self._specs = specs
        weakref.finalize(self, recording.close)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        names, size = [spec.name for spec in self._specs], batch_dimension(self._specs)
        batches = iter(self._recording)
        # Relay cannot discount padding, so batches are joined until only the last needs any.
        for batch in rebatch(batches, size, self._specs) if isinstance(size, int) else batches:
            for piece in fit_batch(batch, self._specs):
                yield dict(zip(names, map(np.array, piece.inputs), strict=True))


def _require_relay() -> None:
    if not has_relay():
        raise BackendUnavailableError(
            "this Python has no Relay, which needs TVM 0.14 to 0.19; see docs/relay.md"
        )
