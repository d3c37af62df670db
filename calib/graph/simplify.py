"""The steps that fold constants, and bring operators to the form that integer kernels expect."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from calib.graph.bias import MATMUL_AND_BIAS_TO_GEMM
from calib.graph.canonical import name_global_pooling, simplify_gemms
from calib.graph.editing import Editor, name_of, operator
from calib.graph.opsets import OPSET, opset_of
from calib.graph.pads import fix_sizes_behind_pads, spell_out_dilated_padding
from calib.graph.rules import is_random
from calib.logs import silenced

Step = Callable[[ir.Model], object]

_LARGEST_FOLDED = 2**28  # In values.
# Not the optimizer's default set, which takes an epsilon of 1e-9 for zero and drops its Add.
_REWRITES = (
    rules.cast_constant_of_shape_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.max_min_rule,
    rules.min_max_rule,
    rules.successive_clip_relu_rule,
    rules.successive_relu_clip_rule,
    rules.normalize_pad_format_conv_rule,
    rules.fuse_pad_into_conv_rule,
    MATMUL_AND_BIAS_TO_GEMM,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
)


def simplified(source: ir.Model, kept: Collection[ir.Node]) -> ir.Model:
    """A simpler copy, in which no step has touched the `kept` nodes of the source."""
    model = _after(_STEPS, source, kept)
    try:
        return model.clone()  # Cloning fails if a step left a node with a dangling input.
    except (RuntimeError, ValueError):
        return _after(_STEPS, source, kept, check_each=True)


def _after(
    steps: Sequence[Step], source: ir.Model, kept: Collection[ir.Node], check_each: bool = False
) -> ir.Model:
    """Apply the steps to a copy of the model, leaving out any step that fails."""
    model = source.clone()
    pairs = zip(source.graph.all_nodes(), model.graph.all_nodes(), strict=True)
    hidden = [copy for node, copy in pairs if node in kept or is_random(node)]
    if hidden:  # Shapes cannot be inferred through them later.
        passes.ShapeInferencePass(strict_mode=False)(model)
    with _disguised(hidden):
        for step in steps:
            try:
                step(model)
                if check_each:
                    model.clone()
            except (RuntimeError, ValueError):  # It may have stopped halfway, so start again.
                others = [each for each in steps if each is not step]
                return _after(others, source, kept, check_each)
    return model


@contextmanager
def _disguised(nodes: Sequence[ir.Node]) -> Iterator[None]:
    """Hide nodes from every step, by giving them an unknown operator type for a while."""
    op_types = [node.op_type for node in nodes]
    for number, node in enumerate(nodes):
        node.op_type = f"Kept{number}"
    yield
    for node, op_type in zip(nodes, op_types, strict=True):
        node.op_type = op_type


def _fold(model: ir.Model) -> None:
    with silenced("onnxscript.optimizer._constant_folding"):  # It logs what it leaves unfolded.
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            output_size_limit=_LARGEST_FOLDED,
            should_fold=lambda node: True,  # Weights behind a Cast or Transpose must be constant.
        )
    if opset_of(model) < 18:
        # It writes an even split as opset 18 does. Before that, the outputs are simply counted.
        for node in model.graph.all_nodes():
            if operator(node) == "Split":
                node.attributes.pop("num_outputs", None)
    passes.RemoveUnusedNodesPass()(model)
    _lift_constants(model)


def _lift_constants(model: ir.Model) -> None:
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _fold_pads(model: ir.Model) -> None:
    while fix_sizes_behind_pads(model.graph):  # Each Pad that folds gives the next its size.
        _fold(model)


def _rewrite(model: ir.Model) -> None:
    spell_out_dilated_padding(model.graph)
    rewriter.rewrite(model, _REWRITES)
    _restore_displaced_constants(model.graph)
    _make_rules_forget()


def _make_rules_forget() -> None:
    """Show the rules another graph. Each holds on to the last that it saw, weights and all."""
    node = ir.node("Identity", [x := ir.val("x")], outputs=[y := ir.val("y")])
    graph = ir.Graph([x], [y], nodes=[node], opset_imports={"": OPSET})
    rewriter.rewrite(ir.Model(graph, ir_version=8), _REWRITES)


def _restore_displaced_constants(graph: ir.Graph) -> None:
    """Register again the constants that lost their names when two rewrites chose the same one."""
    displaced = [
        value
        for node in graph.all_nodes()
        for value in node.inputs
        if value and value.const_value and not value.is_initializer() and not value.producer()
    ]
    if displaced:
        editor = Editor(graph)
        for value in dict.fromkeys(displaced):
            value.name = editor.name(name_of(value))
            graph.register_initializer(value)


_STEPS: tuple[Step, ...] = (
    *(_fold, _fold_pads, _rewrite) * 2,  # Twice, since each enables more of the other.
    _lift_constants,
    passes.LiftSubgraphInitializersToMainGraphPass(),
    passes.IdentityEliminationPass(),
    passes.CommonSubexpressionEliminationPass(),
    passes.OutputFixPass(),
    lambda model: simplify_gemms(model.graph),
    lambda model: name_global_pooling(model.graph),
    passes.RemoveUnusedNodesPass(),
)
