"""The pages that scripts write from the code."""

import inspect
import runpy

import pytest

import calib
from tests.docs.pages import ROOT


def script(name):
    return runpy.run_path(str(ROOT / "scripts" / name))


@pytest.mark.parametrize("name", ["api_reference.py", "cli_reference.py"])
def test_a_written_page_is_current(name):
    writer = script(name)
    written = writer["PAGE"].read_text(encoding="utf-8")
    assert written == writer["page"](), f"run python scripts/{name}"


def test_every_public_name_is_described():
    writer = script("api_reference.py")
    names = [name for topic in writer["public_names"]().values() for name in topic]
    assert {f"calib.{name}" for name in calib.__all__} <= set(names)
    assert not [name for name in names if not inspect.getdoc(writer["find"](name))]
