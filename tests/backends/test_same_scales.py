"""One calibration, and the scales read back from what each compiler is given."""

import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.backends.export import export
from tests.graphs import normal, small_resnet

pytestmark = pytest.mark.slow

LAYER_INPUTS = "xcej"


def graph_scales(path):
    """The scale of each activation that a Q/DQ graph rounds, by name."""
    return {
        node.inputs[0].name: node.inputs[1].const_value.numpy().item()
        for node in ir.load(path).graph
        if node.op_type == "QuantizeLinear" and node.inputs[0].const_value is None
    }


def test_symmetric_scales_are_equal_everywhere(tmp_path):
    calibration = calib.calibrate(small_resnet(), normal(4, 3, 12, 12), refine="none")
    model = calibration.model_for(small_resnet())

    def program(backend):
        folder = tmp_path / backend.name
        folder.mkdir()
        options = {"precision": "int8", "scheme": "symmetric"}
        return export(backend, model, calibration, folder, **options).program

    calib.tensorrt.write_cache(calibration, tmp_path / "cache", version="10.3.0")
    cache = calib.tensorrt.read_cache(tmp_path / "cache").scales
    assert len({cache[name] for name in LAYER_INPUTS}) > 2
    for name in LAYER_INPUTS:
        assert cache[name] == np.float32(calibration.qparams(name, "symmetric").scale)

    tensorrt = graph_scales(program(calib.backend("tensorrt", route="explicit")).graph)
    assert tensorrt.keys() >= set(LAYER_INPUTS)
    assert tensorrt == {name: cache[name] for name in tensorrt}

    # On x86 the same grid is stored as uint8, about 128.
    tvm = calib.backend("tvm")
    grids = tvm.relax_module(program(tvm)).attrs["calib.grids"]
    relax = {str(name): tuple(grid) for name, grid in grids.items()}
    assert relax.keys() >= set(LAYER_INPUTS)
    assert relax == {name: (cache[name], 128) for name in relax}

    # Relay's tensors have no names.
    relay = calib.backend("relay")
    found = set(map(tuple, relay.census(program(relay))["scales"]))
    assert found == {(cache[name], 128) for name in [*LAYER_INPUTS, "h"]}
