"""Packages with real entry-point metadata, in a folder that only this test searches."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import cli, folder, template  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
_WRITE_METADATA = "from setuptools import setup; setup(script_args=['-q', 'egg_info'])"


@pytest.fixture(scope="session")
def example_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("example")
    shutil.copytree(EXAMPLE, site, dirs_exist_ok=True)
    subprocess.run([sys.executable, "-c", _WRITE_METADATA], cwd=site, check=True)
    return site


@pytest.fixture
def example(example_site, monkeypatch):
    monkeypatch.syspath_prepend(example_site)


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Installs a package of one module, whose name it shares."""
    packages = []

    def install(package, group, entry, source=""):
        site = tmp_path_factory.mktemp(package)
        (site / f"{package}.py").write_text(f"import calib\n{source}")
        info = site / f"{package}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[calib.{group}]\n{entry}\n")
        monkeypatch.syspath_prepend(site)
        packages.append(package)

    yield install
    for package in packages:
        sys.modules.pop(package, None)
