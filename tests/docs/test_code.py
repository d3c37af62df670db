"""Each page's code, run from top to bottom in a scratch folder, as a reader would run it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import calib
from calib.backends.relay.library import has_relay
from calib.cli import main
from tests.docs import exemptions, stand_ins
from tests.docs.pages import PAGES, ROOT, blocks

FIXTURES = {
    "docs/extending.md": ["installed_plugin"],
    "docs/huggingface.md": ["hub"],
    "docs/images.md": ["scans"],
    "docs/loaders.md": ["texts"],
    "docs/migrating.md": ["reader", "tensorrt", "relay_module"],
    "docs/relay.md": ["relay_module"],
    "docs/tasks.md": ["language_models", "vision_models"],
    "docs/tensorrt.md": ["tensorrt"],
}
NEED_RELAY = {"docs/migrating.md", "docs/relay.md"}
# These need more than the core, or start many processes.
SLOW = NEED_RELAY | {
    "README.md",
    "docs/cli.md",
    "docs/comparing.md",
    "docs/extending.md",
    "docs/huggingface.md",
    "docs/images.md",
    "docs/onnxruntime.md",
    "docs/relax.md",
    "docs/reports.md",
    "docs/sensitivity.md",
    "docs/sweeps.md",
    "docs/tasks.md",
    "docs/tensorrt.md",
    "docs/tvm.md",
}
MARKS = ((pytest.mark.slow, SLOW), (pytest.mark.relay_case, NEED_RELAY))
CASES = [
    pytest.param(page, marks=[mark for mark, pages in MARKS if page in pages])
    for page in PAGES
    if page not in exemptions.PAGES
    and any(block.language in ("python", "sh") for block in blocks(page))
]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    stand_ins.write_files(folder)
    return folder


@pytest.fixture
def script(template, tmp_path, monkeypatch):
    """The module in which a page's code runs, in a folder of its own."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    # Pages share what TVM compiles.
    monkeypatch.setenv("CALIB_CACHE_DIR", str(template.parent / "manual-cache"))
    module = ModuleType("page")
    vars(module).update(stand_ins.names())
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def run_command(words):
    assert words[0] == "calib"
    with pytest.raises(SystemExit) as ending:
        main([os.path.expandvars(word) for word in words[1:]])
    assert ending.value.code == 0, " ".join(words)


def run_python(block, names):
    earlier = dict(names)
    try:
        exec(compile(block.source, ROOT / block.page, "exec"), names)
    except SystemExit as ending:
        assert not ending.code
    for name, value in names.items():
        if value is not earlier.get(name):
            check_result(value)


def check_result(value):
    """A loader is lazy, and a row that fails raises nothing, so neither shows a fault by itself."""
    if isinstance(value, calib.DataLoader):
        assert next(iter(value))
    elif isinstance(value, calib.Report):
        assert not [row.reason for row in value.rows if row.status == "failed"]
        assert any(row.ran for row in value.rows)
    elif isinstance(value, calib.SweepResults):
        assert value.exit_status == 0, value


def run_block(block, names):
    if block.file_name:
        Path(block.file_name).parent.mkdir(parents=True, exist_ok=True)
        Path(block.file_name).write_text(block.text, encoding="utf-8")
    if block.language == "python":
        run_python(block, names)
    elif block.language == "sh":
        for words in block.commands():
            if not exemptions.is_exempt(words):
                run_command(words)


def run_in_relay_python(test):
    python = os.environ.get("CALIB_RELAY_PYTHON")
    assert python, "export CALIB_RELAY_PYTHON=$(scripts/relay-env)"
    # Without the variable, a Python that lacks Relay fails here, and does not call itself again.
    environment = {**os.environ, "CALIB_RELAY_PYTHON": ""}
    command = [python, "-m", "pytest", "-q", "-m", "slow", test]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", CASES)
def test_the_code_of_a_page_runs(page, script, request, monkeypatch):
    if page in NEED_RELAY and not has_relay():
        run_in_relay_python(request.node.nodeid)
        return
    monkeypatch.delenv("CALIB_RELAY_PYTHON", raising=False)  # Relay has pages of its own.
    names = vars(script)
    for fixture in FIXTURES.get(page, []):
        names.update(request.getfixturevalue(fixture))
    try:
        for block in blocks(page):
            run_block(block, names)
    finally:
        names.clear()  # Before the double of TensorRT looks for leaks.
