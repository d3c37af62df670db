"""A faulty plugin says what is wrong when it is asked for, and costs nothing otherwise."""

import sys

import pytest

import calib
from calib.calibrators import as_calibrator
from calib.comparison.options import choose_backends
from calib.interface.lookup import backend
from calib.refine import as_passes

KINDS = pytest.mark.parametrize(
    ("group", "make", "own"),
    [
        ("calibrators", as_calibrator, "mse"),
        ("refinements", as_passes, "smoothing"),
        ("refinements", as_passes, "best"),
        ("backends", backend, "onnxruntime"),
    ],
)
BACKEND = """
class Part(type(calib.backend("onnxruntime"))):
    name = "odd"
    def {}(self, *arguments): raise RuntimeError("no licence")
"""


@KINDS
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent", "No module named 'absent'"),
        ("raise SystemExit(4)", "SystemExit: 4"),
        ("", "has no attribute 'Part'"),
        ("class Part: pass", "not a subclass of"),
    ],
)
def test_a_broken_plugin_fails_alone(install, group, make, own, source, cause):
    install("faulty", group, "odd = faulty:Part", source)
    assert make(own)
    with pytest.raises(calib.CalibError, match=f"'odd' of faulty is broken.*{cause}"):
        make("odd")


def test_a_missing_method_is_named(install):
    install("faulty", "calibrators", "odd = faulty:Part", "class Part(calib.Calibrator): pass")
    with pytest.raises(calib.OptionError, match="lacks range"):
        as_calibrator("odd")


@KINDS
def test_a_plugin_is_not_imported_until_it_is_asked_for(install, group, make, own):
    install("unused", group, "odd = unused:Part")
    make(own)
    with pytest.raises(calib.OptionError, match="odd"):
        make("absent")
    assert "unused" not in sys.modules


@KINDS
def test_a_plugin_cannot_take_one_of_our_names(install, group, make, own):
    install("usurper", group, f"{own} = usurper:Part")
    with pytest.warns(calib.CalibWarning, match="of usurper is ignored"):
        assert make(own)
    assert "usurper" not in sys.modules


def test_two_plugins_cannot_share_a_name_in_any_spelling(install):
    install("first", "calibrators", "my-way = calib:MinMax")
    assert repr(as_calibrator("MyWay")) == "MinMax()"
    install("second", "calibrators", "my_way = calib:MSE")
    with pytest.raises(calib.OptionError, match="first and second each have"):
        as_calibrator("my-way")


def test_damaged_metadata_hides_no_other_plugin(install):
    install("sound", "calibrators", "mine = calib:MinMax")
    install("damaged", "calibrators", "no equals sign")
    assert repr(as_calibrator("mine")) == "MinMax()"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent", "absent"),
        ("Part = type(calib.backend('onnxruntime'))", "must set name = 'odd'"),
        (BACKEND.format("__init__"), "no licence"),
        (BACKEND.format("require"), "no licence"),
    ],
)
def test_a_broken_backend_is_listed_and_left_out(install, cli, source, cause):
    install("faulty", "backends", "odd = faulty:Part", source)
    listed = cli("backends")
    assert listed.status == 0
    assert listed.out.splitlines()[-1].split()[:2] == ["odd", "unavailable"]
    assert cause in listed.out
    with pytest.warns(calib.CalibWarning, match=f"odd is left out.*{cause}"):
        names = [each.name for each in choose_backends(None)]
    assert "onnxruntime" in names and "odd" not in names


def test_a_fault_in_placement_is_the_backends(install, cli):
    install("faulty", "backends", "odd = faulty:Part", BACKEND.format("placement"))
    result = cli("quantize model.onnx --calibration model.calib --backend odd -o out.onnx")
    assert result.status == 3
    assert "no licence" in result.err


@pytest.mark.parametrize("module", ["absent_runtime", "absent_vendor.runtime"])
def test_a_plugins_missing_module_is_not_blamed_on_calib(install, module):
    source = f"{BACKEND.format('open')}    module = {module!r}\n"
    install("oddities", "backends", "odd = oddities:Part", source)
    with pytest.raises(calib.BackendUnavailableError) as raised:
        backend("odd").require()
    assert str(raised.value) == f"{module} is not installed; this backend needs it"
