"""What each instruction set multiplies in one step, and how many sums its registers hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tir

from calib.backends.relay.kernels.program import Expr, cast, lanes_of, like, reinterpret, splat

VECTORS = 2  # A register tile is this many vectors of output channels wide.


@dataclass(frozen=True)
class Dot:
    """`step(sums, inputs, weights)` multiplies `depth` inputs by each lane's own weights.

    Sums are uint32, because Winograd's may wrap, and LLVM assumes that signed ones do not.
    """

    lanes: int
    depth: int
    max_rows: int  # The most pixels of a register tile.
    step: Callable[[Expr, Expr, Expr], Expr]

    @property
    def width(self) -> int:
        """The output channels of a register tile."""
        return VECTORS * self.lanes

    @property
    def input_type(self) -> str:
        return "uint8" if self.depth == 4 else "int16"

    @property
    def weight_type(self) -> str:
        return "int8" if self.depth == 4 else "int16"


def _call(name: str, dtype: str, *operands: Expr) -> Expr:
    count = tir.const(len(operands), "uint32")
    return tir.call_llvm_pure_intrin(dtype, f"llvm.x86.{name}", count, *operands)


def _in_every_lane(inputs: Expr, sums: Expr, dtype: str) -> Expr:
    return reinterpret(dtype, splat(reinterpret("uint32", inputs), lanes_of(sums)))


def _vnni(name: str, sums: Expr, inputs: Expr, weights: Expr) -> Expr:
    name = f"avx512.{name}.{32 * lanes_of(sums)}"  # AVX-VNNI shares the names.
    repeated = _in_every_lane(inputs, sums, sums.dtype)
    return _call(name, sums.dtype, sums, repeated, reinterpret(sums.dtype, weights))


def _vpmaddwd(sums: Expr, inputs: Expr, weights: Expr) -> Expr:
    repeated = _in_every_lane(inputs, sums, weights.dtype)
    return sums + _call("avx2.pmadd.wd", sums.dtype, repeated, weights)


def _vpmaddubsw(sums: Expr, inputs: Expr, weights: Expr) -> Expr:
    repeated = _in_every_lane(inputs, sums, weights.dtype)
    pairs = _call("avx2.pmadd.ub.sw", "int16x16", repeated, weights)
    return sums + _call("avx2.pmadd.wd", sums.dtype, pairs, like(pairs, 1))


def _multiply_and_add(sums: Expr, inputs: Expr, weights: Expr) -> Expr:
    products = splat(cast("int32", inputs), lanes_of(sums)) * cast("int32", weights)
    return sums + cast("uint32", products)


# For Winograd's 16-bit operands.
WORD_DOTS = {
    "avx512-vnni": Dot(16, 2, 8, partial(_vnni, "vpdpwssd")),
    "avx-vnni": Dot(8, 2, 6, partial(_vnni, "vpdpwssd")),
    "avx2": Dot(8, 2, 6, _vpmaddwd),
    "portable": Dot(4, 1, 4, _multiply_and_add),
}
# For uint8 inputs and int8 weights. Without VNNI, they are widened.
BYTE_DOTS = {
    **WORD_DOTS,
    "avx512-vnni": Dot(16, 4, 8, partial(_vnni, "vpdpbusd")),
    "avx-vnni": Dot(8, 4, 6, partial(_vnni, "vpdpbusd")),
}
# Faster than vpmaddwd, and exact on the weights that `pairs` has split.
PAIRED_DOT = Dot(8, 4, 5, _vpmaddubsw)
