"""Write docs/operators.md from the backends' rules and results: python scripts/operator_table.py"""

import csv
import textwrap
from collections import Counter
from pathlib import Path

import calib
from calib.graph.operators import RULES, Role
from calib.interface.lookup import BACKEND_NAMES
from calib.plan.placement import ATTENTION, Placement

PAGE = Path(__file__).parents[1] / "docs/operators.md"
RESULTS = PAGE.parents[1] / "tests/operators/results.csv"
TEMPLATE = """\
# Operators

`python scripts/operator_table.py` writes this page from the code and from the last whole run of the
operator tests.

## In INT8

{table}

- **INT8**: wherever its weights are constant. A MatMul's must be a matrix.
- **between**: where its inputs come in 8 bits and its result is wanted in 8 bits.
- **fused**: into the INT8 operator before it. A Clip's bounds must be constant.

Every other operator stays float. The table shows what calib asks for: TensorRT chooses its own
kernels. `relay.quantize` and TensorRT's calibrator route place scales by their own rules. For one
model, `quantized.float_ops` gives each float node with the reason.

## In float

ONNX Runtime calibrates every model, so it limits what any backend can take. Where a backend lacks
an operator or misreads it, calib spells it in simpler ones. What is left raises a `CalibError` that
names the operator; in a comparison, that costs only that backend's rows.

Each backend is held to ONNX's own operator tests: the {cases:,} cases on tensors of NumPy's numbers
that plain ONNX Runtime passes. A case goes through `calibrate`, `quantize` and `open` beside a
small INT8 layer, with all inputs but the first as constants. TensorRT needs a GPU, and has not been
through them.

{totals}

A **fault** is a wrong value, a crash, a build that its own check stops, or an error that names no
operator. These operators have a case that is not right somewhere; the table gives the cases that
are:

{partial}

Every case of these is right on all four:

{whole}

## Running the tests

| Command | Runs |
|---|---|
| `python -m tests.operators --record` | Everything; writes this page and `results.csv` |
| `python -m tests.operators tvm --only resize` | The cases whose names match, on one backend |
| `python -m tests.operators openvino --again` | What was not right the last time |
| `python -m tests.operators --only 'pooling-' --seeds 200` | More random networks of one family |

The random networks put a convolution, pooling, resizing, padding, indexing, reduction or recurrent
layer with drawn attributes between two INT8 layers. Short chains of odd sizes run on every target
that the CPU has. Relay needs `CALIB_RELAY_PYTHON`. The ordinary tests run a seeded share of cases
and networks, and fail if a case that `tests/operators/results.csv` calls right no longer is.
"""


def support(name: str, placement: Placement) -> str:
    if RULES[name].role is Role.CLAMP:
        return "fused"
    row = placement.kernel(name)
    if row is None or RULES[name].role is not Role.LAYER:
        return "between" if row else "float"
    return f"INT8, up to {row.spatial_axes}-D" if name.startswith("Conv") else "INT8"


def placements_table() -> str:
    placements = [calib.backend(name).placement(None) for name in BACKEND_NAMES]
    rows = [["Operator", *(f"`{name}`" for name in BACKEND_NAMES)]]
    names = [name for name, rule in RULES.items() if rule.role]
    rows += [[name, *(support(name, each) for each in placements)] for name in names]
    attention = ("INT8" if each.kernel(ATTENTION) else "float" for each in placements)
    rows.append(["The two MatMuls of attention", *attention])
    return table(rows)


def totals_table(cases: list[dict[str, str]], backends: list[str]) -> str:
    rows = [["Backend", "First input", "Right", "Refused", "Not run", "Faults"]]
    floats = [case for case in cases if case["type"] == "float32"]
    for backend in backends:
        for label, chosen in (("any type", cases), ("float32", floats)):
            verdicts = Counter(case[backend] for case in chosen)
            counts = [verdicts.pop(name, 0) for name in ("right", "refused", "not run")]
            rows.append([f"`{backend}`", label, *map(str, (*counts, verdicts.total()))])
    return table(rows)


def table(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page() -> str:
    with RESULTS.open(newline="", encoding="utf-8") as file:
        cases = list(csv.DictReader(file))
    backends = [name for name in BACKEND_NAMES if name in cases[0]]
    partial, whole = [["Operator", "Cases", *(f"`{name}`" for name in backends)]], []
    for operator, count in sorted(Counter(case["operator"] for case in cases).items()):
        own = [case for case in cases if case["operator"] == operator]
        right = [sum(case[backend] == "right" for case in own) for backend in backends]
        if min(right) == count:
            whole.append(operator)
        else:
            partial.append([operator, *map(str, (count, *right))])
    return TEMPLATE.format(
        table=placements_table(),
        cases=len(cases),
        totals=totals_table(cases, backends),
        partial=table(partial),
        whole=textwrap.fill(", ".join(whole) + ".", 100),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
