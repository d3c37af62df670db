"""Every file that calib reads or writes for a user goes through here.

Readers note their files, so that no write can land on one, and a write that fails or is killed
leaves the earlier files whole.
"""

from calib.files.inputs import note_inputs, separate_inputs
from calib.files.paths import PathLike, data_file
from calib.files.reading import parse_json, read_bytes, read_text
from calib.files.results import read_json, write_json
from calib.files.writing import atomic_write, check_result_path, check_writable

__all__ = [
    "PathLike",
    "atomic_write",
    "check_result_path",
    "check_writable",
    "data_file",
    "note_inputs",
    "parse_json",
    "read_bytes",
    "read_json",
    "read_text",
    "separate_inputs",
    "write_json",
]
