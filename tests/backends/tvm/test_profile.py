import calib
from tests.graphs import normal, small_resnet


def test_a_profile_names_each_layer_in_order():
    x = normal(2, 3, 12, 12)
    with calib.quantize(small_resnet(), calib.calibrate(small_resnet(), x), "tvm").open() as run:
        names, milliseconds = zip(*run.profile([x], runs=3), strict=True)
    layers = [name for name in names if not name.startswith("fused")]
    assert layers == ["refuse_nan", "stem", "inner", "outer", "head"]
    assert any("max_pool" in name for name in names)
    assert min(milliseconds) > 0
