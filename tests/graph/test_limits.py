import sys

import onnx
import pytest

import calib
from calib.graph.limits import MAX_DEPTH
from tests.graphs import parse


def nested_ifs(depth):
    model = parse("(float[2] x, bool flag) => (float[2] y0) { y0 = Neg(x) }")
    node = model.graph.node[0]
    for level in range(1, depth + 1):
        node.op_type, node.input[0] = "If", "flag"
        for name, output in (("else_branch", f"e{level}"), ("then_branch", f"y{level}")):
            body = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            body.name = output
            body.output.append(onnx.helper.make_tensor_value_info(output, 1, [2]))
            inner = body.node.add(op_type="Neg", input=["x"], output=[output])
        node = inner
    return model


def functions(*bodies):
    imports = 'opset_import: ["": 17, "local": 1]'
    text = f"<ir_version: 8, {imports}> test (float[2] x) => (float[2] y) {{ y = local.f0(x) }}"
    for number, body in enumerate(bodies):
        text += f'\n<domain: "local", {imports}> f{number} (a) => (b) {{ {body} }}'
    return onnx.parser.parse_model(text)


def test_nesting_up_to_the_limit_loads():
    # With each level, the last ONNX Runtime for Python 3.10 takes twice as long: minutes in all.
    depth = MAX_DEPTH if sys.version_info >= (3, 11) else MAX_DEPTH // 2
    assert calib.load_model(nested_ifs(depth)).outputs[0].shape == (2,)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 200])
def test_deeper_nesting_is_refused(tmp_path, depth):
    model, path = nested_ifs(depth), tmp_path / "deep.onnx"
    path.write_bytes(model.SerializeToString())
    for source in (model, path):
        with pytest.raises(calib.ModelError, match=f"more than {MAX_DEPTH} deep"):
            calib.load_model(source)


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(calib.ModelError, match="calls itself"):
        calib.load_model(functions("b = local.f1(a)", "b = local.f0(a)"))


def test_functions_that_inline_to_too_many_nodes_are_refused():
    doubling = [f"h = local.f{n}(a) b = local.f{n}(h)" for n in range(1, 21)]
    with pytest.raises(calib.ModelError, match="the limit is 1,000,000"):
        calib.load_model(functions(*doubling, "b = Neg(a)"))
