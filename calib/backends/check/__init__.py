"""Checking each build against the graph that it was made from, before anyone relies on it."""

from calib.backends.check.builds import open_checked, save_checked

__all__ = ["open_checked", "save_checked"]
