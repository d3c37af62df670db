import sys
from types import SimpleNamespace

import numpy as np
import pytest

from calib.data import as_loader
from calib.errors import DataError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec

X = ramp(10, 2)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def assert_read_everywhere(wrap):
    for data in (wrap(X), {"x": wrap(X)}, [wrap(X)], [[wrap(X)]], iter([{"x": wrap(X)}])):
        batches = recorded(data, spec("x", "N", 2))
        assert np.array_equal(np.concatenate([batch.inputs[0] for batch in batches]), X)
    labels = ramp(10)
    assert all_labels(as_loader([([wrap(X)], wrap(labels))])) == labels.tolist()


def test_an_array_that_offers_only_dlpack():
    assert_read_everywhere(OnlyDLPack)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(dtype):
    import jax.numpy as jnp

    assert_read_everywhere(lambda array: jnp.asarray(array, dtype))
    assert joined(as_loader(jnp.asarray(X, dtype))).dtype == np.float32


@pytest.mark.slow
def test_tvm():
    import tvm

    assert_read_everywhere(tvm.runtime.tensor)


def test_an_array_that_cannot_be_read_is_named():
    class OnAnotherDevice:
        def __dlpack__(self, **options):
            raise BufferError("not on the host")

    with pytest.raises(DataError, match=r"'x', a OnAnotherDevice.*not on the host"):
        recorded([OnAnotherDevice()], spec("x", "N", 2))


def test_a_users_module_called_datasets_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=lambda: None))
    assert np.array_equal(joined(as_loader(X)), X)
