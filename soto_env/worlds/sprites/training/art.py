"""One small picture for each class: an emoji where Noto has a fitting one, otherwise a drawing."""

import unicodedata
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.worlds.sprites.training.drawings import DRAWINGS, draw
from soto_env.worlds.sprites.vocabulary import CELL_SIZE, CLASSES

NOTO_EMOJI = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
FONT_SIZE = 109  # The font holds bitmaps of this size only.
GLYPH_SIZE = CELL_SIZE - 2  # Objects in neighbouring cells never touch.

# Unicode names of the emoji.
EMOJI = {
    "airplane": "airplane", "apple": "red apple", "backpack": "school satchel", "banana": "banana", "bear": "bear face",
    "bed": "bed", "bicycle": "bicycle", "bird": "bird", "boat": "sailboat", "book": "open book", "broccoli": "broccoli",
    "bus": "bus", "cake": "birthday cake", "car": "automobile", "carrot": "carrot", "cat": "cat face",
    "cell phone": "mobile phone", "chair": "chair", "clock": "alarm clock", "computer mouse": "three button mouse",
    "cow": "cow", "cup": "hot beverage", "dog": "dog", "donut": "doughnut", "elephant": "elephant",
    "frisbee": "flying disc", "giraffe": "giraffe face", "handbag": "handbag", "horse": "horse", "hot dog": "hot dog",
    "kite": "kite", "knife": "hocho", "laptop": "personal computer", "motorcycle": "racing motorcycle",
    "orange": "tangerine", "person": "pedestrian", "pizza": "slice of pizza", "potted plant": "potted plant",
    "sandwich": "sandwich", "scissors": "black scissors", "sheep": "sheep", "skateboard": "skateboard",
    "spoon": "spoon", "sports ball": "soccer ball", "suitcase": "luggage", "teddy bear": "teddy bear",
    "toilet": "toilet", "toothbrush": "toothbrush", "traffic light": "vertical traffic light",
    "train": "steam locomotive", "truck": "delivery truck", "tv": "television", "umbrella": "umbrella",
    "vase": "amphora", "wine glass": "wine glass", "zebra": "zebra face",
}  # fmt: skip


def load_glyphs(font: Path = NOTO_EMOJI) -> Tensor:
    """Return the pictures of `CLASSES`: [80, 4, 32, 32], RGBA in [0, 1], not premultiplied."""
    if not font.is_file():
        raise SotoError(f"No emoji font at {font}. Install Debian's fonts-noto-color-emoji package.")
    face = ImageFont.truetype(font, FONT_SIZE)
    pictures = [draw(name) if name in DRAWINGS else _emoji(EMOJI[name], face) for name in CLASSES]
    pixels = np.stack([np.asarray(_fit(picture)) for picture in pictures])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def _emoji(name: str, face: ImageFont.FreeTypeFont) -> Image.Image:
    picture = Image.new("RGBA", (2 * FONT_SIZE, 2 * FONT_SIZE))
    ImageDraw.Draw(picture).text((0, 0), unicodedata.lookup(name), font=face, embedded_color=True)
    return picture


def _fit(picture: Image.Image) -> Image.Image:
    """Crop to the object and centre it in a cell. Pillow premultiplies RGBA while it resizes."""
    picture = picture.crop(picture.getbbox())
    width, height = (round(side * GLYPH_SIZE / max(picture.size)) for side in picture.size)
    cell = Image.new("RGBA", (CELL_SIZE, CELL_SIZE))
    corner = ((CELL_SIZE - width) // 2, (CELL_SIZE - height) // 2)
    cell.paste(picture.resize((width, height), Image.Resampling.LANCZOS), corner)
    return cell
