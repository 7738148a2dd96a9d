"""Released weights, about 2.3 GB in all. Run these with `pytest -m hub`."""

import pytest
import torch
from PIL import Image, ImageDraw

from soto_env import Task
from soto_env.images import read_image
from soto_env.verifiers import load_verifier

pytestmark = pytest.mark.hub

PROMPTS = ["a red circle", "a blue square", "a green triangle"]


def draw(folder, radius):
    paths = [folder / f"{prompt} {radius}.png" for prompt in PROMPTS]
    for path, sides, colour in zip(paths, [64, 4, 3], ["red", "blue", "green"], strict=True):
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).regular_polygon((128, 128, radius), sides, fill=colour)
        image.save(path)
    return paths


def all_pairs(spec, folder):
    """Return the score of image i for task j, as [3, 3]."""
    tasks = [Task(prompt, reference=path) for prompt, path in zip(PROMPTS, draw(folder, 70), strict=True)]
    images = torch.stack([read_image(path) for path in draw(folder, 90)])
    return load_verifier(spec).score(images.repeat_interleave(3, 0), tasks * 3).view(3, 3)


def assert_matches_win(scores):
    assert scores.argmax(0).tolist() == scores.argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("spec", ["clip", "dino"])
def test_matching_pairs_score_highest(spec, tmp_path):
    assert_matches_win(all_pairs(spec, tmp_path))


def test_siglip_is_the_same_through_both_libraries(tmp_path):
    scores = all_pairs("siglip", tmp_path)
    assert_matches_win(scores)
    torch.testing.assert_close(all_pairs("siglip:model=timm/ViT-B-16-SigLIP", tmp_path), scores, atol=2e-3, rtol=0)
