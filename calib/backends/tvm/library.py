"""A model as a shared library, which refuses to run on a CPU that lacks its instructions."""

import hashlib
import os
import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path

import tvm
from tvm import relax
from tvm.support import cc

from calib.backends.tvm.cache import LinkError
from calib.backends.tvm.compiler import compile_calls, explained
from calib.backends.tvm.coverage import Coverage
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.machine_code import Compilers
from calib.errors import BackendError, CalibWarning
from calib.files import data_file
from calib.files.room import require_room_to_link
from calib.interface.base import Program

_GUARD, _TEAM, _MODEL = "calib_require_cpu", "calib_run_in_team", "calib_model"
_TEAM_SOURCE = Path(__file__).with_name("team.cc")
# Compiled for the oldest CPU of its architecture, so that it can run where the kernels cannot.
_GUARD_SOURCE = """
#ifdef __x86_64__
#include <cpuid.h>
static inline bool has_avx_vnni() {{
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}}
#elif defined(__linux__)
#include <sys/auxv.h>
static inline bool has_arm_dot() {{ return getauxval(AT_HWCAP) >> 20 & 1; }}
#else
static inline bool has_arm_dot() {{ return true; }}  // As all of Apple's have.
#endif

extern "C" void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

extern "C" int __tvm_ffi_{guard}(void*, const void*, int, void*) {{
    static const bool usable = {test};
    if (usable) return 0;
    TVMFFIErrorSetRaisedFromCStr("RuntimeError",
        "this model was built for the target {name}, whose instructions this CPU lacks; "
        "quantize it again with another target");
    return -1;
}}
"""


def find_linker(cpu: Cpu) -> str:
    """The C++ compiler that links for this target."""
    wanted = os.environ.get("CALIB_CXX") or (f"{cpu.triple}-g++" if cpu.is_foreign else cc.get_cc())
    if wanted is None or shutil.which(wanted) is None:
        raise LinkError(
            f"Saving a TVM library for {cpu.name} needs a C++ compiler, and "
            f"{wanted or 'g++ or clang++'} is not installed. CALIB_CXX can name another."
        )
    return wanted


def write_widest_library(program: Program, cpu: Cpu, path: Path) -> None:
    """Write a library with as many dynamic axes as possible, and warn of those that are fixed."""
    cause = None
    for coverage in (*Coverage.choices(program), Coverage.usual(program)):
        try:
            write_library(program.graph, coverage, cpu, path)
        except BackendError as error:
            if isinstance(error, LinkError) or not coverage.free:
                raise
            cause = cause or str(error)
            continue
        if cause:
            lengths = coverage.axes.usual.items()
            fixed = ", ".join(f"{axis} = {n}" for axis, n in lengths if axis not in coverage.free)
            message = f"the library takes only {fixed}. With dynamic axes, {cause}"
            warnings.warn(message, CalibWarning, stacklevel=5)
        return


def write_library(graph: Path, coverage: Coverage, cpu: Cpu, path: Path) -> None:
    linker = find_linker(cpu)
    options = ["-Wl,--build-id=none"] if "linux" in cpu.triple else []  # It hashes all weights.
    stored = sum(file.stat().st_size for file in (graph, data_file(graph)) if file.exists())
    try:
        require_room_to_link(4 * stored)  # Packed weights can be that much larger.
    except BackendError as error:
        raise LinkError(str(error)) from error
    with tempfile.TemporaryDirectory(prefix="calib-") as folder:
        compilers = Compilers(cpu, partial(_write_object, Path(folder)))

        def link(output: str, files: list[str]) -> None:
            runtime = _compile_runtime(Path(folder), cpu, linker)  # While LLVM finishes.
            with explained(lambda: "the model"):
                objects = compilers.results()
            cc.create_shared(output, [*files, *objects, runtime], options, cc=linker)

        with compilers.running():
            executable = compile_calls(graph, coverage, compilers, [_wrap_main])
            try:
                executable.export_library(str(path), fcompile=link, workspace_dir=folder)
            except RuntimeError as error:
                raise LinkError(f"Cannot link the TVM library: {error}") from error


def _compile_runtime(folder: Path, cpu: Cpu, compiler: str) -> str:
    """The object file with the functions that `_wrap_main` calls."""
    source, output = folder / "runtime.cc", str(folder / "runtime.o")
    guard = _GUARD_SOURCE.format(guard=_GUARD, name=cpu.name, test=cpu.test)
    source.write_text(guard + _TEAM_SOURCE.read_text())
    options = ["-c", "-fPIC", "-std=c++17", "-O1", "-fno-exceptions"]
    cc.create_executable(output, [str(source)], options, cc=compiler)
    return output


def _write_object(folder: Path, code: tvm.runtime.Module, name: str) -> str:
    path = str(folder / f"{hashlib.sha256(name.encode()).hexdigest()}.o")  # Names may be long.
    code.write_to_file(path)
    return path


@tvm.transform.module_pass(opt_level=0)
def _wrap_main(module: tvm.IRModule, context: object) -> tvm.IRModule:
    """Make `main` check the CPU, and then run the model in a team of threads."""
    main = module["main"]
    del module["main"]
    builder = relax.BlockBuilder(module)
    model = builder.add_func(main.with_attr("global_symbol", _MODEL), _MODEL)
    inputs = [relax.Var(each.name, each.ty) for each in main.params]
    guard = relax.Call(relax.ExternFunc(_GUARD), [], None, [relax.TupleType([])])
    run = relax.op.call_builtin_with_ctx(_TEAM, [model, *inputs], ty_args=[relax.AnyType()])
    with builder.function("main", inputs, pure=False):
        builder.emit(guard)
        builder.emit_func_output(builder.emit(run))
    return builder.get()
