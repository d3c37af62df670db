import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from calib import progress

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def attach_terminal(monkeypatch):
    """A function, since pytest replaces sys.stderr again between fixtures and the test."""

    def attach(term="xterm"):
        monkeypatch.setenv("TERM", term)
        monkeypatch.setenv("COLUMNS", "100")
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        return terminal

    return attach


def test_silent_unless_shown(capsys):
    with progress.shown():
        pass
    with progress.task("Calibrating", total=2) as task:
        task.advance(2)
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_a_line_at_the_start_and_one_every_ten_seconds(capsys, monkeypatch):
    second = 0
    monkeypatch.setattr(progress, "monotonic", lambda: second)
    with progress.shown(), progress.task("Reading [red]<b>", total=25) as task:
        for _ in range(25):
            second += 1
            task.advance()
    assert capsys.readouterr() == (
        "",
        "Reading [red]<b>\nReading [red]<b>: 10/25\nReading [red]<b>: 20/25\n",
    )


def test_a_log_says_how_far_the_outermost_work_is(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.shown(), progress.task("Running trials", total=6) as outer:
        outer.advance(2)
        with progress.task("Timing", total=5) as inner:
            inner.advance()
    assert capsys.readouterr().err.splitlines()[-1] == "Running trials: 2/6; Timing: 1/5"


def test_brief_nested_tasks_do_not_flood_a_log(capsys, monkeypatch):
    monkeypatch.setattr(progress, "monotonic", lambda: 0)
    with progress.shown():
        with progress.task("Building"):
            for _ in range(100):
                with progress.task("Trying a tactic") as task:
                    task.advance()
        with progress.task("Timing"):
            pass
    assert capsys.readouterr().err == "Building\nTiming\n"


def test_a_terminal_gets_bars_with_plain_descriptions(attach_terminal, capsys):
    terminal = attach_terminal()
    with progress.shown(), progress.task("[red]x[/y] :smile: {0}", total=8) as outer:
        outer.advance(3)
        with progress.task("inner"):
            print("a result")
    assert "[red]x[/y] :smile: {0}" in terminal.getvalue()
    assert "3/8" in terminal.getvalue()
    assert "  inner" in terminal.getvalue()
    assert capsys.readouterr().out == "a result\n"


def test_a_dumb_terminal_gets_lines(attach_terminal):
    terminal = attach_terminal("dumb")
    with progress.shown(), progress.task("Building"):
        pass
    assert terminal.getvalue() == "Building\n"


def test_an_error_gives_the_terminal_back(attach_terminal):
    terminal = attach_terminal()
    with pytest.raises(KeyboardInterrupt), progress.shown(), progress.task("Building"):
        raise KeyboardInterrupt
    assert terminal.getvalue().rindex(SHOW_CURSOR) > terminal.getvalue().rindex(HIDE_CURSOR)
    assert sys.stderr is terminal


def test_tasks_close_out_of_order_on_other_threads(attach_terminal):
    terminal = attach_terminal()
    stacks = [ExitStack() for _ in range(8)]

    def start(stack):
        task = stack.enter_context(progress.task("phase", total=50))
        for _ in range(50):
            task.advance()
        return task

    with progress.shown(), ThreadPoolExecutor(4) as pool:
        tasks = list(pool.map(start, stacks))
        list(pool.map(ExitStack.close, stacks[::2] + stacks[1::2]))
        tasks[0].advance()
    assert [task.done for task in tasks] == [51] + [50] * 7
    assert terminal.getvalue().count(HIDE_CURSOR) == terminal.getvalue().count(SHOW_CURSOR) == 1


def test_rich_is_imported_only_to_draw():
    script = "import sys, calib.progress; sys.exit('rich' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
