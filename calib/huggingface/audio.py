"""Audio clips, from arrays or files, at the rate that a model was trained on."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from calib.data.tensors import to_array
from calib.errors import DataError, how_to_install
from calib.files import note_inputs

SUFFIXES = (".aif", ".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav")
_MOST_CHANNELS = 8


def read_clip(clip: Any, extractor: Any, what: str) -> np.ndarray:
    """One channel of float32 at the extractor's rate. A bare array is taken to have that rate."""
    wanted = extractor.sampling_rate
    values, rate = _samples_and_rate(clip, wanted, what)
    if not isinstance(rate, Integral) or rate <= 0:
        raise DataError(f"{what} has the sampling rate {rate!r}; give it in whole hertz.")
    wave = to_array(values, what)
    if wave.dtype.kind in "iu" and wave.itemsize <= 4:  # PCM, as scipy.io.wavfile gives it.
        half = 2.0 ** (8 * wave.itemsize - 1)
        wave = wave / half - (wave.dtype.kind == "u")
    if wave.ndim == 2 and 0 < min(wave.shape) <= _MOST_CHANNELS:
        wave = wave.mean(axis=int(np.argmin(wave.shape)))
    if wave.ndim != 1 or wave.dtype.kind != "f" or not wave.size or not np.isfinite(wave).all():
        raise DataError(f"{what} is {wave.dtype}{list(wave.shape)}, not a finite waveform.")
    if rate != wanted:
        from scipy.signal import resample_poly

        common = math.gcd(int(rate), wanted)
        wave = resample_poly(wave, wanted // common, int(rate) // common)
    if len(wave) > (most := getattr(extractor, "n_samples", math.inf)):
        raise DataError(
            f"{what} lasts {len(wave) / wanted:.1f} s, and the model hears {most / wanted:g} s at "
            "a time. calib cuts nothing: split it"
        )
    return wave.astype(np.float32)


def features(extractor: Any, clips: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """The model's inputs for clips of one length."""
    return dict(extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="np"))


def _samples_and_rate(clip: Any, default: int, what: str) -> tuple[Any, Any]:
    if isinstance(clip, str | os.PathLike):
        return _read_file(clip)
    if isinstance(clip, tuple) and len(clip) == 2:
        return clip[::-1] if np.ndim(clip[1]) else clip
    if hasattr(clip, "get_all_samples"):  # What the datasets library decodes with.
        decoded = clip.get_all_samples()
        return decoded.data, decoded.sample_rate
    if not isinstance(clip, Mapping):
        return clip, default
    for key in ("array", "raw"):
        if clip.get(key) is not None:
            return clip[key], clip.get("sampling_rate", default)
    if not clip.get("path"):
        raise DataError(f"{what} has none of the keys 'audio', 'array' and 'path': {list(clip)}.")
    return _read_file(clip["path"])


def _read_file(path: Any) -> tuple[np.ndarray, int]:
    try:
        import soundfile
    except ImportError as error:
        raise DataError(f"Audio files need soundfile; {how_to_install('huggingface')}") from error
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            wave, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise DataError(f"Cannot read the clip {path}: {cause}") from error
    note_inputs([path])
    return wave.mean(axis=1), rate
