"""Compilers and runtimes: each writes, builds and runs the model that a plan describes."""
