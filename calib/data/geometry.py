"""Which part of an image a model sees, and at what size. Every decoder follows the same plan."""

import math
from dataclasses import dataclass

import numpy as np

Size = tuple[int, int]  # Height, width.


@dataclass(frozen=True)
class Box:
    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class Plan:
    """Cut `region` out of the image, resize it to `size`, and keep `window` of the result."""

    size: Size
    region: Box | None = None
    window: Box | None = None
    fill: int = 0

    def frame(self, pixels: np.ndarray) -> np.ndarray:
        """The window of resized pixels, padded with `fill` where it reaches beyond them."""
        if (box := self.window) is None:
            return pixels
        top, left = max(box.top, 0), max(box.left, 0)
        inside = pixels[top : box.top + box.height, left : box.left + box.width]
        if inside.shape[:2] == (box.height, box.width):
            return inside
        framed = np.full((box.height, box.width, pixels.shape[2]), self.fill, np.uint8)
        framed[top - box.top :, left - box.left :][: inside.shape[0], : inside.shape[1]] = inside
        return framed


def shorter_side(image: Size, length: int) -> Size:
    return length * image[0] // min(image), length * image[1] // min(image)


def centre(image: Size, window: Size) -> Box:
    """Rounded as torchvision's CenterCrop does, which also pads a smaller image."""
    top, left = (
        round((have - want) / 2) if have >= want else -((want - have) // 2)
        for have, want in zip(image, window, strict=True)
    )
    return Box(top, left, *window)


def letterbox(image: Size, window: Size, fill: int) -> Plan:
    scale = min(window[0] / image[0], window[1] / image[1])
    size = max(round(image[0] * scale), 1), max(round(image[1] * scale), 1)
    return Plan(size, window=centre(size, window), fill=fill)


def random_region(image: Size, random: np.random.Generator) -> Box:
    """From 8% to all of the area, in a ratio from 3:4 to 4:3, like RandomResizedCrop."""
    for _ in range(10):
        area = math.prod(image) * random.uniform(0.08, 1)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < height <= image[0] and 0 < width <= image[1]:
            top, left = random.integers([image[0] - height + 1, image[1] - width + 1])
            return Box(int(top), int(left), height, width)
    return centre(image, (min(image), min(image)))
