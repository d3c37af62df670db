"""The public names, signatures, commands and flags are those of surface.txt."""

import pytest

from tests.compatibility.surface import PIN, surface

RECORD = "run `python -m tests.compatibility.surface`, and commit surface.txt"


def fail_if_any(lines, advice):
    if lines:
        pytest.fail("\n  ".join([advice, *sorted(lines)]), pytrace=False)


def pinned():
    return set(PIN.read_text(encoding="utf-8").splitlines())


def test_nothing_public_is_taken_back():
    fail_if_any(
        pinned() - set(surface()),
        "Users' code relies on these, which are gone or have changed. Keep the old form working. "
        f"If it still does, as after adding an optional argument, {RECORD}.",
    )


def test_nothing_becomes_public_by_accident():
    fail_if_any(
        set(surface()) - pinned(),
        "The manual now shows these, so once released they must stay. Take them out of it "
        f"(for docs/api.md, see INTERNAL in scripts/api_reference.py); or {RECORD}.",
    )
