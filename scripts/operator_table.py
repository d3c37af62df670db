"""Write docs/operators.md from the backends' own rules: python scripts/operator_table.py"""

import textwrap
from pathlib import Path

import onnx

import calib
from calib.backends import BACKEND_NAMES
from calib.backends.tvm.graph.converters import operators
from calib.graph.rules import RULES, Role
from calib.plan.placement import Placement

PAGE = Path(__file__).parents[1] / "docs/operators.md"
TEMPLATE = """\
# Operators

`python scripts/operator_table.py` writes this page from the code.

## In INT8

{table}

- **INT8**: wherever its weights are constant. A MatMul's must be a matrix.
- **between**: where its inputs come in 8 bits and its result is wanted in 8 bits.
- **fused**: into the INT8 operator before it. A Clip's bounds must be constant.

Every other operator stays float. The table shows what calib asks for: TensorRT chooses its own
kernels. `relay.quantize` and TensorRT's calibrator route place scales by their own rules. For one
model, `quantized.float_ops` gives each float node with the reason.

## In float

ONNX Runtime calibrates every model, so it limits what any backend can take. Relay and TensorRT take
what the ONNX importer of the installed release does.

The `tvm` backend imports these standard operators:

{imported}

It lacks those below. Unless its inputs are constant or follow from shapes, one of them
raises `BackendError` with its name; in a comparison, that costs only the TVM rows.

{missing}
"""
# Operators that came after opset 23 would make the page depend on the release of onnx.
NEWEST_OPSET = 23


def support(name: str, placement: Placement) -> str:
    if RULES[name].role is Role.CLAMP:
        return "fused"
    if name not in placement.layers:
        return "between" if name in placement.bridges else "float"
    return f"INT8, up to {placement.spatial_axes}-D" if name.startswith("Conv") else "INT8"


def table() -> str:
    placements = [calib.backend(name).placement(None) for name in BACKEND_NAMES]
    rows = [["Operator", *(f"`{name}`" for name in BACKEND_NAMES)]]
    rows.append(["---"] * len(rows[0]))
    rows += [[name, *(support(name, each) for each in placements)] for name in RULES]
    attention = ("INT8" if each.attention else "float" for each in placements)
    rows.append(["The two MatMuls of attention", *attention])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page() -> str:
    def listed(names: set[str]) -> str:
        return textwrap.fill(", ".join(sorted(names)) + ".", 100)

    standard = {
        schema.name
        for schema in onnx.defs.get_all_schemas_with_history()
        if not schema.domain and schema.since_version <= NEWEST_OPSET
    }
    imported, missing = standard & operators(), standard - operators()
    return TEMPLATE.format(table=table(), imported=listed(imported), missing=listed(missing))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
