"""The tables of a Resize along a dynamic axis, which are computed at run time."""

from fractions import Fraction

import onnx_ir as ir
from tvm import relax, te, tirx

from calib.backends.tvm.importer.facts import NotSymbolicError
from calib.backends.tvm.sizes import Size, expression

TIE = 1e-6  # A position this near to a half counts as a tie, to allow for float32 rounding.
_FINEST = 256  # The largest denominator of a scale whose product with a length is exact in float32.


def scaled(length: Size, scale: float) -> Size:
    ratio = Fraction(scale)
    if ratio.denominator > _FINEST:
        raise NotSymbolicError(f"float32 rounding decides the size that a scale of {scale:g} gives")
    return length * ratio.numerator // ratio.denominator


def free_tables(
    builder: relax.BlockBuilder, node: ir.Node, length: Size, size: Size, scale: float | None
) -> list[relax.Expr]:
    """The inputs that each output reads and, unless it takes the nearest, their weights."""
    text = node.attributes.get_string
    mode = text("coordinate_transformation_mode", "half_pixel")
    is_nearest = text("mode", "nearest") == "nearest"

    def position(index: tirx.Expr, *sizes: tirx.Expr) -> tirx.Expr:
        output, had, wanted = (x.astype("float32") for x in (index, *sizes))
        ratio = wanted / had if scale is None else tirx.const(scale, "float32")
        if mode == "asymmetric":
            return output / ratio
        if mode == "align_corners":
            return output * (had - 1) / tirx.max(wanted - 1, 1)
        centred = (output + 0.5) / ratio - 0.5
        return centred if mode == "half_pixel" else tirx.Select(wanted > 1, centred, output)

    def source(tap: tirx.Expr, place: tirx.Expr) -> tirx.Expr:
        if not is_nearest:
            return tirx.floor(place) + tap.astype("float32")
        return {
            "ceil": tirx.ceil(place),
            "floor": tirx.floor(place),
            "round_prefer_ceil": tirx.floor(place + 0.5 + TIE),
            "round_prefer_floor": tirx.ceil(place - 0.5 - TIE),
        }[text("nearest_mode", "round_prefer_floor")]

    def taps(had: tirx.Expr, wanted: tirx.Expr) -> te.Tensor:
        def element(tap: tirx.Var, index: tirx.Var) -> tirx.Expr:
            nearby = source(tap, position(index, had, wanted)).astype("int64")
            return tirx.max(tirx.min(nearby, had - 1), 0).astype("int32")

        return te.compute([1 if is_nearest else 2, wanted], element, name="taps")

    def weights(had: tirx.Expr, wanted: tirx.Expr) -> te.Tensor:
        def element(tap: tirx.Var, index: tirx.Var) -> tirx.Expr:
            place = position(index, had, wanted)
            return 1 - tirx.abs(source(tap, place) - place)

        return te.compute([2, wanted], element, name="weights")

    tables = [taps] if is_nearest else [taps, weights]
    return [builder.emit_te(table, expression(length), expression(size)) for table in tables]
