import copy

import pytest
import torch
from toy_world import toy_world

from soto_env import SotoError, load_world


def test_a_file_or_its_folder_gives_one_shared_world_with_nothing_loaded(toy_yaml):
    world = load_world(toy_yaml, "cpu")
    assert world is load_world(str(toy_yaml.parent), "cpu") is copy.deepcopy(world)
    assert (world.config.name, world.config.folder) == ("toy", toy_yaml.parent)
    assert not world.calls


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("family: toy\nmicrobatch: 3", "'microbatch'. Nearest: 'micro_batch'"),
        ("family: os:system", "Unknown world family 'os:system'"),
        ("- a list", "must hold lines"),
        ("family: [", "Cannot read"),
        ("family: !!python/name:os.system", "Cannot read"),
    ],
)
def test_bad_files(toy_yaml, text, message):
    toy_yaml.write_text(text)
    with pytest.raises(SotoError, match=message):
        load_world(toy_yaml)


def test_a_misspelt_name_and_an_absent_device():
    with pytest.raises(SotoError, match="Nearest: 'sprites'"):
        load_world("sprits")
    with pytest.raises(SotoError, match="'cuda:99' is not available"):
        load_world("sprites", "cuda:99")


def test_prompts_are_embedded_without_a_model():
    embedded = toy_world().embed_prompts(
        ["a red car, a blue dog", "A red car a blue dog.", "a blue car, a red dog"], None
    )
    assert embedded[0].equal(embedded[1])
    assert not torch.allclose(embedded[0], embedded[2])
