"""The RotaryEmbedding operator, in slices and products. Batch and sequence may be of any length."""

import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import attribute, length, operand, rank
from calib.graph.editing import input_at


@rewrites("RotaryEmbedding")
def spell_out_rotation(node: ir.Node, build: Builder) -> ir.Value:
    x, is_flat = operand(node), rank(operand(node)) == 3
    depth = length(x, -1) // (attribute(node, "num_heads") if is_flat else 1)
    if is_flat:
        x = build.Reshape(x, [0, 0, attribute(node, "num_heads"), depth])
    turned = attribute(node, "rotary_embedding_dim") or depth
    angles = [operand(node, 1), operand(node, 2)]
    if (positions := input_at(node, 3)) is not None:
        angles = [build.Gather(table, positions) for table in angles]
    cosines, sines = (build.Unsqueeze(each, [2 if is_flat else 1]) for each in angles)

    is_interleaved, half = attribute(node, "interleaved"), turned // 2
    spans = [(0, turned, 2), (1, turned, 2)] if is_interleaved else [(0, half), (half, turned)]
    front = x if turned == depth else build.slice(x, 3, 0, turned)
    first, second = (build.slice(front, 3, *span) for span in spans)
    parts = [
        build.Sub(build.Mul(first, cosines), build.Mul(second, sines)),
        build.Add(build.Mul(second, cosines), build.Mul(first, sines)),
    ]
    if is_interleaved:
        y = build.Reshape(build.stack(parts, 4), [0, 0, 0, turned])
    else:
        y = build.Concat(*parts, axis=3)
    if turned < depth:
        y = build.Concat(y, build.slice(x, 3, turned, depth), axis=3)
    return build.Reshape(y, [0, 0, length(operand(node), 2)]) if is_flat else y
