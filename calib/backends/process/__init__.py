"""Running a backend in a child process, so that its crashes and threads stay its own."""

from calib.backends.process.handle import ChildRunner

__all__ = ["ChildRunner"]
