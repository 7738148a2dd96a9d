"""Reading a user's image."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from soto_env.errors import SotoError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Not EPS, which is a program.
MAX_PIXELS = 80_000_000


def read_image(path: Path) -> Tensor:
    """Read an image as a viewer shows it, upright and on white, as float32 [3, H, W] in [0, 1]."""
    try:
        with Image.open(path, formats=FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has {stored.width} x {stored.height} pixels, and the limit is {MAX_PIXELS:,}.")
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SotoError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from error
    if image.mode.startswith("I"):  # PIL would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return torch.from_numpy(np.array(flat)).permute(2, 0, 1) / 255
