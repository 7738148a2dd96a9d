"""PIL's resizing and cropping, on batches of tensors. Images are float [B, 3, H, W] in [0, 1]."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Interpolation = Literal["bicubic", "bilinear"]


@dataclass(frozen=True)
class Preprocess:
    """A model's image recipe. The defaults are CLIP's, which BLIP shares. The result is float32 [B, 3, size, size].

    Attributes:
        fit: `crop` scales the short side and keeps the centre, `squash` scales both sides, and `pad` scales the
            long side and fills with black, without rounding to 8 bits.
        short_side: What `crop` scales the short side to, if not `size`.
        floor_offset: Round the crop's offset down, as transformers does, instead of to even, as torchvision does.
    """

    size: int = 224
    fit: Literal["crop", "squash", "pad"] = "crop"
    mean: tuple[float, ...] = CLIP_MEAN
    std: tuple[float, ...] = CLIP_STD
    interpolation: Interpolation = "bicubic"
    short_side: int | None = None
    floor_offset: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        return normalize(self.frame(images), self.mean, self.std)

    def frame(self, images: Tensor) -> Tensor:
        """Bring images to the model's size, still in [0, 1]."""
        if self.fit == "squash":
            return resize(images, self.size, self.size, self.interpolation)
        sides = images.shape[-2:]
        if self.fit == "pad":
            height, width = (max(round(side * (self.size / max(sides))), 1) for side in sides)
            scaled = F.interpolate(_bytes(images) / 255, (height, width), mode=self.interpolation, antialias=True)
            rows, columns = self.size - height, self.size - width
            return F.pad(scaled, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        height, width = ((self.short_side or self.size) * side // min(sides) for side in sides)
        top, left = (
            spare // 2 if self.floor_offset else round(spare / 2) for spare in (height - self.size, width - self.size)
        )
        return resize(images, height, width, self.interpolation)[..., top : top + self.size, left : left + self.size]


def resize(images: Tensor, height: int, width: int, interpolation: Interpolation = "bicubic") -> Tensor:
    """Resize as PIL resizes 8-bit images, to within 2/255: the width and then the height, rounding after each.

    Pillow 13 takes the height first for some tall images, unlike the releases that the models were made with.
    """
    # Many values fall exactly on a half, where float32 would round differently on each processor. MPS has no float64.
    pixels = _bytes(images).to(torch.float32 if images.is_mps else torch.float64)
    for size in (pixels.shape[-2], width), (height, width):
        if size != pixels.shape[-2:]:
            pixels = F.interpolate(pixels, size, mode=interpolation, antialias=True).add_(0.5).floor_().clamp_(0, 255)
    return pixels.float() / 255


def normalize(images: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    """Standardise each channel."""
    return (images - _channels(mean, images.device)) / _channels(std, images.device)


def _bytes(images: Tensor) -> Tensor:
    """Return the values, from 0 to 255, that a saved image would hold."""
    return (images.float() * 255).round_().clamp_(0, 255)


@cache
def _channels(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, as each copy to a GPU would wait for it."""
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]
