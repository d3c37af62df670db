"""Write the tables of operators in docs/models.md: python scripts/operator_table.py"""

import csv
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

import calib
from calib.graph.operators import RULES, Role
from calib.interface.lookup import BACKEND_NAMES
from calib.plan.placement import ATTENTION, Placement

PAGE = Path(__file__).parents[1] / "docs/models.md"
RESULTS = PAGE.parents[1] / "tests/operators/results.csv"
MARK = "<!-- `python scripts/operator_table.py` writes the rest of this page. -->"
TEMPLATE = """\
{table}

- **INT8**: if its weights are constant, and for a MatMul a matrix.
- **pass-through**: if its inputs come in 8 bits and its result is wanted in 8 bits. So a
  transformer's residual stream stays float.
- **fused**: into the INT8 operator before it. A Clip's bounds must be constant.

All else stays float, as do the bodies of If and Loop. TensorRT chooses its own kernels, and its
calibrator routes and `relay.quantize` place scales by their own rules.

## Operator coverage

ONNX Runtime must be able to run the model. Where a backend lacks or misreads an operator, calib
rewrites it in simpler ones, or raises an error that names it.

These are the results of the {cases:,} cases in ONNX's operator tests that ONNX Runtime passes. Each
is built beside an INT8 layer, with all inputs but the first as constants. TensorRT needs a GPU, and
is untested. A fault is a wrong value, a crash, or an error that names no operator.

{totals}

Operators that do not pass everywhere, with the cases that do:

{partial}

These pass on all four:

{whole}

`python -m tests.operators --record` runs these tests and random networks, and updates this page.
`--help` shows how to run a part.
"""


def support(name: str, placement: Placement) -> str:
    if RULES[name].role is Role.CLAMP:
        return "fused"
    row = placement.kernel(name)
    if row is None or RULES[name].role is not Role.LAYER:
        return "pass-through" if row else "float"
    return f"INT8, up to {row.spatial_axes}-D" if name.startswith("Conv") else "INT8"


def placements_table() -> str:
    placements = [calib.backend(name).placement(None) for name in BACKEND_NAMES]
    rows = [["Operator", *(f"`{name}`" for name in BACKEND_NAMES)]]
    alike = defaultdict(list)
    for name, rule in RULES.items():
        if rule.role:
            alike[tuple(support(name, each) for each in placements)].append(name)
    rows += [[", ".join(names), *cells] for cells, names in alike.items()]
    attention = ("INT8" if each.kernel(ATTENTION) else "float" for each in placements)
    rows.append(["The two MatMuls of attention", *attention])
    return table(rows)


def totals_table(cases: list[dict[str, str]], backends: list[str]) -> str:
    rows = [["Backend", "First input", "Passed", "Refused", "Not run", "Faults"]]
    floats = [case for case in cases if case["type"] == "float32"]
    for backend in backends:
        for label, chosen in (("any type", cases), ("float32", floats)):
            verdicts = Counter(case[backend] for case in chosen)
            counts = [verdicts.pop(name, 0) for name in ("right", "refused", "not run")]
            rows.append([f"`{backend}`", label, *map(str, (*counts, verdicts.total()))])
    return table(rows)


def share(passed: int, count: int) -> str:
    return {0: "none", count: "all"}.get(passed, f"{passed}/{count}")


def table(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page() -> str:
    with RESULTS.open(newline="", encoding="utf-8") as file:
        cases = list(csv.DictReader(file))
    backends = [name for name in BACKEND_NAMES if name in cases[0]]
    whole, alike = [], defaultdict(list)
    for operator, count in sorted(Counter(case["operator"] for case in cases).items()):
        own = [case for case in cases if case["operator"] == operator]
        right = [sum(case[backend] == "right" for case in own) for backend in backends]
        if min(right) == count:
            whole.append(operator)
        else:
            alike[" | ".join(share(each, count) for each in right)].append(operator)
    partial = [["Operator", *(f"`{name}`" for name in backends)]]
    partial += [[", ".join(names), cells] for cells, names in alike.items()]
    by_hand = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return f"{by_hand}{MARK}\n\n" + TEMPLATE.format(
        table=placements_table(),
        cases=len(cases),
        totals=totals_table(cases, backends),
        partial=table(partial),
        whole=textwrap.fill(", ".join(whole) + ".", 100),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
