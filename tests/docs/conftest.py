"""What some pages take for granted besides. Each fixture gives the names that it adds."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest

import calib
from tests.backends.tensorrt import double
from tests.docs.language import language_models  # noqa: F401
from tests.graphs import normal
from tests.plugins.conftest import example_site  # noqa: F401


@pytest.fixture
def scans():
    import torch

    return {"my_dicom_dataset": torch.utils.data.TensorDataset(torch.zeros(4, 1, 8, 8))}


@pytest.fixture
def texts():
    def tokenizer(lines, padding):
        longest = max(map(len, lines))
        return {"input_ids": np.array([list(line.ljust(longest).encode()) for line in lines])}

    return {"tokenizer": tokenizer, "dataset": {"text": ["a fine film", "dull"]}}


@pytest.fixture
def reader():
    from onnxruntime.quantization import CalibrationDataReader

    feeds = ({"x": batch[0]} for batch in calib.image_folder("images/calibration"))

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    return {"reader": Reader()}


@pytest.fixture
def hub():
    """A tiny T5 in a folder that has the real one's name, so that nothing is downloaded."""
    from tests.huggingface import tiny

    shutil.copytree(tiny.OPTIMUM_T5, "google-t5/t5-small")
    tiny.tokenizer().save_pretrained("google-t5/t5-small")
    np.savetxt("texts.txt", tiny.texts(4), fmt="%s")
    return {"texts": tiny.texts(4), "eval_texts": tiny.texts(2, seed=1)}


@pytest.fixture
def vision_models():
    from tests.comparison.tasks import squares

    squares.write_models(".")
    squares.write_photos(".")
    return {}


@pytest.fixture
def tensorrt():
    """The double of TensorRT 10. A comparison's children lack it, so there it has no GPU."""
    with double.installed() as seen:
        without_gpu = patch.object(seen.gpu, "count", 0)
        with patch("calib.compare", without_gpu(calib.compare)):
            yield {}
    assert seen.builds
    assert not seen.swallowed


@pytest.fixture
def relay_module():
    import tvm
    from tvm import relay

    params = {"first": normal(8, 3, 3, 3), "second": normal(8, 8, 1, 1), "votes": normal(3, 8)}
    first, second, votes = (relay.var(name, shape=w.shape) for name, w in params.items())
    x = relay.var("x", shape=(1, 3, 224, 224))
    x = relay.nn.relu(relay.nn.conv2d(x, first, strides=(32, 32), channels=8, kernel_size=(3, 3)))
    x = relay.nn.relu(relay.nn.conv2d(x, second, channels=8, kernel_size=(1, 1)))
    x = relay.nn.dense(relay.nn.batch_flatten(relay.nn.global_avg_pool2d(x)), votes)
    return {"mod": tvm.IRModule.from_expr(x), "params": params}


@pytest.fixture
def installed_plugin(request, monkeypatch):
    monkeypatch.syspath_prepend(request.getfixturevalue("example_site"))
    return {}
