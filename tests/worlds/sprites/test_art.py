import pytest
import torch

from soto_env.errors import SotoError
from soto_env.worlds.sprites.training.art import EMOJI, NOTO_EMOJI, load_glyphs
from soto_env.worlds.sprites.training.drawings import DRAWINGS
from soto_env.worlds.sprites.vocabulary import CLASSES


def test_each_class_has_one_source():
    assert sorted([*EMOJI, *DRAWINGS]) == sorted(CLASSES)


@pytest.mark.skipif(not NOTO_EMOJI.is_file(), reason="needs fonts-noto-color-emoji")
def test_glyphs_are_distinct_and_keep_off_the_cell_border():
    glyphs = load_glyphs()
    assert glyphs.shape == (80, 4, 32, 32)
    assert (glyphs.min(), glyphs.max()) == (0, 1)
    alpha = glyphs[:, 3]
    assert not alpha[:, [0, -1]].any() and not alpha[:, :, [0, -1]].any()
    # Tinting keeps only brightness and shape.
    grey = glyphs[:, :3].mean(1) * alpha + 0.8 * (1 - alpha)
    assert torch.pdist(grey.flatten(1)).min() > 2


def test_missing_font_names_the_package(tmp_path):
    with pytest.raises(SotoError, match="fonts-noto-color-emoji"):
        load_glyphs(tmp_path / "none.ttf")
