"""The other Python, named by `CALIB_RELAY_PYTHON`. Both generations of TVM own `import tvm`."""

import json
import os
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from calib.backends.process.launch import foreign_command, foreign_environment
from calib.errors import BackendUnavailableError

VARIABLE = "CALIB_RELAY_PYTHON"

_OUR_PACKAGE = Path(__file__).resolve().parents[2]
_PROBE_SECONDS = 60
# It imports neither package, so it is quick, and works whatever calib is there.
_PROBE = """
import json
from importlib import metadata, util

def folders(name):
    spec = util.find_spec(name)
    return list(spec and spec.submodule_search_locations or ())

owners = getattr(metadata, "packages_distributions", dict)().get("tvm", ())
versions = {name: metadata.version(name) for name in owners}
print(json.dumps({"calib": folders("calib"), "tvm": folders("tvm"), "versions": versions}))
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python that has Relay and the same calib as ours."""

    path: str
    versions: dict[str, str]


def other_interpreter() -> Interpreter:
    """Raise `BackendUnavailableError`, with the remedy, unless the variable names a fit one."""
    path = os.environ.get(VARIABLE)
    if not path:
        raise BackendUnavailableError(
            "this Python has no Relay, which ended with TVM 0.19; install calib beside TVM 0.14 "
            f"to 0.19 in another environment, and set {VARIABLE} to its python"
        )
    return _examine(str(Path(path).expanduser()) if path.startswith("~") else path)


@cache
def _examine(path: str) -> Interpreter:
    named = f"{VARIABLE} names {path}, which"
    try:
        answer = subprocess.run(
            foreign_command(path, _PROBE),
            env=foreign_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            check=True,
        )
        found = json.loads(answer.stdout.splitlines()[-1])
    except OSError as error:
        raise BackendUnavailableError(f"{named} cannot be run: {error.strerror}") from error
    except (subprocess.SubprocessError, IndexError, ValueError) as error:
        raise BackendUnavailableError(f"{named} does not answer as Python 3.10 or later") from error

    if not any(Path(folder, "relay").is_dir() for folder in found["tvm"]):
        raise BackendUnavailableError(f"{named} has no Relay; it needs TVM 0.14 to 0.19")
    remedy = f"run {path} -m pip install with this calib's folder, wheel or git URL"
    if not found["calib"]:
        raise BackendUnavailableError(f"{named} has no calib; {remedy}")
    theirs = Path(found["calib"][0]).resolve()
    if theirs != _OUR_PACKAGE and _sources(theirs) != _sources(_OUR_PACKAGE):
        raise BackendUnavailableError(f"{named} has a different calib, in {theirs}; {remedy}")
    return Interpreter(path, found["versions"])


def _sources(package: Path) -> dict[Path, bytes]:
    """The package's source files, to compare, since two checkouts may share a version number."""
    return {file.relative_to(package): file.read_bytes() for file in package.rglob("*.py")}
