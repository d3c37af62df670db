"""From plain Relax to calls of scheduled CPU kernels. Each pass leaves a module that can run."""

import tvm

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.passes.canonical import Canonicalize
from calib.backends.tvm.passes.fusion import FuseQuantized
from calib.backends.tvm.passes.general import ScheduleLoops
from calib.backends.tvm.passes.layout import PlanLayout
from calib.backends.tvm.passes.lowering import LowerToKernels

__all__ = [
    "Canonicalize",
    "FuseQuantized",
    "LowerToKernels",
    "PlanLayout",
    "ScheduleLoops",
    "pipeline",
]


def pipeline(cpu: Cpu) -> list[tvm.transform.Pass]:
    return [Canonicalize(), FuseQuantized(), PlanLayout(), LowerToKernels(cpu), ScheduleLoops(cpu)]
