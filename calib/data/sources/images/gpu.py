"""Decode and resize JPEGs on an NVIDIA GPU, with torchvision's nvJPEG."""

import ctypes
import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from calib.data import pixels
from calib.data.geometry import Plan
from calib.data.preprocess import Preprocess
from calib.data.sources.images.collection import open_image
from calib.errors import how_to_install

_INTERPOLATIONS = {"nearest": "NEAREST_EXACT", "bilinear": "BILINEAR", "bicubic": "BICUBIC"}
_END_OF_IMAGE = b"\xff\xd9"


@dataclass(frozen=True)
class Job:
    jpeg: bytes
    plan: Plan


def has_driver() -> bool:
    """Asked first, since importing torch to ask it would take seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def why_not(preprocess: Preprocess) -> str | None:
    """What stands in the way of the GPU, found by decoding a small image on it."""
    if not has_driver():
        return "there is no NVIDIA driver"
    if find_spec("torchvision") is None:
        return f"torchvision is not installed; {how_to_install('torch')}"
    if preprocess.interpolation not in _INTERPOLATIONS:
        return f"torchvision has no {preprocess.interpolation} interpolation on the GPU"
    try:
        import torch
        from PIL import Image

        if not torch.cuda.is_available():
            return "torch finds no usable GPU"
        Image.new("RGB", (16, 16)).save(jpeg := io.BytesIO(), "JPEG")
        decode([Job(jpeg.getvalue(), Plan((8, 8)))], preprocess)
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        return f"nvJPEG does not work: {error}"
    return None


def job(
    stored: bytes | np.ndarray, preprocess: Preprocess, random: np.random.Generator | None
) -> Job | None:
    """The work for the GPU, if this is a whole JPEG that it would read as Pillow does."""
    if not isinstance(stored, bytes) or not stored.endswith(_END_OF_IMAGE):
        return None
    image = open_image(stored)
    if image.format != "JPEG" or image.mode not in ("RGB", "L"):
        return None
    if preprocess.upright and pixels.turn(image):
        return None
    return Job(stored, preprocess.plan((image.height, image.width), random))


def decode(jobs: Sequence[Job], preprocess: Preprocess) -> list[np.ndarray]:
    """A sample for each job. Raises RuntimeError if the GPU fails on any."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg

    encoded = [torch.frombuffer(bytearray(job.jpeg), dtype=torch.uint8) for job in jobs]
    mode = ImageReadMode.GRAY if preprocess.grey else ImageReadMode.RGB
    decoded = decode_jpeg(encoded, mode=mode, device="cuda")
    resized = [
        _resized(image, job.plan, preprocess.interpolation)
        for image, job in zip(decoded, jobs, strict=True)
    ]
    return [
        preprocess.normalise(job.plan.frame(image.cpu().numpy().transpose(1, 2, 0)))
        for image, job in zip(resized, jobs, strict=True)
    ]


def _resized(image: Any, plan: Plan, interpolation: str) -> Any:
    from torchvision.transforms import InterpolationMode, functional

    if box := plan.region:
        image = functional.crop(image, box.top, box.left, box.height, box.width)
    mode = InterpolationMode[_INTERPOLATIONS[interpolation]]
    return functional.resize(image, list(plan.size), mode, antialias=True)
