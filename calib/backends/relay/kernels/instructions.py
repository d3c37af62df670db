"""What each instruction set multiplies in one step, and how many sums its registers hold."""

from dataclasses import dataclass

from tvm import tir

from calib.backends.relay.kernels.program import Expr, cast, reinterpret, splat, vector_type

VECTORS = 2  # A register tile is this many vectors of output channels wide.


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `depth` products to each of `lanes` 32-bit sums."""

    lanes: int
    depth: int
    max_rows: int  # The most pixels of a register tile.
    intrinsic: str | None = None
    accumulates: bool = True  # Whether the intrinsic takes the sums too.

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

    def step(self, sums: Expr, inputs: Expr, weights: Expr) -> Expr:
        """Each lane multiplies the same `depth` inputs by its own weights.

        Sums are unsigned, because Winograd's may wrap, and LLVM assumes that signed ones do not.
        """
        if self.intrinsic is None:
            products = splat(cast("int32", inputs), self.lanes) * cast("int32", weights)
            return sums + cast("uint32", products)
        repeated = splat(reinterpret("uint32", inputs), self.lanes)
        if self.accumulates:
            return self._call(sums, repeated, reinterpret(sums.dtype, weights))
        return sums + self._call(reinterpret(weights.dtype, repeated), weights)

    def _call(self, *operands: Expr) -> Expr:
        dtype, count = vector_type("uint32", self.lanes), tir.const(len(operands), "uint32")
        return tir.call_llvm_pure_intrin(dtype, f"llvm.x86.{self.intrinsic}", count, *operands)


# AVX2's 8-bit instruction, vpmaddubsw, saturates. This one is exact on operands widened to 16 bits.
_VPMADDWD = Dot(8, 2, 6, "avx2.pmadd.wd", accumulates=False)

# For uint8 inputs and int8 weights. AVX-VNNI's intrinsics share the names of AVX-512's.
BYTE_DOTS = {
    "avx512-vnni": Dot(16, 4, 8, "avx512.vpdpbusd.512"),
    "avx-vnni": Dot(8, 4, 6, "avx512.vpdpbusd.256"),
    "avx2": _VPMADDWD,
    "portable": Dot(4, 1, 4),
}
# For Winograd's 16-bit operands.
WORD_DOTS = {
    "avx512-vnni": Dot(16, 2, 8, "avx512.vpdpwssd.512"),
    "avx-vnni": Dot(8, 2, 6, "avx512.vpdpwssd.256"),
    "avx2": _VPMADDWD,
    "portable": BYTE_DOTS["portable"],
}
