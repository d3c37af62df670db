"""Images per second of calib's image pipeline, beside torchvision's ImageFolder with two workers.

Both read the same JPEGs into the same float32 batches, in alternating passes.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import calib


def class_tree(source: Path, tree: Path) -> None:
    """ImageFolder needs class folders, so link the labelled images into them."""
    for line in (source / "labels.txt").read_text(encoding="utf-8").splitlines():
        name, label = line.rsplit(maxsplit=1)
        folder = tree / f"class{int(label):04}"
        folder.mkdir(exist_ok=True)
        (folder / name).symlink_to((source / name).resolve())


def torchvision_loader(tree: Path, batch_size: int) -> DataLoader:
    steps = transforms.Compose(
        [
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    dataset = datasets.ImageFolder(tree, steps)
    # Persistent workers keep their start-up out of the timed passes.
    return DataLoader(dataset, batch_size, num_workers=2, persistent_workers=True)


def images_per_second(batches: Iterable) -> float:
    start = time.perf_counter()
    count = sum(len(batch[0]) for batch in batches)
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/reference.py")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        class_tree(args.data / "imagenet-sample" / "evaluation", tree)
        peer = torchvision_loader(tree, args.batch_size)
        ours = calib.image_folder(tree, batch_size=args.batch_size, workers=2)
        # This pass also warms both up.
        gap = max(np.abs(a[0].numpy() - b[0]).max() for a, b in zip(peer, ours, strict=True))
        rounds = [(images_per_second(peer), images_per_second(ours)) for _ in range(args.rounds)]

    ratios = [own / other for other, own in rounds]
    print(ours.route)
    print(f"{ours.num_samples} images; the largest difference from torchvision is {gap:.1e}")
    for name, rates in zip(("ImageFolder", "calib"), zip(*rounds, strict=True), strict=True):
        print(f"{name:12}{statistics.median(rates):7.0f} images/s")
    print(f"ratio {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
