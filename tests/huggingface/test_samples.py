from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import calib
from calib.huggingface.audio import read_clip
from calib.huggingface.samples import holds_texts_or_clips
from calib.huggingface.text_files import read_texts

EXTRACTOR = SimpleNamespace(sampling_rate=16_000, n_samples=32_000)


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def test_clips_of_every_form_become_the_same_waveform(tmp_path):
    soundfile.write(tmp_path / "stereo.flac", np.stack([tone(44_100)] * 2, axis=1), 44_100)
    for clip in (
        tone(16_000),
        (tone(8000), 8000),
        (22_050, (tone(22_050) * 2**15).astype(np.int16)),
        {"array": tone(48_000), "sampling_rate": 48_000},
        tmp_path / "stereo.flac",
    ):
        wave = read_clip(clip, EXTRACTOR, "Clip 1")
        np.testing.assert_allclose(wave[100:-100], tone(16_000)[100:-100], atol=0.002)


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        (tone(16_000, seconds=3), "lasts 3.0 s, and the model hears 2 s"),
        (np.array([np.nan, 0]), "not a finite waveform"),
        ((tone(100), 0), "sampling rate 0"),
        (__file__, "Cannot read the clip"),
    ],
)
def test_a_bad_clip_is_refused(clip, message):
    with pytest.raises(calib.DataError, match=message):
        read_clip(clip, EXTRACTOR, "Clip 1")


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.txt", "café au lait\r\n\r\n two \r\n".encode("utf-16"), ["café au lait", "two"]),
        ("a.jsonl", b'{"text": "one\\ntwo"}\n', [{"text": "one\ntwo"}]),
        ("a.csv", b'Text;Label\n"a; b";1\n;\n', [{"text": "a; b", "label": "1"}]),
    ],
)
def test_texts_are_read_from_a_file(name, content, wanted, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_texts(tmp_path / name) == wanted


def test_tensors_are_told_from_texts_and_clips():
    ids = np.ones((2, 5), np.int64)
    for data in (["a"], [("a", "b")], [{"text": "a"}], [tone(100)], [(tone(100), 8000)], "a.txt"):
        assert holds_texts_or_clips(data)[0], data
    for data in (ids, [ids], [(ids, ids)], [{"input_ids": ids, "text": "a"}], "a.npz"):
        assert not holds_texts_or_clips(data)[0], data
    is_raw, again = holds_texts_or_clips(iter("ab"))
    assert (is_raw, list(again)) == (True, ["a", "b"])
