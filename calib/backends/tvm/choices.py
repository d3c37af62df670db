"""The choices of tuning, which the cache keeps for each graph, target and model of CPU."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from calib.backends.tvm.cache import Cache
from calib.backends.tvm.cpu import Cpu
from calib.cpus import describe_cpu
from calib.errors import CalibError
from calib.files import atomic_write


def as_tuned(cpu: Cpu, graph: Path) -> Cpu:
    """The CPU with what tuning chose for this graph here, if anything."""
    known = _read(Cache(graph, cpu).choices_file)
    return replace(cpu, choices=known.get(describe_cpu(), {})) if known else cpu


def remember(cpu: Cpu, graph: Path) -> bool:
    """Keep the CPU's choices, and say whether the cache took them."""
    if (path := Cache(graph, cpu).choices_file) is not None:
        with suppress(OSError, CalibError):
            with atomic_write(path) as scratch:
                scratch.write_text(json.dumps(_read(path) | {describe_cpu(): cpu.choices}))
            return True
    return False


def _read(path: Path | None) -> dict[str, dict[str, str]]:
    """By the model of CPU. A damaged file costs only the tuning."""
    if path is not None:
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            known = json.loads(path.read_bytes()).items()
            return {cpu: {form: str(x) for form, x in each.items()} for cpu, each in known}
    return {}
