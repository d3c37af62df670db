"""Whisper-tiny's word error rate with both of its graphs quantized by default.

espeak-ng reads the sentences, and the target is that the rate rises by at most 5 points. No
sentence or voice is in both splits.
"""

import argparse
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import calib

TARGET = 0.05
_WHO = {
    "calibration": "My sister|The old man|A young doctor|Our teacher|The farmer|His best friend",
    "evaluation": "The children|My mother|The president|Her brother|Your neighbor|The students",
}
_WHAT = {
    "calibration": "opened the window|bought a new car|read the newspaper|made some coffee|"
    "lost the keys|cleaned the kitchen|called the police",
    "evaluation": "walked to the station|found a small box|wanted to go home|wrote a long letter|"
    "played in the garden|asked many questions|watched the river",
}
_WHEN = {
    "calibration": "before breakfast|on a cold day|late at night|during the storm|last summer",
    "evaluation": "in the morning|after the meeting|yesterday afternoon|every Sunday|this evening",
}
_VOICES = {"calibration": ("en-us+m3", "en-gb+f2"), "evaluation": ("en-us", "en-gb", "en-us+f3")}


def spoken(split: str, count: int, folder: Path) -> dict[Path, str]:
    """Clips with their sentences. The lists' lengths are coprime, so the first 210 all differ."""
    parts = (cycle(each[split].split("|")) for each in (_WHO, _WHAT, _WHEN))
    clips = {}
    for number, voice, *words in zip(range(count), cycle(_VOICES[split]), *parts, strict=False):
        path, sentence = folder / f"{split}-{number}.wav", " ".join(words) + "."
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", path, sentence], check=True)
        clips[path] = sentence
    return clips


def measure(options: argparse.Namespace, folder: Path) -> bool:
    calibration = calib.calibrate(options.model, [*spoken("calibration", options.samples, folder)])
    print(calibration)
    clips = spoken("evaluation", options.clips, folder)
    report = calib.compare(
        options.model,
        calibration,
        list(clips.items()),
        task=calib.task("transcription", generate={"language": "en", "max_new_tokens": 40}),
        backends=options.backends,
        max_drop=TARGET,
        iterations=3,
    )
    print(report)
    return report.passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--backends", nargs="+", default=["onnxruntime", "openvino", "tvm"])
    parser.add_argument("--samples", type=int, default=16, help="clips to calibrate on")
    parser.add_argument("--clips", type=int, default=100, help="clips to evaluate on")
    with tempfile.TemporaryDirectory(prefix="calib-") as folder:
        return 0 if measure(parser.parse_args(), Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
