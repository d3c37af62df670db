"""Which instructions this machine has."""

from collections.abc import Mapping
from importlib import import_module

import numpy as np

# NumPy 2 renamed the package, and only NumPy 1.26.1 and later know the new name too.
_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"

# By NumPy's names, such as "AVX2". NumPy asks both the processor and the operating system.
CPU_FEATURES: Mapping[str, bool] = import_module(f"{_CORE}._multiarray_umath").__cpu_features__
