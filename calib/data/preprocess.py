"""Turn a decoded image into a model's input."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from calib.data import geometry, pixels
from calib.data.geometry import Plan, Size
from calib.errors import OptionError

if TYPE_CHECKING:
    from PIL.Image import Image

_CHOICES = {
    "layout": ("NCHW", "NHWC"),
    "interpolation": ("nearest", "bilinear", "bicubic", "lanczos"),
    "channels": ("RGB", "BGR"),
    "dtype": ("float32", "float16", "uint8", "int8"),
}


@dataclass(frozen=True)
class Preprocess:
    """Resize, crop the centre and normalise. The defaults are torchvision's for ImageNet.

    Attributes:
        resize: The length of the shorter side, an exact `(height, width)`, or `None` to skip.
        crop: The side of the square, a `(height, width)`, or `None` to skip.
        mean: Subtracted from pixels in 0..1. Three values are red, green and blue, whatever
            `channels` is; one value reads greyscale.
        std: What the result is divided by, per channel.
        layout: Where the channels go.
        letterbox: In place of `resize` and `crop`, fit the whole image into this size.
        fill: The grey level, from 0 to 255, around a letterboxed image.
        interpolation: How to resize.
        channels: The order of the colours in the result.
        dtype: `uint8` gives the pixels themselves and `int8` those less 128, not normalised.
        upright: Whether to turn the image as its EXIF orientation says.
    """

    resize: int | tuple[int, int] | None = 256
    crop: int | tuple[int, int] | None = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    letterbox: int | tuple[int, int] | None = None
    fill: int = 114
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    channels: Literal["RGB", "BGR"] = "RGB"
    dtype: Literal["float32", "float16", "uint8", "int8"] = "float32"
    upright: bool = True

    @staticmethod
    def preset(name: str, **changes: Any) -> "Preprocess":
        """The steps that a family of models was trained with, and any changes to them."""
        if name not in PRESETS:
            raise OptionError(f"There is no preset {name!r}; choose from {', '.join(PRESETS)}.")
        return PRESETS[name].changed(**changes)

    def changed(self, **changes: Any) -> "Preprocess":
        """A copy in which `changes` also displace the settings that they cannot stand beside."""
        displaced: dict[str, Any] = {}
        if changes.get("letterbox"):
            displaced |= {"resize": None, "crop": None}
        elif changes.get("resize") or changes.get("crop"):
            displaced |= {"letterbox": None}
        if changes.get("dtype") in ("uint8", "int8"):
            displaced |= {"mean": (0,) * len(self.mean), "std": (1,) * len(self.mean)}
        return replace(self, **displaced | changes)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise OptionError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
        self._check_sizes()
        self._check_normalisation()

    def __call__(self, image: "Image") -> np.ndarray:
        """One sample, without a batch axis."""
        return self.sample(image, None)

    @property
    def grey(self) -> bool:
        return len(self.mean) == 1

    def sample(self, image: "Image", random: np.random.Generator | None) -> np.ndarray:
        """One sample, cropped at random if there is a generator."""
        image = pixels.eight_bit(pixels.upright(image) if self.upright else image, self.grey)
        plan = self.plan((image.height, image.width), random)
        return self.normalise(plan.frame(pixels.resized(image, plan, self.interpolation)))

    def plan(self, image: Size, random: np.random.Generator | None) -> Plan:
        if self.letterbox is not None:
            return geometry.letterbox(image, _pair(self.letterbox), self.fill)
        if self.crop is not None and random is not None:
            return Plan(_pair(self.crop), region=geometry.random_region(image, random))
        size = image
        if isinstance(self.resize, Integral):
            size = geometry.shorter_side(image, int(self.resize))
        elif self.resize is not None:
            size = _pair(self.resize)
        pixels.check_size(size, "resized, it would have")
        window = None if self.crop is None else geometry.centre(size, _pair(self.crop))
        return Plan(size, window=window)

    def normalise(self, image: np.ndarray) -> np.ndarray:
        """One sample from 8-bit pixels of shape `[height, width, channels]`."""
        planes = image.transpose(2, 0, 1).astype(np.float32, order="C")
        if self.dtype == "int8":
            planes -= 128
        elif self.dtype != "uint8":
            planes /= 255
            planes -= np.array(self.mean, np.float32)[:, None, None]
            planes /= np.array(self.std, np.float32)[:, None, None]
        if self.channels == "BGR":
            planes = planes[::-1]
        if self.layout == "NHWC":
            planes = planes.transpose(1, 2, 0)
        return np.ascontiguousarray(planes, self.dtype)

    def _check_sizes(self) -> None:
        for name in ("resize", "crop", "letterbox"):
            if (size := getattr(self, name)) is not None and not _is_size(size):
                raise OptionError(
                    f"`{name}` must be a side or a (height, width) in whole pixels, from 1 pixel "
                    f"to {pixels.MAX_PIXELS:,} in all, not {size!r}."
                )
        if self.letterbox is not None:
            if (self.resize, self.crop) not in ((None, None), (Preprocess.resize, Preprocess.crop)):
                raise OptionError("`letterbox` takes the place of `resize` and `crop`; omit them.")
        elif self.resize and self.crop and np.greater(_pair(self.crop), _pair(self.resize)).any():
            raise OptionError(f"`crop` {self.crop} is larger than `resize` {self.resize}.")
        if self.fill not in range(256):
            raise OptionError(f"`fill` must be a whole number from 0 to 255, not {self.fill!r}.")

    def _check_normalisation(self) -> None:
        if np.shape(self.mean) not in ((1,), (3,)) or np.shape(self.std) != np.shape(self.mean):
            raise OptionError(
                "`mean` and `std` must both have three values (RGB) or one (greyscale), "
                f"not {self.mean} and {self.std}."
            )
        if not (np.isfinite([self.mean, self.std]).all() and min(self.std) > 0):
            raise OptionError(f"`mean` must be finite and `std` positive: {self.mean}, {self.std}.")
        if max(self.mean) > 1:
            raise OptionError(
                f"`mean` {self.mean} is for pixels in 0..255, but they are in 0..1 here. "
                "Divide `mean` and `std` by 255."
            )
        is_default = (tuple(self.mean), tuple(self.std)) == (Preprocess.mean, Preprocess.std)
        is_neutral = set(self.mean) == {0} and set(self.std) == {1}
        if self.dtype in ("uint8", "int8") and not (is_default or is_neutral):
            raise OptionError(f"`dtype` {self.dtype} is not normalised; omit `mean` and `std`.")


def _pair(size: Any) -> Size:
    return (int(size), int(size)) if isinstance(size, Integral) else (size[0], size[1])


def _is_size(size: Any) -> bool:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    whole = len(sides) == 2 and all(isinstance(side, Integral) for side in sides)
    return whole and min(sides) >= 1 and sides[0] * sides[1] <= pixels.MAX_PIXELS


PRESETS = {
    "imagenet": Preprocess(),
    "imagenet-v2": Preprocess(resize=232),
    "inception": Preprocess(342, 299, mean=(0.5,) * 3, std=(0.5,) * 3),
    "inception-timm": Preprocess(341, 299, (0.5,) * 3, (0.5,) * 3, interpolation="bicubic"),
    "inception-torchvision": Preprocess(342, 299),
    "clip": Preprocess(
        resize=224,
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        interpolation="bicubic",
    ),
    "caffe": Preprocess(
        mean=(123.68 / 255, 116.779 / 255, 103.939 / 255), std=(1 / 255,) * 3, channels="BGR"
    ),
    "yolo": Preprocess(None, None, mean=(0,) * 3, std=(1,) * 3, letterbox=640),
    "mnist": Preprocess(None, None, mean=(0.1307,), std=(0.3081,)),
}
