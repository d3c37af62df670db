"""Local rewrites: a rule looks at one call, and at what has been written before it."""

from collections.abc import Callable, Mapping, Sequence

from tvm import relax

from calib.backends.tvm.expressions import operator_of
from calib.backends.tvm.passes.blocks import rebind
from calib.backends.tvm.passes.dataflow import Dataflow

# A rule returns the call's replacement, or `None` to leave the call to the next rule.
Rule = Callable[["Block", relax.Call], relax.Expr | None]
Rules = Sequence[Mapping[str, Rule]]  # Each by the operator that it rewrites.


class Block(Dataflow):
    """A dataflow block as it is being written."""

    def __init__(self, builder: relax.BlockBuilder, rules: Rules) -> None:
        super().__init__()
        self.builder, self._rules = builder, rules

    def emit(self, value: relax.Expr) -> relax.Var:
        """Bind a value, with the rules applied, where later rules can see it."""
        value = self.builder.normalize(value)
        variable = relax.DataflowVar("lv", value.ty)
        self.bind(variable, value)
        return variable

    def bind(self, variable: relax.Var, value: relax.Expr) -> None:
        name = operator_of(value)
        spellings = (table[name](self, value) for table in self._rules if name and name in table)
        value = next((each for each in spellings if each is not None), value)
        self.define(variable, rebind(self.builder, variable, value))
