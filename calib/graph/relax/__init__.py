"""Translating a Relax module to ONNX, so that it is a model like any other.

Only `convention` can be imported without TVM.
"""

import sys


def is_relax(source: object) -> bool:
    """Whether this is an `IRModule` of current TVM, alone or in a pair with its weights."""
    module = source[0] if isinstance(source, tuple) and len(source) == 2 else source
    tvm = sys.modules.get("tvm")  # Whoever holds a module has imported TVM.
    # Releases with Relay have the same class, but not yet `tirx`.
    return tvm is not None and hasattr(tvm, "tirx") and isinstance(module, tvm.IRModule)
