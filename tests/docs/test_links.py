import posixpath
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, links


def targets(page):
    """The file, from the repository's root, and the fragment of each link within it."""
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            path = posixpath.join(posixpath.dirname(page), link.path) if link.path else page
            yield posixpath.normpath(path), link.fragment


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{fragment}"
        for path, fragment in targets(page)
        if not (ROOT / path).exists() or (fragment and fragment not in anchors(path))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES) - {path for path, _ in targets("README.md")} == {"README.md"}
