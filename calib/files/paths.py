"""How files are named."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]

SCRATCH_PREFIX = ".calib-"  # Of the folder in which a save is prepared, beside its target.


def data_file(model: Path) -> Path:
    """Where the weights lie of a model that is too large for one file."""
    return model.with_name(f"{model.name}.data")
