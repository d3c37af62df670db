"""Calibrate a BERT-style encoder on sentences of varying length, and compare FP32 with INT8.

    python examples/text.py [--backend onnxruntime]

It downloads all-MiniLM-L6-v2 (90 MB), and needs the `transformers` package. The few sentences here
only show the steps: calibrate on a few hundred of the texts that the model will meet.
"""

import argparse
import sys

from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

import calib
from calib import progress

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CALIBRATION = [
    "Thanks!",
    "The train was late again.",
    "How do I reset my password?",
    "Add two eggs, and stir until smooth.",
    "Shares fell by 3% after the company cut its forecast.",
    "Heavy rain is expected along the coast on Tuesday evening.",
    "She scored twice in the last ten minutes, and the crowd went wild.",
    "The parcel arrived a week late, the box was crushed, and nobody answers the phone.",
    "Cells turn sugar and oxygen into energy, and give off water and carbon dioxide as they do.",
    "I wanted to like this film, but the plot makes no sense and it is at least an hour too long.",
    "The tenant shall give notice in writing no later than thirty days before the lease ends.",
    "After the bridge was closed, traffic through the old town doubled, and so did the complaints.",
]
EVALUATION = [
    "Good morning.",
    "Where is the nearest station?",
    "The battery lasts two days on one charge.",
    "Bake for forty minutes, or until the top is golden.",
    "The central bank left interest rates unchanged for a third month.",
    "We walked along the river until it got dark, and took the last bus home.",
]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", action="append", help="by default, all that are installed")
    args = parser.parse_args()

    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=hf_hub_download(REPOSITORY, "tokenizer.json"), pad_token="[PAD]"
    )

    def tokenize(batch: dict) -> dict:
        # Each batch is as long as its longest sentence. Fields meet the model's inputs by name.
        return tokenizer(batch["text"], padding=True, return_token_type_ids=True)

    # A Hugging Face dataset with a "text" column can stand in for either dict.
    samples = calib.as_loader({"text": CALIBRATION}, transform=tokenize, batch_size=2)
    held_out = calib.as_loader({"text": EVALUATION}, transform=tokenize, batch_size=2)
    with progress.shown():
        calibration = calib.calibrate(model, samples)
        # An encoder has no classes to get right, so the gate is on the noise in its output.
        report = calib.compare(model, calibration, held_out, backends=args.backend, min_sqnr_db=10)
    lengths = calibration.shapes["input_ids"]
    print(f"Calibrated on sequences of {lengths.min[1]} to {lengths.max[1]} tokens.")
    print(report)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
