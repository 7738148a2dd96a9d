"""Checking the images that a verifier or judge is given, since a network scores any array without complaint."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from typing import TypeVar

import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.tasks import Task

LOWEST, HIGHEST = -0.25, 1.25  # Resizing can overshoot [0, 1] a little.

Owner = TypeVar("Owner")
Result = TypeVar("Result")


def takes_images(
    method: Callable[[Owner, Tensor, Sequence[Task]], Result],
) -> Callable[[Owner, Tensor, Sequence[Task]], Result]:
    """Decorate `score`, `explain` or `judge`: check its images, and run it without gradients or a caller's autocast."""

    @wraps(method)
    def checked(self: Owner, images: Tensor, tasks: Sequence[Task]) -> Result:
        images = float_images(images)
        if len(images) != len(tasks):
            raise SotoError(f"Expected one task for each image, got {len(tasks)} for {len(images)} images.")
        kind = images.device.type
        plain = torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()
        with torch.no_grad(), plain:
            return method(self, images, tasks)

    return checked


def float_images(images: Tensor) -> Tensor:
    """Return floats in [0, 1] or uint8, of shape [B, 3, H, W], as float32 in [0, 1]. Refuse anything else."""
    if not isinstance(images, Tensor):
        raise SotoError(f"Images must be a tensor of shape [B, 3, H, W], got {type(images).__name__}.")
    if images.ndim != 4 or images.shape[1] != 3:
        hint = " Move the channels with permute(0, 3, 1, 2)." if images.ndim == 4 and images.shape[3] == 3 else ""
        raise SotoError(f"Images must have shape [B, 3, H, W], got {list(images.shape)}.{hint}")
    if images.dtype == torch.uint8:
        return images.float() / 255
    if not images.is_floating_point():
        raise SotoError(f"Images must be uint8, or floats from 0 to 1, got {images.dtype}.")
    if images.numel() and not images.is_meta:
        low, high = torch.stack(images.detach().aminmax()).tolist()
        if low < LOWEST or high > HIGHEST:
            raise SotoError(f"Float images must run from 0 to 1, but these run from {low:.3g} to {high:.3g}.")
    return images.float()
