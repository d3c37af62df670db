"""What the wheel and the source archive hold."""

import email
import tarfile
import zipfile

import pytest

import calib
from tests.packaging.environments import run

pytestmark = pytest.mark.slow
RECORDS = f"calib-{calib.__version__}.dist-info"


def tracked(repository, *paths):
    return set(run("git", "ls-files", *paths, cwd=repository).stdout.splitlines())


def test_the_wheel_is_the_whole_package_and_nothing_else(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.startswith(RECORDS)}
    assert names == tracked(repository, "calib")
    assert "calib/py.typed" in names
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_wheel_carries_its_licence_and_needs_no_framework(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = email.message_from_bytes(archive.read(f"{RECORDS}/METADATA"))
        assert archive.read(f"{RECORDS}/licenses/LICENSE") == (repository / "LICENSE").read_bytes()
    assert (metadata["License"], metadata["Requires-Python"]) == ("Apache-2.0", ">=3.10")
    core = " ".join(each for each in metadata.get_all("Requires-Dist") if "extra ==" not in each)
    for extra in ("tvm", "torch", "openvino", "tensorrt", "dask", "pandas"):
        assert extra in metadata.get_all("Provides-Extra")
        assert extra not in core


def test_the_source_archive_is_the_repository_less_its_hidden_files(repository, archives):
    [path] = archives.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    written = {name for name in names if name.startswith(("PKG-INFO", "calib.egg-info/"))}
    assert names - written == {name for name in tracked(repository) if not name.startswith(".")}
