"""The verdicts of the last whole run, from which docs/models.md is written."""

import csv
from pathlib import Path

RESULTS = Path(__file__).with_name("results.csv")
BACKENDS = ("onnxruntime", "openvino", "relay", "tvm")


def read_results():
    """For each case by name: its `operator`, its input's `type`, and each backend's verdict."""
    with RESULTS.open(newline="", encoding="utf-8") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def write_results(entries, outcomes):
    with RESULTS.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["case", "operator", "type", *BACKENDS])
        for name, entry in entries.items():
            found = (outcomes[backend].get(name) for backend in BACKENDS)
            verdicts = (outcome.verdict if outcome else "not run" for outcome in found)
            table.writerow([name, entry.operator, entry.dtype, *verdicts])
