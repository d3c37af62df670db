"""Keeping other libraries' logs away from the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_FATAL_ONLY = 4


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Turn off a logger, and those below it that follow its level, for the length of the block."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def quiet_session_options() -> Any:
    """ONNX Runtime's options, with its log off: its errors reach us as exceptions too."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options
