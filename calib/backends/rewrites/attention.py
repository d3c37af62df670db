"""The Attention operator, in MatMul, Softmax and masks. Batch and sequence may be of any length."""

import math
from functools import reduce

import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import array_of, attribute, length, operand, rank
from calib.graph.editing import input_at

_MASK, _PAST_KEY, _PAST_VALUE, _VALID_KEYS = range(3, 7)


@rewrites("Attention")
def spell_out_attention(node: ir.Node, build: Builder) -> list[ir.Value]:
    """Decompose Attention. ONNX's own function body needs a recent onnx, and far more nodes."""
    query = _by_head(build, operand(node), attribute(node, "q_num_heads"))
    key, value = (
        _with_past(node, build, operand(node, index), input_at(node, past))
        for index, past in ((1, _PAST_KEY), (2, _PAST_VALUE))
    )
    heads = build.size(query, 1)
    scale = attribute(node, "scale") or 1 / math.sqrt(length(query, 3))
    keys = build.Transpose(_repeated(build, key, heads), perm=[0, 1, 3, 2])
    scores = capped = build.MatMul(build.Mul(query, scale), keys)
    if cap := attribute(node, "softcap"):
        capped = build.Mul(build.Tanh(build.Div(scores, cap)), cap)
    bias = _bias(node, build, query, key)
    masked = capped if bias is None else build.Add(capped, bias)
    weights = _softmax(build, masked, bias)
    y = build.MatMul(weights, _repeated(build, value, heads))
    if rank(operand(node)) == 3:
        y = build.Reshape(build.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
    shown = (scores, capped, masked, weights)[attribute(node, "qk_matmul_output_mode", 0)]
    return [y, key, value, shown]


def _by_head(build: Builder, x: ir.Value, heads: int) -> ir.Value:
    """Reshape to [batch, head, position, feature]."""
    if rank(x) == 4:
        return x
    split = build.Reshape(x, [0, 0, heads, length(x, 2) // heads])
    return build.Transpose(split, perm=[0, 2, 1, 3])


def _with_past(node: ir.Node, build: Builder, x: ir.Value, past: ir.Value | None) -> ir.Value:
    x = _by_head(build, x, attribute(node, "kv_num_heads"))
    return x if past is None else build.Concat(past, x, axis=2)


def _repeated(build: Builder, x: ir.Value, heads: ir.Value) -> ir.Value:
    """Repeat the heads of keys or values to match the queries', for grouped-query attention."""
    sharing = build.Div(heads, build.size(x, 1))
    if array_of(sharing) == 1:
        return x
    return build.Gather(x, build.Div(build.Range(0, heads, 1), sharing), axis=1)


def _bias(node: ir.Node, build: Builder, query: ir.Value, key: ir.Value) -> ir.Value | None:
    """What is added to the scores: minus infinity where a key is hidden."""
    keys, mask = build.size(key, 2), input_at(node, _MASK)
    visible, terms = _visible(node, build, build.size(query, 2), keys), []
    zero, hidden = (build.constant(each, like=query) for each in (0, -math.inf))
    if mask is not None:
        is_flags = mask.dtype == ir.DataType.BOOL
        added = build.Where(mask, zero, hidden) if is_flags else build.cast(mask, query.dtype)
        missing = build.Sub(keys, build.size(mask, -1))
        if array_of(missing) != 0:  # A short mask hides the keys beyond its end.
            pads = build.Concat([0] * (2 * rank(mask) - 1), build.Unsqueeze(missing, [0]), axis=0)
            added = build.Pad(added, pads, hidden)
        terms.append(added)
    if visible:
        terms.append(build.Where(reduce(build.And, visible), zero, hidden))
    return reduce(build.Add, terms) if terms else None


def _visible(node: ir.Node, build: Builder, queries: ir.Value, keys: ir.Value) -> list[ir.Value]:
    """The conditions on positions that a key must meet for a query to see it."""
    rows, columns = build.Unsqueeze(build.Range(0, queries, 1), [1]), build.Range(0, keys, 1)
    conditions = []
    if (past := input_at(node, _PAST_KEY)) is not None:
        rows = build.Add(rows, build.size(past, 2))
    elif (valid := input_at(node, _VALID_KEYS)) is not None:
        valid = build.Reshape(valid, [-1, 1, 1, 1])
        rows = build.Add(rows, build.Sub(valid, queries))
        conditions.append(build.Less(columns, valid))
    ahead = 0 if attribute(node, "is_causal") else attribute(node, "right_window_size", -1)
    if ahead >= 0:
        conditions.append(build.Less(columns, build.Add(rows, ahead + 1)))
    if (behind := attribute(node, "left_window_size", -1)) >= 0:
        conditions.append(build.Greater(columns, build.Sub(rows, behind + 1)))
    return conditions


def _softmax(build: Builder, scores: ir.Value, bias: ir.Value | None) -> ir.Value:
    """Softmax, with zeros instead of NaN for a query that sees no key."""
    if bias is None:
        return build.Softmax(scores, axis=-1)
    sees_any = build.Greater(build.reduce("ReduceMax", bias, [-1]), -math.inf)
    if (fixed := array_of(sees_any)) is not None and fixed.all():
        return build.Softmax(scores, axis=-1)
    return build.Where(sees_any, build.Softmax(scores, axis=-1), 0)
