"""Tensor preprocessing against PIL, reading users' images, and the cache of encodings."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from soto_env import SotoError
from soto_env.images import read_image
from soto_env.verifiers.backbones.encoding import EncodingCache
from soto_env.verifiers.backbones.preprocess import CLIP_MEAN, CLIP_STD, Preprocess

sides = st.integers(8, 400)


def hard_edges(height, width):
    blocks = np.random.default_rng([height, width]).integers(2, size=(80, 80, 3), dtype=np.uint8) * 255
    pixels = blocks.repeat(5, 0).repeat(5, 1)[:height, :width]
    return Image.fromarray(pixels), torch.tensor(pixels).permute(2, 0, 1)[None] / 255


def worst_error(frame, photo):
    return np.abs((frame[0].permute(1, 2, 0) * 255).round().numpy() - np.asarray(photo)).max()


def width_first(photo, size, resample):
    return photo.resize((size[0], photo.height), resample).resize(size, resample)


@given(sides)
def test_square_images_are_within_two_levels_of_pil(side):
    photo, images = hard_edges(side, side)
    assert worst_error(Preprocess().frame(images), photo.resize((224, 224), Image.Resampling.BICUBIC)) <= 2


@given(sides, sides)
def test_clips_recipe_is_within_two_levels_of_pil(height, width):
    from torchvision.transforms import functional as tv

    photo, images = hard_edges(height, width)
    expected = tv.center_crop(width_first(photo, tv.resize(photo, 64).size, Image.Resampling.BICUBIC), 64)
    frame = Preprocess(64).frame(images)
    assert worst_error(frame, expected) <= 2
    torch.testing.assert_close(Preprocess(64)(images), tv.normalize(frame, CLIP_MEAN, CLIP_STD))


@given(sides, sides, st.sampled_from(["bicubic", "bilinear"]))
def test_squashing_is_within_two_levels_of_pil(height, width, interpolation):
    photo, images = hard_edges(height, width)
    frame = Preprocess(224, "squash", interpolation=interpolation).frame(images)
    assert worst_error(frame, width_first(photo, (224, 224), Image.Resampling[interpolation.upper()])) <= 2


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_an_image_is_scored_as_it_would_be_saved_and_is_not_changed(fit):
    images = torch.rand(2, 3, 9, 14, generator=torch.Generator().manual_seed(0))
    before = images.clone()
    assert torch.equal(Preprocess(9, fit)(images), Preprocess(9, fit)((images * 255).round() / 255))
    assert torch.equal(images, before)


@pytest.mark.parametrize(
    ("mode", "stored", "suffix", "shown"),
    [
        ("RGB", (255, 0, 51), "png", (255, 0, 51)),
        ("RGBA", (255, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "webp", (255, 127, 127)),
        ("L", 51, "png", (51, 51, 51)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("1", 1, "png", (255, 255, 255)),
        ("I;16", 51 * 257, "png", (51, 51, 51)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
    ],
)
def test_images_are_read_as_they_look(mode, stored, suffix, shown, tmp_path):
    Image.new(mode, (3, 2), stored).save(path := tmp_path / f"image.{suffix}", lossless=True)
    expected = torch.tensor(shown)[:, None, None].expand(3, 2, 3) / 255
    torch.testing.assert_close(read_image(path), expected, atol=1.5 / 255, rtol=0)


def test_a_palettes_transparent_colour_is_white(tmp_path):
    Image.new("P", (2, 2), 0).save(tmp_path / "image.gif", transparency=0)
    assert read_image(tmp_path / "image.gif").min() == 1


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The viewer turns it clockwise, so its left end is the top.
    Image.fromarray(np.array([[255, 0, 0]], np.uint8)).save(tmp_path / "photo.png", exif=exif)
    assert read_image(tmp_path / "photo.png")[0].tolist() == [[1], [0], [0]]


def test_unreadable_images_are_named(tmp_path):
    hard_edges(200, 200)[0].save(tmp_path / "whole.png")
    (tmp_path / "half.png").write_bytes((tmp_path / "whole.png").read_bytes()[:500])
    (tmp_path / "text.png").write_text("no image")
    for name in "half.png", "text.png", "absent.png":
        with pytest.raises(SotoError, match=name):
            read_image(tmp_path / name)


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=12), max_size=8), st.integers(1, 10))
def test_the_cache_encodes_only_keys_that_are_not_among_the_most_recent(calls, size):
    batches, recent = [], []
    cache = EncodingCache(lambda keys: batches.append(keys) or torch.tensor(keys)[:, None], size, batch=3)
    for keys in calls:
        batches.clear()
        assert cache(keys)[:, 0].tolist() == keys
        assert sorted(key for batch in batches for key in batch) == sorted(set(keys) - set(recent))
        assert all(len(batch) <= 3 for batch in batches)
        recent = [*(key for key in recent if key not in keys), *dict.fromkeys(keys)][-size:]
