import pytest

from tests.backends.tvm.graphs import Graph


@pytest.fixture
def floating(tmp_path):
    return Graph(tmp_path)


@pytest.fixture
def quantized(tmp_path):
    return Graph(tmp_path, quantized=True)


@pytest.fixture(params=["floating", "quantized"])
def graph(request):
    return request.getfixturevalue(request.param)
