"""Transcripts in the forms that speech data sets have."""

import pytest

from calib.data.transcripts import find_transcripts, read_transcripts
from calib.errors import CalibWarning, DataError

TEXTS = ["Hello, world", "007"]
FORMS = {
    "beside": {"a-1.txt": "Hello,\r\nworld\r\n", "a-2.wav.txt": "\ufeff007"},
    "librispeech": {"a.trans.txt": "a-2 007\na-1 Hello, world\na-3 Not here\n"},
    "csv": {"metadata.csv": 'file_name,transcription\na-1.wav,"Hello, world"\na-2.wav,007\n'},
    "unquoted": {"metadata.csv": "a-1.wav,Hello, world\na-2.wav,007\n"},
    "sheet": {"metadata.csv": "My clips\n\nText;File Name;\nHello, world;A-1.wav;\n007;a-2.wav;\n"},
    "lj speech": {"metadata.csv": 'a-1|"Hi|Hello, world\na-2|7|007\n'},
    "common voice": {"metadata.tsv": 'who\tpath\tsentence\n"x\ta-1.wav\tHello, world\ny\ta-2\t007'},
    "tsv": {"transcripts.tsv": "C:\\clips\\a-1.wav\tHello, world\nclips/a-2.wav\t007\n"},
    "two lines": {"metadata.tsv": 'a-1\t"Hello,\nworld"\na-2\t007\n'},
    "json": {"metadata.json": '{"a-1.wav": "Hello, world",\n"a-2": "007"}'},
    "jsonl": {
        "manifest.jsonl": '{"audio_filepath": "/x/a-1.wav", "text": "Hello, world"}\n'
        '{"audio": {"path": "a-2.wav"}, "sentence": "007"}\n'
    },
}


def folder_of(folder, files, clips=("a-1.wav", "a-2.wav")):
    for name, content in files.items():
        (folder / name).write_bytes(content.encode())
    return [folder / name for name in clips]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_found_and_can_be_named(form, tmp_path):
    clips = folder_of(tmp_path, FORMS[form])
    assert find_transcripts(clips, tmp_path) == TEXTS
    source = tmp_path if form == "beside" else tmp_path.joinpath(*FORMS[form])
    assert read_transcripts(source, clips, tmp_path) == TEXTS


def test_clips_of_one_name_go_by_their_folder(tmp_path):
    files = {"metadata.csv": "b/1.wav,second\na/1.wav,first\n", "vague.csv": "1.wav,first\n"}
    clips = folder_of(tmp_path, files, ["a/1.wav", "b/1.wav"])
    assert find_transcripts(clips, tmp_path) == ["first", "second"]
    with pytest.raises(DataError, match="give its folder too"):
        read_transcripts(tmp_path / "vague.csv", clips, tmp_path)


def test_a_clip_without_a_transcript_is_named(tmp_path):
    assert find_transcripts(folder_of(tmp_path, {"README.txt": "a-1 is short"}), tmp_path) is None
    clips = folder_of(tmp_path, {"a-1.txt": "Hello"})
    with pytest.warns(CalibWarning, match=r"unused: 1 of the 2 clips have none, such as .*a-2"):
        assert find_transcripts(clips, tmp_path) is None
    with pytest.raises(DataError, match=r"no transcript for 1 of the 2 clips, such as .*a-2"):
        read_transcripts(tmp_path, clips, tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FORMS["csv"] | {"a-2.txt": "Bond"}, "two transcripts: '007', and 'Bond'"),
        ({"metadata.tsv": "a-1\t1.5\tHello\na-2\t2.0\tBond\n"}, "Name two of them"),
        ({"metadata.jsonl": '{"file_name": "a-1"}\n{}'}, "needs a file_name and a text"),
        ({"metadata.jsonl": "a-1 Hello"}, "neither JSON nor JSON lines"),
    ],
)
def test_what_is_ambiguous_is_refused(files, message, tmp_path):
    with pytest.raises(DataError, match=message):
        find_transcripts(folder_of(tmp_path, files), tmp_path)
