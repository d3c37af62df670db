import pytest
from tvm import tirx

from calib.backends.tvm.cpu import NAMES, Cpu, find_cpu
from calib.backends.tvm.kernels.program import cast, lanes_of
from calib.backends.tvm_threads import use_threads
from tests.backends.tvm.graphs import Graph


@pytest.fixture(scope="session", autouse=True)
def _pool_of_every_cpu():
    """TVM's pool never grows, and a kernel that ran first would size it for half of the CPUs."""
    use_threads(2)


@pytest.fixture
def floating(tmp_path):
    return Graph(tmp_path)


@pytest.fixture
def quantized(tmp_path):
    return Graph(tmp_path, quantized=True)


@pytest.fixture(params=["floating", "quantized"])
def graph(request):
    return request.getfixturevalue(request.param)


def emulated_vnni(dtype, name, sums, x, w):
    """The instructions as Intel defines them, on the very operands that the real ones get."""
    lanes = lanes_of(sums)
    depth, first = {
        f"llvm.x86.avx512.vpdpbusd.{32 * lanes}": (4, "uint8"),
        f"llvm.x86.avx512.vpdpwssd.{32 * lanes}": (2, "int16"),
    }[name]
    factors = cast("int32", tirx.reinterpret(f"{first}x{depth * lanes}", x)) * cast("int32", w)
    products = tirx.Var("products", f"int32x{depth * lanes}")
    for part in range(depth):
        terms = tirx.Shuffle([products], list(range(part, depth * lanes, depth)))
        sums = sums + tirx.reinterpret(dtype, terms)
    return tirx.Let(products, factors, sums)


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name == find_cpu().name else pytest.mark.slow)
        for name in NAMES
        if "vnni" in name or find_cpu(name).runs_here
    ]
)
def cpu(request, monkeypatch):
    """Every instruction set that this machine has, and a stand-in for each VNNI that it lacks."""
    wanted = find_cpu(request.param)
    if wanted.runs_here:
        return wanted
    real = tirx.call_llvm_pure_intrin

    def intrinsic(dtype, name, *operands):
        return (emulated_vnni if ".vpdp" in name else real)(dtype, name, *operands)

    monkeypatch.setattr(tirx, "call_llvm_pure_intrin", intrinsic)
    return Cpu(wanted.name, find_cpu(None).target)


@pytest.fixture
def avx2():
    cpu = find_cpu("avx2")
    if not cpu.runs_here:
        pytest.skip("This CPU has no AVX2.")
    return cpu
