"""How a measured figure reads, in a table, on a page or in a sentence."""

import math
from collections.abc import Mapping, Sequence

from calib.comparison.records import EXACT_SQNR_DB

DASH = "-"  # Nothing was measured.
SHOWN = 8  # Names in a list, or lines of a table, before the rest are left out or folded away.
_SPELLINGS = {"map": "mAP", "iou": "IoU", "miou": "mIoU", "map50": "mAP50", "map75": "mAP75"}
_INITIALS = ("cer", "kl", "rms", "wer")


def title(name: str) -> str:
    """A figure's name as the field writes it: "recall@10" for `recall_at_10`."""
    words = name.replace("_at_", "@").split("_")
    return " ".join(x.upper() if x in _INITIALS else _SPELLINGS.get(x, x) for x in words)


def measure(value: float | None) -> str:
    """A task's figure, which may be a share, a perplexity or an error in any unit."""
    return number(value, ".4f" if not value or 0.001 <= abs(value) < 1e4 else ".2e")


def number(value: float | None, style: str, unit: str = "") -> str:
    return DASH if value is None else format(value, style) + unit


def significant(value: float | None) -> str:
    """Three significant digits or more, and no exponent: nothing measured ever reads as 0."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    return number(value, f".{decimals}f")


def decibels(value: float | None) -> str:
    return DASH if value is None else "exact" if value == EXACT_SQNR_DB else f"{value:.1f}"


def percent(share: float | None) -> str:
    if share is None:
        return DASH
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
    return ", ".join(names[:SHOWN]) + more


def work(shares: Mapping[str, float]) -> str:
    return "work: " + ", ".join(f"{share:.1%} {format}" for format, share in shares.items())
