"""The command lines that start a child, in this Python or in another."""

import os
import sys

_SERVE = "from calib.backends.process.child import serve; serve(int(sys.argv[1]))"


def child_command(interpreter: str | None, descriptor: int) -> list[str]:
    """The command for a child. In this Python it gets our `sys.path`, and so the same modules."""
    if interpreter is not None:
        return [*foreign_command(interpreter, _SERVE), str(descriptor)]
    code = f"import sys; sys.path[:] = sys.argv[2:]; {_SERVE}"
    return [sys.executable, "-c", code, str(descriptor), *map(str, sys.path)]


def foreign_command(interpreter: str, code: str) -> list[str]:
    """Run code in another Python, which imports nothing from the current folder."""
    return [interpreter, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"]


def foreign_environment() -> dict[str, str]:
    """Our environment, less what would lead another Python to our packages."""
    ours = ("PYTHONPATH", "PYTHONHOME")
    return {name: value for name, value in os.environ.items() if name not in ours}
