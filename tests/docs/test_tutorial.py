"""The tutorial, on the real model. It must print what the page shows."""

import re

import pytest

from tests.docs.pages import blocks

FIGURE = r"(?<![\w.])\d+\.\d+(?![\w.])"


def pattern_of(line):
    """`...` stands for anything, and digits for any digits. Decimal figures are captured."""

    def text(part):
        words = r"\s*".join(map(re.escape, re.split(r"\s+", part)))
        return re.sub(r"\d+", r"\\d+", words).replace(re.escape("..."), ".*?")

    return f"({FIGURE})".join(map(text, re.split(FIGURE, line.strip())))


def check_shown(shown, printed):
    lines = iter(printed.splitlines())
    for line in filter(str.strip, shown.splitlines()):
        found = next(filter(None, (re.fullmatch(pattern_of(line), x.strip()) for x in lines)), None)
        assert found, f"the page shows {line!r}, and the code prints:\n{printed}"
        figures = list(map(float, re.findall(FIGURE, line)))
        # Each version of Python has slightly different sentences.
        assert list(map(float, found.groups())) == pytest.approx(figures, rel=0.2, abs=0.03), line


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("docs/tutorial.md"):
        if block.language == "python":
            exec(compile(block.source, block.page, "exec"), names)
        elif block.language == "text":
            check_shown(block.text, capsys.readouterr().out)
    worst = [sample.text for sample in names["report"].gallery.samples]
    assert len(worst) == 4
    assert all(text in (tmp_path / "ruined.html").read_text(encoding="utf-8") for text in worst)
