"""Turn a decoded image into a model's input."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from calib.errors import OptionError

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Preprocess:
    """Resize, crop the centre and normalise. The defaults are torchvision's for ImageNet.

    Attributes:
        resize: The length of the shorter side, an exact `(height, width)`, or `None` to skip.
        crop: The side of the square, a `(height, width)`, or `None` to skip.
        mean: Subtracted from pixels in 0..1. Three values read RGB; one reads greyscale.
        std: What the result is divided by, per channel.
        layout: Where the channels go.
    """

    resize: int | tuple[int, int] | None = 256
    crop: int | tuple[int, int] | None = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    layout: Literal["NCHW", "NHWC"] = "NCHW"

    def __post_init__(self) -> None:
        if self.layout not in ("NCHW", "NHWC"):
            raise OptionError(f"`layout` must be 'NCHW' or 'NHWC', not {self.layout!r}.")
        if np.shape(self.mean) not in ((1,), (3,)) or np.shape(self.std) != np.shape(self.mean):
            raise OptionError(
                "`mean` and `std` must both have three values (RGB) or one (greyscale), "
                f"not {self.mean} and {self.std}."
            )
        if not (np.isfinite([self.mean, self.std]).all() and min(self.std) > 0):
            raise OptionError(f"`mean` must be finite and `std` positive: {self.mean}, {self.std}.")
        for name, size in (("resize", self.resize), ("crop", self.crop)):
            if size is not None and min(_pair(size)) < 1:
                raise OptionError(f"`{name}` must be at least 1 pixel, not {size}.")
        if self.resize and self.crop and np.greater(_pair(self.crop), _pair(self.resize)).any():
            raise OptionError(f"`crop` {self.crop} is larger than `resize` {self.resize}.")

    def __call__(self, image: "Image") -> np.ndarray:
        """One float32 sample, without a batch axis."""
        if image.mode.startswith("I;16"):
            # Pillow's conversion would clip 16-bit pixels at 255 instead of scaling them.
            image = image.convert("I").point(lambda value: value / 257 + 0.5)
        image = self._cropped(self._resized(image.convert("RGB" if len(self.mean) == 3 else "L")))
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        pixels -= np.array(self.mean, np.float32)[:, None, None]
        pixels /= np.array(self.std, np.float32)[:, None, None]
        return pixels if self.layout == "NCHW" else np.ascontiguousarray(pixels.transpose(1, 2, 0))

    def _resized(self, image: "Image") -> "Image":
        from PIL.Image import Resampling

        if self.resize is None:
            return image
        if isinstance(self.resize, int):
            width, height = (self.resize * side // min(image.size) for side in image.size)
        else:
            height, width = self.resize
        return image.resize((width, height), Resampling.BILINEAR)

    def _cropped(self, image: "Image") -> "Image":
        if self.crop is None:
            return image
        height, width = _pair(self.crop)
        top, left = round((image.height - height) / 2), round((image.width - width) / 2)
        return image.crop((left, top, left + width, top + height))


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
