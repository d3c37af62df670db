"""The `qconfig` that a module is quantized under."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tvm.relay import quantize
from tvm.target import Target

from calib.backends.relay.library import has_vnni, host_target, is_x86
from calib.errors import OptionError, nearest

# Relay's own defaults waste up to a bit of every weight, and skip layers that calibrate well.
_DEFAULTS = {"weight_scale": "max", "skip_conv_layers": [], "skip_dense_layer": False}
_KEYS = (
    *_DEFAULTS,
    *(f"{what}_{kind}" for what in ("nbit", "dtype") for kind in ("input", "weight", "activation")),
    "debug_enabled_ops",
    "do_simulation",
    "partition_conversions",
    "round_for_shift",
    "rounding",
)
_CHOICES = {
    "weight_scale": ("max", "power2"),
    "partition_conversions": ("disabled", "enabled", "fully_integral"),
}


def choose_config(target: Target | None, options: Mapping[str, Any]) -> Any:
    """The options, on top of the enclosing `qconfig` if there is one, or else of our defaults.

    The target is by default the enclosing one, or else this machine.
    """
    for key in options:
        if key not in _KEYS:  # Relay would ignore it.
            raise OptionError(f"no qconfig option {key!r} applies; try {nearest(key, _KEYS)}")
    settings = dict(_enclosing() or _DEFAULTS)
    storage = dict.fromkeys(("dtype_input", "dtype_weight"), "int16")  # The values keep 8 bits.
    if saturates(target) and not storage.keys() & options:
        settings.update(storage)
    settings.update(options)
    for key, choices in _CHOICES.items():
        if key in settings and settings[key] not in choices:
            raise OptionError(f"unknown {key}={settings[key]!r}; choose from {', '.join(choices)}")
    return quantize.qconfig(**settings)


def saturates(target: Target | None = None) -> bool:
    """Whether the target is x86 without VNNI, where Relay's 16-bit sums of products overflow."""
    target = target or Target.current() or host_target()
    return is_x86(target) and bool(target.mcpu) and not has_vnni(target)


def _enclosing() -> dict[str, Any] | None:
    # Scopes belong to a thread, so a new one sees what is current outside all of them.
    with ThreadPoolExecutor(1) as thread:
        outside = thread.submit(_current).result()
    current = _current()
    return None if str(current) == str(outside) else current


def _current() -> dict[str, Any]:
    config = quantize.current_qconfig()
    return {key: getattr(config, key) for key in _KEYS}
