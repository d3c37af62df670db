"""How many words Whisper-tiny gets differently with both of its graphs quantized by default.

espeak-ng reads the sentences. Only the clips that the float model transcribes rightly count, and
the target is that at most 5% of their words change. No sentence or voice is in both splits.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import jiwer
import torch
import transformers

import calib
from calib.huggingface.audio import read_clip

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
_PLAIN = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.Strip()])


def spoken(split: str, count: int, folder: Path) -> dict[Path, str]:
    """Clips with their sentences. The lists' lengths are coprime, so the first 210 all differ."""
    parts = (cycle(each[split].split("|")) for each in (_WHO, _WHAT, _WHEN))
    clips = {}
    for number, voice, *words in zip(range(count), cycle(_VOICES[split]), *parts, strict=False):
        path, sentence = folder / f"{split}-{number}.wav", " ".join(words) + "."
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", path, sentence], check=True)
        clips[path] = sentence
    return clips


def transcribe(model: Any, processor: Any, clips: Sequence[Path]) -> list[str]:
    texts = []
    for clip in clips:
        wave = read_clip(clip, processor.feature_extractor, clip.name)
        inputs = processor(wave, sampling_rate=16_000, return_tensors="pt")
        tokens = model.generate(**inputs, language="en", max_new_tokens=40)
        texts.append(_PLAIN(processor.decode(tokens[0], skip_special_tokens=True)))
    return texts


def measure(options: argparse.Namespace, folder: Path) -> bool:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        options.model, dtype=torch.float32
    )
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    clips = spoken("evaluation", options.clips, folder)
    heard = dict(zip(clips, transcribe(model, processor, list(clips)), strict=True))
    right = {clip: text for clip, text in heard.items() if text == _PLAIN(clips[clip])}
    words = sum(len(text.split()) for text in right.values())
    print(f"The float model gets {len(right)} of {len(clips)} clips right, with {words} words.")
    if not right:
        return False

    calibration = calib.calibrate(model, list(spoken("calibration", options.samples, folder)))
    print(calibration)
    float_size = sum(weight.nbytes for weight in model.parameters())
    print("| Backend | Words that differ | Clips that differ | Size, of float |")
    print("|---" * 4 + "|")
    rates = []
    for backend in options.backends:
        calib.quantize(model, calibration, backend).save(saved := folder / backend)
        with calib.huggingface.open_folder(saved) as quantized:
            texts = transcribe(quantized, processor, list(right))
        rates.append(jiwer.wer(list(right.values()), texts))
        changed = sum(new != old for new, old in zip(texts, right.values(), strict=True))
        size = sum(file.stat().st_size for file in saved.glob("*_model.*")) / float_size
        print(f"| {backend} | {rates[-1]:.1%} | {changed} | {size:.0%} |", flush=True)
    return max(rates) <= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--backends", nargs="+", default=["onnxruntime", "openvino", "tvm"])
    parser.add_argument("--samples", type=int, default=16, help="clips to calibrate on")
    parser.add_argument("--clips", type=int, default=100, help="clips to evaluate on")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory(prefix="calib-") as folder:
        return 0 if measure(parser.parse_args(), Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
