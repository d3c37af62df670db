import math

import numpy as np
import pytest

import calib
from calib.backends.tensorrt.cache import format_cache, parse_cache

CACHE = b"""TRT-100900-EntropyCalibration2
input:0: 3c010204
(Unnamed Layer* 4) [Constant]_output: 3d418306
onnx::MatMul_7: 7f800000
a: b: 0
123: 3f800000
"""
SCALES = {
    "input:0": np.float32(1 / 127),
    "(Unnamed Layer* 4) [Constant]_output": np.float32(6 / 127),
    "onnx::MatMul_7": math.inf,
    "a: b": 0,
    "123": 1,
}


@pytest.mark.parametrize(
    "saved",
    [
        CACHE,
        CACHE.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + CACHE,
        b"\n" + CACHE.replace(b"\n", b" \n\n"),
        CACHE.rstrip(),
        CACHE.decode().replace("\n", "\r\n").encode("utf-16"),
        CACHE.replace(b"3c010204", b"3C010204").replace(b": 0\n", b": 00000000\n"),
    ],
)
def test_a_cache_reads_however_it_was_saved(tmp_path, saved):
    (tmp_path / "cache").write_bytes(saved)
    cache = calib.tensorrt.read_cache(tmp_path / "cache")
    assert (cache.scales, cache.version, cache.algorithm) == (
        SCALES,
        "100900",
        "EntropyCalibration2",
    )


def test_writing_gives_tensorrts_own_bytes():
    assert format_cache(SCALES, "10.9.0.34") == CACHE
    assert format_cache({}, "8.6.1", "MinMaxCalibration") == b"TRT-8601-MinMaxCalibration\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not start with"),
        (b"input 2.64\n", "does not start with"),
        (CACHE[:-4], "line 6: the scale '3f800' is cut off"),
        (CACHE + b"x: 0.5\n", "line 7: 'x: 0.5' is not"),
        (CACHE + b"123: 40000000\n", "line 7: '123' already has another"),
        (CACHE + b"x: bf800000\n", "is -1.0"),
    ],
)
def test_other_files_are_refused_with_the_cause(content, message):
    with pytest.raises(calib.CalibrationError, match=message):
        parse_cache(content.decode(), "file")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "cache").open("wb") as file:
        file.truncate(4 * 2**30)
    with pytest.raises(calib.CalibrationError, match="the limit is 64 MiB"):
        calib.tensorrt.read_cache(tmp_path / "cache")


def test_what_cannot_be_written_is_refused():
    with pytest.raises(calib.CalibrationError, match="line break"):
        format_cache({"a\nb": 1}, "10.3")
    with pytest.raises(calib.OptionError, match="looks like"):
        format_cache({}, "100300")
