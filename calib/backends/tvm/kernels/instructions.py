"""What each instruction set multiplies in one step, and how many sums its registers hold."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tvm import tirx

from calib.backends.tvm.kernels.program import (
    Expr,
    cast,
    join,
    lanes_of,
    pick,
    splat,
    vector_type,
    zeros,
)

VECTORS = 2  # The usual width of a register tile, in vectors of output channels.
MOST_WIDE_TERMS = (2**31 - 1) // (2**15 * 2**7)  # This many int16 x int8 products fit int32.


@dataclass(frozen=True)
class Dot:
    """`step(sums, x, w)` adds to each lane of `sums` the dot product of `x` and its part of `w`.

    An `x` as long as `w` has a part for each lane too.
    """

    lanes: int
    depth: int  # The length of that dot product.
    max_rows: int  # The most pixels of a register tile.
    input_type: str
    weight_type: str
    sum_type: str
    step: Callable[[Expr, Expr, Expr], Expr]
    fma: Callable[[Expr, Expr, Expr], Expr]  # float32 `a * b + c`, rounded once.
    input_offset: int = 0  # What `step` takes off each input.
    keeps_bytes: bool = False  # Whether weights stay int8 in memory, and are widened as they load.
    most_terms: int | None = None  # A sum of more products than this could overflow.
    widen: Callable[[Expr], Expr] = field(default=lambda sums: sums)  # To one sum for each lane.
    vectors: int = VECTORS

    @property
    def width(self) -> int:
        """The output channels of a register tile."""
        return self.vectors * self.lanes

    @property
    def stored_type(self) -> str:
        """The type of the weights in memory."""
        return "int8" if self.keeps_bytes else self.weight_type


def _to_every_lane(x: Expr, like: Expr) -> Expr:
    """Repeat 32 bits of inputs until they fill a vector."""
    if lanes_of(x) == lanes_of(like):
        return x
    word = splat(tirx.reinterpret("int32", x), lanes_of(like) // lanes_of(x))
    return tirx.reinterpret(like.ty.dtype, word)


def in_order(sums: Expr) -> Expr:
    """The same sums. LLVM may not regroup the additions around them, and spill registers."""
    dtype = sums.ty.dtype
    floats = vector_type("float32", dtype.bits * dtype.lanes // 32)
    fenced = tirx.call_llvm_pure_intrin(
        floats, "llvm.arithmetic.fence", tirx.reinterpret(floats, sums)
    )
    return tirx.reinterpret(dtype, fenced)


def pack_bytes(vectors: list[Expr], zero_point: Expr | None) -> Expr:
    """Four vectors of int32, plus a zero-point, saturated to uint8. LLVM would shuffle thrice."""
    halves = [
        tirx.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.packssdw", *pair)
        for pair in (vectors[:2], vectors[2:])
    ]
    if zero_point is not None:
        halves = [saturating_add(half, splat(cast("int16", zero_point), 16)) for half in halves]
    words = tirx.reinterpret(
        "int32x8", tirx.call_llvm_pure_intrin("uint8x32", "llvm.x86.avx2.packuswb", *halves)
    )
    return tirx.reinterpret("uint8x32", in_order(pick([words], [0, 4, 1, 5, 2, 6, 3, 7])))


def saturating_add(a: Expr, b: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(a.ty.dtype, "llvm.sadd.sat", a, b)


def _vpdpbusd(sums: Expr, x: Expr, w: Expr) -> Expr:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes_of(sums)}"  # AVX-VNNI shares the name.
    return tirx.call_llvm_pure_intrin(sums.ty.dtype, name, sums, _to_every_lane(x, w), w)


def _vpdpwssd(sums: Expr, x: Expr, w: Expr) -> Expr:
    name = f"llvm.x86.avx512.vpdpwssd.{32 * lanes_of(sums)}"
    return tirx.call_llvm_pure_intrin(sums.ty.dtype, name, sums, _to_every_lane(x, w), w)


def _vpmaddwd(sums: Expr, x: Expr, w: Expr) -> Expr:
    name = "llvm.x86.avx2.pmadd.wd"
    return in_order(sums + tirx.call_llvm_pure_intrin(sums.ty.dtype, name, _to_every_lane(x, w), w))


def add_pairs(sums: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """Add pairs of products to two 16-bit sums per lane. A pair saturates beyond 16 bits."""
    whole = max(unsigned, signed, key=lanes_of)
    factors = (_to_every_lane(each, whole) for each in (unsigned, signed))
    return sums + tirx.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", *factors)


def join_pairs(pairs: Expr) -> Expr:
    ones = splat(tirx.const(1, "int16"), 16)
    return tirx.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", pairs, ones)


def _vpmaddubsw(sums: Expr, x: Expr, w: Expr) -> Expr:
    return sums + join_pairs(add_pairs(zeros("int16", 16), x, w))


def _sdot(sums: Expr, x: Expr, w: Expr) -> Expr:
    """Arm's two factors are both signed, so the input is shifted by 128."""
    flipped = tirx.reinterpret("int8x16", _to_every_lane(x, w)) ^ splat(
        tirx.const(-128, "int8"), 16
    )
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", sums, flipped, w)


