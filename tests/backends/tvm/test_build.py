"""`calib.relax.build` on modules that calib did not write."""

import numpy as np
import onnx
import pytest
import tvm
from scipy.special import softmax
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend.onnx import from_onnx
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import calib
from calib.backends.tvm.cpu import find_cpu
from tests.backends.tvm.graphs import kernels, on_plain_vm
from tests.backends.tvm.modules import assert_same, by_calib, by_tvm, module_of, weights
from tests.graphs import normal, run, small_resnet, sqnr


@I.ir_module
class Written:
    @T.prim_func(private=True, s_tir=True)
    def running_sum(x: T.Buffer((4, 8), "float32"), y: T.Buffer((4, 8), "float32")):
        for i, j in T.grid(4, 8):
            y[i, j] = x[i, j] + T.if_then_else(j > 0, y[i, j - 1], T.float32(0))

    @R.function(private=True)
    def twice(x: R.Tensor((4, 8), "float32")) -> R.Tensor((4, 8), "float32"):
        return R.add(x, x)

    @R.function
    def forward(x: R.Tensor((8, 4), "float32"), flag: R.Tensor((), "bool")):
        cls = Written
        y = R.call_tir(cls.running_sum, (R.permute_dims(x),), R.Tensor((4, 8), "float32"))
        if flag:
            z = R.nn.softmax(R.nn.softmax(cls.twice(y)))
        else:
            z = R.nn.softmax(R.nn.softmax(y, axis=0), axis=0)
        return R.nn.softmax(R.nn.softmax(z))

    @R.function
    def doubled(x: R.Tensor(("n", 3), "float32")):
        return R.add(x, x)


def test_own_prim_funcs_branches_symbolic_sizes_and_several_functions():
    source, x = Written.script(), normal(8, 4)
    vm = relax.VirtualMachine(calib.relax.build(Written), tvm.cpu())
    assert Written.script() == source
    sums = x.T.cumsum(1)
    for flag, z in (True, softmax(softmax(2 * sums, 1), 1)), (False, softmax(softmax(sums, 0), 0)):
        got = vm["forward"](tvm.runtime.tensor(x), tvm.runtime.tensor(np.array(flag)))
        assert_same([got.numpy()], [softmax(softmax(z, 1), 1)])
    for rows in (normal(2, 3), normal(5, 3)):
        assert_same([vm["doubled"](tvm.runtime.tensor(rows)).numpy()], [2 * rows])


@I.ir_module
class InPlace:
    @T.prim_func(private=True, s_tir=True)
    def increment(x: T.Buffer((8,), "float32")):
        for i in range(8):
            with T.sblock("increment"):
                v = T.axis.spatial(8, i)
                x[v] = x[v] + T.float32(1)

    @T.prim_func(private=True, s_tir=True)
    def reverse(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
        for i in range(8):
            with T.sblock("reverse"):
                v = T.axis.spatial(8, i)
                y[v] = x[7 - v]

    @R.function
    def main(x: R.Tensor((8,), "float32")):
        cls = InPlace
        ones = R.negative(R.const([-1.0] * 8, "float32"))
        a = R.call_tir_inplace(cls.increment, (R.abs(x),), [0], R.Tensor((8,), "float32"))
        b = R.call_tir_inplace(cls.increment, (ones,), [0], R.Tensor((8,), "float32"))
        return (R.multiply(R.call_tir(cls.reverse, (a,), R.Tensor((8,), "float32")), b),)


def test_own_blocks_run_and_a_change_in_place_does_not_last_into_the_next_run():
    built, x = on_plain_vm(calib.relax.build(InPlace, "llvm")), normal(8)
    assert_same(built([x]) + built([x]), [2 * (abs(x[::-1]) + 1)] * 2)


@pytest.mark.parametrize("causal", [None, "BottomRight"])
def test_relax_attention_is_one_kernel(causal):
    inputs = [normal(1, tokens, 2, 4, seed=seed) for seed, tokens in enumerate((3, 5, 5))]
    inputs.append(normal(1, 2, 3, 5))
    module = module_of(lambda *x: [op.nn.attention(*x, causal_mask=causal)], *inputs)
    assert kernels(module) == ["attention"]
    assert_same(by_calib(module, *inputs), by_tvm(module, *inputs))


@pytest.mark.slow
def test_a_module_from_the_torch_front_end_gets_the_kernels():
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(3, 6, 3), torch.nn.BatchNorm2d(6)

        def forward(self, x):
            parts = self.norm(self.conv(x)).relu().chunk(3, 1)
            return torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True)

    block, x = Block().eval(), normal(2, 3, 7, 6)
    block.norm.running_mean.normal_()
    module = from_exported_program(torch.export.export(block, (torch.from_numpy(x),)))
    assert kernels(module) == ["float32", "attention"]
    assert_same(by_calib(module, x), [block(torch.from_numpy(x)).detach().numpy()])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_a_quantized_file_through_the_onnx_front_end_runs_in_int8(tmp_path, backend):
    model, x, path = small_resnet(2), normal(2, 3, 12, 12), tmp_path / "model.onnx"
    calib.quantize(model, calib.calibrate(model, x), backend).save(path)
    module = from_onnx(onnx.load(path))
    assert kernels(module) == ["int8"] * 4
    got = relax.VirtualMachine(calib.relax.build(module), tvm.cpu())["main"](tvm.runtime.tensor(x))
    assert sqnr(run(onnx.load(path), x)[0], got.numpy()) > 55


def dense():
    return module_of(lambda x: [op.matmul(x, weights(4, 3))], normal(2, 4))


def test_the_target_is_the_given_one_or_else_the_modules():
    def assembly(module, **options):
        return calib.relax.build(module, **options).mod.imports[0].inspect_source("s")

    for_arm = dense().with_attr("calib.target", find_cpu("arm-dot").target)
    assert "fmla" in assembly(for_arm)
    assert "fmla" not in assembly(for_arm, target="avx2")


def test_a_pass_that_changes_its_module_in_place_leaves_the_users_alone():
    @tvm.transform.module_pass(opt_level=0)
    def negate(module, context):
        module["main"] = module_of(lambda x: [op.negative(x)], normal(2, 4))["main"]
        return module

    module, x = dense(), normal(2, 4)
    assert_same(by_calib(module, x, passes=[negate]), [-x])
    tvm.ir.assert_structural_equal(module, dense())


def test_bad_arguments_are_named():
    with pytest.raises(calib.ModelError, match=r"takes a tvm\.IRModule, not Function"):
        calib.relax.build(dense()["main"])
    with pytest.raises(calib.OptionError, match=r"'cuda'.*avx2"):
        calib.relax.build(dense(), target="cuda")
    with pytest.raises(calib.OptionError, match="passes must be a list"):
        calib.relax.build(dense(), passes="FuseQuantized")
    with pytest.raises(calib.OptionError, match="kernels are for the target avx2, not portable"):
        calib.relax.build(dense(), "portable", calib.relax.pipeline("avx2"))
    windowed = module_of(lambda x: [op.nn.attention(x, x, x, window_size=2)], normal(1, 3, 2, 4))
    with pytest.raises(calib.BackendError, match=r"cannot compile the module: .*window"):
        calib.relax.build(windowed)
