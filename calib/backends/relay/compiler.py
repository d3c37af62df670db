"""From a Relay module to a library for the graph executor."""

import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
from tvm import relay
from tvm.contrib import cc
from tvm.contrib.graph_executor import GraphModule

from calib.backends.relay.launcher import runtime_ignores_threads, with_launcher
from calib.backends.relay.library import explained, host_target
from calib.backends.relay.lowering import lower
from calib.errors import BackendError
from calib.files.room import require_room_to_link
from calib.logs import silenced

# A target's LLVM options are global to the process, and the first build to end would undo them.
_LLVM = threading.Lock()


def build(mod: tvm.IRModule, params: Mapping[str, Any], target: str | None) -> Any:
    """Compile, with our kernels for the 8-bit layers and Relay's stock schedules for the rest."""
    machine = host_target(target)
    with _LLVM, explained("build the model"), _untuned(), machine:
        mod = relay.transform.InferType()(mod)
        if relay.ty.is_dynamic(mod["main"].ret_type):
            raise BackendError("Relay's graph executor cannot run shapes that depend on the data")
        with tvm.transform.PassContext(opt_level=3):
            library = relay.build(lower(mod, machine), target=machine, params=dict(params))
        return with_launcher(library) if runtime_ignores_threads() else library


def executor(mod: tvm.IRModule, params: Mapping[str, Any], target: str | None) -> GraphModule:
    """Compile, and load the result into this process."""
    return _start(build(mod, params, target))


def saved_executor(path: Path) -> GraphModule:
    """Load what `save_library` wrote."""
    with tempfile.TemporaryDirectory(prefix="calib-") as folder, explained("load the library"):
        # TVM goes by the suffix, and the system would reuse a loaded library of the same name.
        return _start(tvm.runtime.load_module(shutil.copy(path, f"{folder}/model.so")))


def save_library(
    mod: tvm.IRModule, params: Mapping[str, Any], target: str | None, path: Path
) -> None:
    """Write one shared library that holds the graph, its kernels and its weights."""
    if cc.get_cc() is None:
        raise BackendError("saving a Relay library needs a C++ compiler, such as g++ or clang++")
    library = build(mod, params, target)
    require_room_to_link(sum(each.numpy().nbytes for each in library.get_params().values()))
    with _LLVM, explained("link the library"):
        # Left to itself, TVM picks the format from the name, which may be a temporary one.
        library.export_library(str(path), fcompile=cc.create_shared)


def _start(library: Any) -> GraphModule:
    with _LLVM, explained("load the model"):
        return GraphModule(library["default"](tvm.cpu()))


@contextmanager
def _untuned() -> Iterator[None]:
    """Stop Relay from downloading tuning logs, and from warning of every kernel they lack."""
    # It leaves the network alone under any context but the default one.
    with silenced("autotvm"), tvm.autotvm.apply_history_best([]):
        yield
