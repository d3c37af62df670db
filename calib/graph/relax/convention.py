"""How a user calls their Relax module, and making another module take the same call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

# `None` for a tensor, and for a tuple the nesting of each field.
Nesting: TypeAlias = "tuple[Nesting, ...] | None"


@dataclass(frozen=True)
class Convention:
    """The name of the function to call, those of its inputs, and how its results are packed."""

    function: str
    inputs: tuple[str, ...]
    result: Nesting

    def apply(self, module: Any, entry: str = "main") -> Any:
        """A copy of the module, in which the function `entry` is called in this way."""
        from tvm import relax

        old, builder = module[entry], relax.BlockBuilder()
        inputs = [relax.Var(name, x.ty) for name, x in zip(self.inputs, old.params, strict=True)]
        body = _with_inputs(old, inputs)
        result = _packed(_tensors_in(body.body), self.result)
        body = builder.normalize(relax.SeqExpr(body.blocks, result))
        new = relax.Function(inputs, body, None, old.is_pure, old.attrs)

        changed = module.clone()
        del changed[entry]
        changed[self.function] = new.with_attr("global_symbol", self.function)
        # These drop the tuple that was made only to be taken apart again.
        changed = relax.transform.CanonicalizeBindings()(changed)
        changed[self.function] = relax.analysis.remove_all_unused(changed[self.function])
        return changed


def _tensors_in(result: Any) -> Iterator[Any]:
    """An expression for each tensor of a function's result, however its tuples nest."""
    from tvm import relax

    if not isinstance(result.ty, relax.TupleType):
        yield result
        return
    for index in range(len(result.ty.fields)):
        is_written_out = isinstance(result, relax.Tuple)
        field = result.fields[index] if is_written_out else relax.TupleGetItem(result, index)
        yield from _tensors_in(field)


def _with_inputs(function: Any, inputs: list[Any]) -> Any:
    """The function's body, reading these variables in place of its parameters."""
    from tvm import relax

    @relax.expr_functor.mutator
    class Renaming(relax.PyExprMutator):
        pass

    renaming = Renaming()
    for old, new in zip(function.params, inputs, strict=True):
        renaming.set_var_remap(old, new)
    return renaming.visit_expr(function.body)


def _packed(tensors: Iterator[Any], nesting: Nesting) -> Any:
    from tvm import relax

    if nesting is None:
        return next(tensors)
    return relax.Tuple([_packed(tensors, field) for field in nesting])
