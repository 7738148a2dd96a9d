"""Write a command's pictures into a folder, replacing only pictures that a command wrote and nobody has edited."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from PIL import Image, PngImagePlugin

from soto_env.errors import SotoError
from soto_env.files import replacing

MARK = "soto-pixels"
"""The PNG text key that holds a digest of the pixels as written. Editors keep such text, but change the pixels."""


def check_replaceable(paths: Iterable[Path], source: Path | None = None) -> None:
    """Refuse paths that hold a user's file, or `source`, the image that the command reads."""
    for path in filter(Path.exists, paths):
        if source is not None and source.exists() and path.samefile(source):
            raise SotoError(f"{path} is this command's input, and would be replaced. Choose another --out.")
        if not is_ours(path):
            raise SotoError(f"{path} exists, and is not a picture as soto wrote it. Move it, or choose another --out.")


def save_pictures(pictures: Mapping[Path, Image.Image]) -> None:
    """Write the pictures as PNGs. Earlier ones are replaced only once all the new ones are written."""
    check_replaceable(pictures)
    with ExitStack() as stack:
        for path, picture in pictures.items():
            text = PngImagePlugin.PngInfo()
            text.add_text(MARK, _digest(picture))
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                picture.save(stack.enter_context(replacing(path)), "png", pnginfo=text)
            except OSError as error:
                raise SotoError(f"Cannot write {path}: {error.strerror or error}. Nothing was replaced.") from error


def is_ours(path: Path) -> bool:
    """Return whether a file is a picture from `save_pictures`, unedited."""
    try:
        with Image.open(path, formats=["png"]) as picture:
            return MARK in picture.info and picture.info[MARK] == _digest(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def _digest(picture: Image.Image) -> str:
    return hashlib.sha256(picture.tobytes()).hexdigest()[:16]
