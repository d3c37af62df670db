"""Calibrate a pretrained ResNet on one folder of images, and compare FP32 with INT8 on another.

    python examples/imagenet.py CALIBRATION_FOLDER EVALUATION_FOLDER

A few hundred calibration images are plenty. For top-1 and top-5, give the evaluation folder a
labels.txt with lines such as "cat.jpg 281", or a subfolder for each of the 1,000 classes.
"""

import argparse
import sys

import timm

import calib
from calib import progress


def preprocessing(config: dict) -> calib.Preprocess:
    """The crop and the normalisation that timm records for a model's weights."""
    side = config["input_size"][-1]
    resize = int(side / config["crop_pct"])
    return calib.Preprocess(resize=resize, crop=side, mean=config["mean"], std=config["std"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("calibration_folder")
    parser.add_argument("evaluation_folder")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm model name")
    args = parser.parse_args()

    model = timm.create_model(args.model, pretrained=True)
    preprocess = preprocessing(model.pretrained_cfg)
    try:
        samples = calib.image_folder(args.calibration_folder, preprocess=preprocess)
        held_out = calib.image_folder(args.evaluation_folder, preprocess=preprocess)
        with progress.shown():
            calibration = calib.calibrate(model, samples)
            report = calib.compare(model, calibration, held_out)
    except calib.CalibError as error:
        parser.exit(2, f"Error: {error}\n")
    print(report)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
