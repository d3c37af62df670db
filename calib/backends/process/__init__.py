"""Running a backend in a child process, so that its crashes and threads stay its own."""

from calib.backends.process.handle import ChildRunner, call_in_child

__all__ = ["ChildRunner", "call_in_child"]
