import re

import tvm

from calib.backends.tvm.cpu import find_cpu
from calib.backends.tvm.kernels import build_kernel
from tests.backends.tvm.kernels.reference import random_layer


def test_storage_rewriting_leaves_each_thread_its_own_memory():
    """A race shows only when threads happen to overlap; where the memory lies shows always."""
    kernel = build_kernel(random_layer((1, 56, 56, 32), 32, (3, 3)), find_cpu("avx2"))
    rewritten = tvm.tirx.transform.StorageRewrite()(tvm.IRModule({"main": kernel.function}))
    shared, private = re.split(r"T\.parallel\(", rewritten.script())
    assert re.findall(r"(\w+) = T\.alloc_buffer", shared) == ["shares"]
    assert "patch = T.alloc_buffer" in private
