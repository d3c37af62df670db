"""Fresh virtual environments, which know nothing of the checkout."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd=CHECKOUT, status=0, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result


class Environment:
    def __init__(self, version, folder):
        self._folder, self._programs = folder, folder / "venv" / "bin"
        python = run(CHECKOUT / "scripts" / "find-python", version).stdout.strip()
        run(python, "-m", "venv", "--without-pip", folder / "venv")

    def install(self, requirement):
        """With uv, which takes seconds where pip takes minutes."""
        uv = [sys.executable, "-m", "uv", "pip", "install"]
        run(*uv, "--python", self._programs / "python", requirement, cwd=self._folder)

    def run(self, program, *arguments, status=0):
        leaks = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV", "CALIB_RELAY_PYTHON")
        env = {name: value for name, value in os.environ.items() if name not in leaks}
        return run(self._programs / program, *arguments, cwd=self._folder, status=status, env=env)