def vpshufb(block: Expr, picks: Expr) -> Expr:
    """For each of 32 picks, that byte of a 16-byte block."""
    return tirx.call_llvm_pure_intrin(
        "uint8x32", "llvm.x86.avx2.pshuf.b", join([block] * 2, 32), picks
    )


def _spread(x: Expr, like: Expr) -> Expr:
    return splat(x, lanes_of(like) // lanes_of(x))


def _integer_step(sums: Expr, x: Expr, w: Expr) -> Expr:
    return sums + _spread(cast("int32", x), w) * cast("int32", w)


def _float_step(sums: Expr, x: Expr, w: Expr) -> Expr:
    return _spread(x, w) * w + sums


def _native_fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type("float32", lanes_of(a)), "llvm.fma", a, b, c)


def _portable_fma(a: Expr, b: Expr, c: Expr) -> Expr:
    # Without the instruction, llvm.fma is a library call for each lane. This product is exact too.
    return cast("float32", cast("float64", a) * cast("float64", b) + cast("float64", c))


INTEGER_DOTS = {
    "avx512-vnni": Dot(16, 4, 7, "uint8", "int8", "int32", _vpdpbusd, _native_fma),
    "avx-vnni": Dot(8, 4, 6, "uint8", "int8", "int32", _vpdpbusd, _native_fma),
    "avx2": Dot(8, 2, 6, "int16", "int16", "int32", _vpmaddwd, _native_fma),
    "arm-dot": Dot(4, 4, 8, "uint8", "int8", "int32", _sdot, _native_fma, input_offset=128),
    "portable": Dot(4, 1, 4, "int16", "int16", "int32", _integer_step, _portable_fma),
}
# Faster than vpmaddwd, and exact on the weights that `pairing` has arranged.
PAIRED_DOT = Dot(8, 4, 5, "uint8", "int8", "int32", _vpmaddubsw, _native_fma)
# The same, for `short_sums`, whose 16-bit sums take registers too.
SHORT_SUM_DOT = replace(PAIRED_DOT, max_rows=4)
# The same instruction with signed inputs and unsigned weights. It is exact on the rows that
# `small_inputs` prepares.
SMALL_INPUT_DOT = replace(PAIRED_DOT, max_rows=3, input_type="int8", weight_type="uint8")
# On AVX2, 16 products of 255 and -8 still fit each of a lane's two 16-bit sums.
W4A8_DOTS = {
    **INTEGER_DOTS,
    "avx2": Dot(
        8, 4, 6, "uint8", "int8", "int16", add_pairs, _native_fma, most_terms=32, widen=join_pairs
    ),
}
# For 16-bit operands, such as Winograd's.
WIDE_DOTS = {
    "avx512-vnni": Dot(16, 2, 7, "int16", "int16", "int32", _vpdpwssd, _native_fma),
    "avx-vnni": Dot(8, 2, 6, "int16", "int16", "int32", _vpdpwssd, _native_fma),
    "avx2": INTEGER_DOTS["avx2"],
}
FLOAT_DOTS = {
    name: Dot(dot.lanes, 1, dot.max_rows, "float32", "float32", "float32", _float_step, dot.fma)
    for name, dot in INTEGER_DOTS.items()
}
W8_DOTS = {name: replace(dot, keeps_bytes=True) for name, dot in FLOAT_DOTS.items()}
W8A16_DOTS = {
    name: replace(dot, keeps_bytes=True, most_terms=MOST_WIDE_TERMS)
    for name, dot in {
        **WIDE_DOTS,
        "arm-dot": Dot(4, 1, 8, "int16", "int16", "int32", _integer_step, _native_fma),  # smlal
        "portable": INTEGER_DOTS["portable"],
    }.items()
}
