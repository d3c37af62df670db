"""Rewriting the operators that a runtime lacks or gets wrong, and refusing what cannot be.

A backend lists its rules and calls `apply_rules`. The files beside this one hold the rewrites, one
for each family of operators.
"""

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.functions import expand
from calib.backends.rewrites.rules import Rule, apply_rules, differs, only, refuse, rewrites
from calib.backends.rewrites.values import UnsupportedError, attribute, known, length, rank

__all__ = [
    "Builder",
    "Rule",
    "UnsupportedError",
    "apply_rules",
    "attribute",
    "differs",
    "expand",
    "known",
    "length",
    "only",
    "rank",
    "refuse",
    "rewrites",
]
