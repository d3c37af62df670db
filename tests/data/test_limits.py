"""Absurd files are refused at once, and every file that is read is protected from writes."""

import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from calib.data import as_loader
from calib.errors import CalibError
from calib.files import check_writable
from tests.data.helpers import ramp
from tests.data.sources.stored import idx, save_images, shard

UNDER_A_CAP = """
import resource, sys
from calib.data import as_loader
from calib.errors import DataError

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for argument in sys.argv[1:]:
    data, _, labels = argument.partition("+")
    try:
        as_loader(data, labels=labels or None)
    except DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_absurd_files_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    save_images(tmp_path / "images", "a.png")
    save_images(tmp_path / "deep", "d/" * 40 + "a.png")
    (tmp_path / "lines.txt").write_text("\n" * 6_000_000)
    (tmp_path / "nested.txt").write_text("[" * 200_000)
    (tmp_path / "gaps.txt").write_text("a" + " ," * 40_000 + "b")
    (tmp_path / "nested.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", 9000) + b"-" * 9000)
    for name, start in [("zeros.txt", b""), ("header.npy", b"\x93NUMPY\2\0\xff\xff\xff\xf0")]:
        (tmp_path / name).write_bytes(start)
        os.truncate(tmp_path / name, 2**32)
    causes = {
        "deep": "the limit is 32 folders",
        "images+lines.txt": "the limit is 5,000,000 lines",
        "images+nested.txt": "limit of 100,000 characters",
        "images+gaps.txt": "line 1: expected a file",
        "images+zeros.txt": "the limit is 256 MiB",
        "images+header.npy": "header is too long",
        "nested.npy": "is damaged",
    }
    command = [sys.executable, "-c", UNDER_A_CAP, *causes]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for cause, message in zip(causes.values(), done.stdout.splitlines(), strict=True):
        assert cause in message


def test_every_file_that_a_loader_reads_is_protected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_images(tmp_path, "set/a.png", "outside.png")
    (tmp_path / "set/labels.txt").write_text("a.png cat\n../outside.png cat")
    (tmp_path / "set/classes.txt").write_text("cat")
    (tmp_path / "images-idx3-ubyte").write_bytes(idx(np.zeros((1, 2, 2), np.uint8)))
    (tmp_path / "labels-idx1-ubyte").write_bytes(idx(np.uint8([1])))
    (tmp_path / "val-0-of-1").write_bytes(shard([1]))
    for name in ("x.npy", "y.npy", "mapped.npy", "mapped_labels.npy"):
        np.save(name, ramp(1))
    np.savetxt("y.txt", [1])
    np.savez("both.npz", ramp(1))
    for data in ("set", "images-idx3-ubyte", "val-*"):
        as_loader(data)
    as_loader("x.npy", labels="y.npy")
    as_loader("both.npz", labels="y.txt")
    as_loader(np.load("mapped.npy", "r"), labels=np.load("mapped_labels.npy", "r"))
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        with pytest.raises(CalibError, match="also an input"):
            check_writable(path)
