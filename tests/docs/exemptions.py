"""What the pages show and the tests do not run, with the reason. All else is run."""

# Commands by their first words.
COMMANDS = {
    "pip install": "CI has installed calib already",
    "scripts/demo": "tests/test_examples.py runs its example",
    "scripts/test": "it is what runs these tests",
    "export CALIB_RELAY_PYTHON=": "CI sets it",
    "$CALIB_RELAY_PYTHON -m pytest": "CI runs those tests",
    "python -m benchmarks.": "benchmarks take minutes, on data that is not in the repository",
    "python -m tests.compatibility.surface": "it writes to the repository; a test checks its file",
    "python scripts/": "they write to the repository; tests check their pages",
    "trtexec": "it needs a GPU",
    "dask": "the addresses are a cluster's",
    "calib sweep sweep.toml --scheduler": "the address is a cluster's",
}

# Whole pages.
PAGES = {
    "docs/benchmarks.md": "its commands measure real models on every backend",
    "docs/tutorial.md": "test_tutorial.py runs it, and checks what it prints",
}

# Blocks that are not code: what a command prints, a diagram, a formula or a file's content.
LANGUAGES = {"text", "math", "json", "toml"}


def is_exempt(words):
    return " ".join(words).startswith(tuple(COMMANDS))
