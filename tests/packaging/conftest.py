"""The project as a user gets it: a git repository, and the archives that are built from it."""

import shutil
import sys

import pytest

from tests.packaging.environments import CHECKOUT, run


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere: edits count, and ignored leftovers do not."""
    copy = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").stdout
    for name in listing.split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in ("init", "add --all", "commit --message snapshot"):
        run(*git, *command.split(), cwd=copy)
    return copy


@pytest.fixture(scope="session")
def archives(repository, tmp_path_factory):
    """A folder with the source archive, and the wheel that was built from that archive."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--installer", "uv", "--outdir", folder, repository)
    return folder


@pytest.fixture(scope="session")
def wheel(archives):
    [path] = archives.glob("*.whl")
    return path
