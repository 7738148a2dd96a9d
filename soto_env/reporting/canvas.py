"""What the PNG pictures share. They are drawn at twice their size and reduced, since Pillow does not smooth lines."""

import textwrap

from PIL import Image, ImageDraw, ImageFont

from soto_env.search.display import FAINT as FAINT
from soto_env.search.display import KEPT as KEPT
from soto_env.search.display import WINNER as WINNER
from soto_env.search.display import to_pictures as to_pictures

PAPER, INK, MUTED = "#fbfaf7", "#1f2430", "#7b8190"
MARGIN, HEADER = 64, 240

Point = tuple[int, int]


def titled_canvas(size: Point, title: str, caption: str) -> Image.Image:
    """Return a blank picture with a heading above `HEADER`."""
    canvas = Image.new("RGB", size, PAPER)
    write(canvas, (MARGIN, 56), textwrap.shorten(title, canvas.width // 30, placeholder="..."), 56, INK)
    write(canvas, (MARGIN, 136), caption, 30, MUTED)
    return canvas


def frame(canvas: Image.Image, image: Image.Image, corner: Point, size: int, colour: str, border: int) -> None:
    """Paste an image as a rounded square with a border."""
    x, y = corner
    box = (x - border, y - border, x + size + border - 1, y + size + border - 1)
    ImageDraw.Draw(canvas).rounded_rectangle(box, 12 + border, colour)
    mask = Image.new("L", (size, size))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, size - 1, size - 1), 12, 255)
    canvas.paste(image.resize((size, size), Image.Resampling.LANCZOS), corner, mask)


def write(canvas: Image.Image, at: Point, text: str, size: int, colour: str, anchor: str = "la") -> None:
    """Draw text, placed by one of Pillow's anchors."""
    ImageDraw.Draw(canvas).text(at, text, colour, ImageFont.load_default(size), anchor, spacing=10)


def count_tokens(count: int) -> str:
    """Return `1 token`, `2 tokens` and so on."""
    return f"{count} token{'s' * (count != 1)}"
