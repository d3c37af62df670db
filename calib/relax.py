"""For those who hold a Relax module, or write passes for one. See docs/relax.md."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from calib.backends import quantized
from calib.backends.tvm import TvmBackend
from calib.backends.tvm.own_module import row
from calib.calibration import calibrate
from calib.calibrators import Calibrator
from calib.errors import ModelError, OptionError
from calib.graph import load_model
from calib.graph.relax import is_relax
from calib.plan.plan import Formats
from calib.refine import Refine

__all__ = [
    "Canonicalize",
    "FuseQuantized",
    "LowerToKernels",
    "PlanLayout",
    "Quantized",
    "ScheduleLoops",
    "build",
    "pipeline",
    "quantize",
    "row",
]


class Quantized(NamedTuple):
    """A Q/DQ module, and each quantized tensor's threshold: the largest magnitude that it holds."""

    module: Any
    thresholds: dict[str, float]


def quantize(
    module: Any,
    data: Any,
    calibrator: Calibrator | str | None = None,
    *,
    refine: Refine = "fast",
    formats: Formats | None = None,
    min_sqnr_db: float | None = None,
    exclude: str | Iterable[str] = (),
    limit: int | None = None,
    scheme: str | None = None,
    target: str | None = None,
    shapes: Mapping[str, Any] | None = None,
) -> Quantized:
    """Calibrate a module and write it with `R.quantize` and `R.dequantize`, ready for `build`.

    Args:
        module: A float `IRModule`, or `(module, params)`. It is left unchanged. The result has the
            same function, inputs and outputs, and the weights as constants.
        data: A loader, or anything that `as_loader` takes.
        calibrator: As for `calib.calibrate`, and so are the options up to `limit`.
        scheme: As for `calib.quantize`, and so is `target`.
        shapes: For each input with symbolic axes, the one shape that the result takes. By default
            it is the most common in the data.
    """
    if not is_relax(module):
        raise ModelError(f"calib.relax.quantize takes a tvm.IRModule, not {type(module).__name__}")
    model = load_model(module)
    calibration = calibrate(
        model,
        data,
        calibrator=calibrator,
        refine=refine,
        formats=formats,
        min_sqnr_db=min_sqnr_db,
        exclude=exclude,
        limit=limit,
    )
    made = quantized.quantize(
        model, calibration, TvmBackend(), scheme=scheme, target=target, shapes=shapes
    )
    assert made.plan is not None
    thresholds = {name: max(map(abs, each.limits)) for name, each in made.plan.encodings.items()}
    return Quantized(made.relax_module("before"), thresholds)


def build(module: Any, target: Any = None, passes: Sequence[Any] | None = None) -> Any:
    """Compile any Relax module with calib's kernels, into an executable for the Relax VM.

    Args:
        module: A `tvm.IRModule`. It is left unchanged, and its functions keep their signatures.
        target: The name of an instruction set, such as `"avx2"`, or a TVM target. By default
            the module's attribute `calib.target`, or else the fastest that this machine has.
        passes: What to run in place of `pipeline(target)`. Operators that they leave get the
            general schedule.
    """
    TvmBackend().require()
    import tvm

    from calib.backends.tvm.compiler import build_module
    from calib.backends.tvm.passes.lowering import TARGET

    if not isinstance(module, tvm.IRModule):
        raise ModelError(f"calib.relax.build takes a tvm.IRModule, not {type(module).__name__}")
    if target is None and module.attrs is not None:
        target = module.attrs.get(TARGET)
    if passes is not None and not (isinstance(passes, Sequence) and all(map(callable, passes))):
        raise OptionError("passes must be a list of TVM passes, as calib.relax.pipeline() gives")
    return build_module(module, _cpu(target), passes)


def pipeline(target: Any = None) -> list[Any]:
    """The passes that `build`, `open` and `save` run, in order, as a new list."""
    return _passes().pipeline(_cpu(target))


def Canonicalize() -> Any:
    """The pass that inlines functions, forms dataflow blocks and gives operations one form."""
    return _passes().Canonicalize()


def FuseQuantized() -> Any:
    """The pass that moves each layer, with its Q/DQ, bias and activation, into a function."""
    return _passes().FuseQuantized()


def PlanLayout() -> Any:
    """The pass that decides which tensors are put in memory, and in what layout."""
    return _passes().PlanLayout()


def LowerToKernels(target: Any = None) -> Any:
    """The pass that replaces the functions of `FuseQuantized` with calib's kernels."""
    return _passes().LowerToKernels(_cpu(target))


def ScheduleLoops(target: Any = None) -> Any:
    """The pass that gives all other operators the general schedule."""
    return _passes().ScheduleLoops(_cpu(target))


def _passes() -> Any:
    TvmBackend().require()
    from calib.backends.tvm import passes

    return passes


def _cpu(target: Any) -> Any:
    from tvm.target import Target

    from calib.backends.tvm.cpu import find_cpu

    is_for_llvm = target == "llvm" or (isinstance(target, dict) and target.get("kind") == "llvm")
    return find_cpu(Target(target) if is_for_llvm else target)
