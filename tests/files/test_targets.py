"""Saving to what is more than a name for a new file."""

import os
import stat
from pathlib import Path

import pytest

import calib
from calib.files import atomic_write


def save(path, *side_files):
    with atomic_write(path) as scratch:
        for file in (scratch, *map(scratch.with_name, side_files)):
            file.write_text("new")


def test_a_private_file_stays_private_and_so_is_its_new_side_file():
    Path("m.xml").touch(0o600)
    save("m.xml", "m.bin")
    assert [stat.S_IMODE(path.stat().st_mode) for path in Path().iterdir()] == [0o600, 0o600]


def test_a_link_is_written_through():
    Path("v1").write_text("old")
    Path("latest").symlink_to("v1")
    save("latest")
    assert (Path("latest").is_symlink(), Path("v1").read_text()) == (True, "new")


def test_a_pipe_gets_one_file_if_it_has_a_reader():
    os.mkfifo("pipe")
    with pytest.raises(calib.CalibError, match="nothing is reading"):
        save("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with pytest.raises(calib.CalibError, match="weights has no place"):
            save("pipe", "weights")
        save("pipe")
        assert reader.read() == "new"
    assert Path("pipe").is_fifo()


def test_a_side_file_does_not_replace_a_pipe():
    os.mkfifo("m.bin")
    with pytest.raises(calib.CalibError, match=r"m\.bin is not a regular file"):
        save("m.xml", "m.bin")
    assert [path.is_fifo() for path in Path().iterdir()] == [True]


def test_standard_output_is_added_to(capfd):
    os.write(1, b"earlier, ")
    save("/dev/stdout")
    assert capfd.readouterr().out == "earlier, new"


def test_a_name_that_is_too_long_is_explained():
    with pytest.raises(calib.CalibError, match="too long"):
        save("m" * 300)
