"""Decoded images as pictures, and rows of them as HTML for a notebook."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape

from PIL import Image
from torch import Tensor

from soto_env.search.decoding import to_pixels
from soto_env.verifiers.backbones.preprocess import resize

MIN_VISIBLE_SIDE, ENLARGED_SIDE = 96, 224
FAINT, KEPT, WINNER = "#d9dbe1", "#3f7fd9", "#f08c1a"


def to_pictures(images: Tensor) -> list[Image.Image]:
    """Convert images [B, 3, H, W] in [0, 1]."""
    return [Image.fromarray(pixels) for pixels in to_pixels(images).cpu().numpy()]


def enlarge(images: Tensor) -> Tensor:
    """Scale tiny images [B, 3, H, W] up to the size at which CLIP reads them, in the way that it does itself."""
    height, width = images.shape[-2:]
    if min(height, width) >= MIN_VISIBLE_SIDE:
        return images
    return resize(images, ENLARGED_SIDE * height // min(height, width), ENLARGED_SIDE * width // min(height, width))


@dataclass(frozen=True)
class Card:
    """A picture with its score, in a frame of some colour."""

    picture: Image.Image
    score: float
    colour: str


def html_row(label: str, cards: Iterable[Card], width: int) -> str:
    """Return a label above pictures of `width` pixels, which are embedded in the text."""
    figures = []
    for card in cards:
        picture, png = card.picture.copy(), io.BytesIO()
        picture.thumbnail((2 * width, 2 * width))  # Enough for a dense screen, and it keeps the notebook small.
        picture.save(png, "png")
        data = base64.b64encode(png.getvalue()).decode()
        figures.append(
            f'<div style="text-align:center"><img src="data:image/png;base64,{data}"'
            f' width="{width}" style="border:3px solid {card.colour};border-radius:6px"><br>{card.score:.3f}</div>'
        )
    return f'<p>{escape(label)}</p><div style="display:flex;flex-wrap:wrap;gap:8px">{"".join(figures)}</div>'
