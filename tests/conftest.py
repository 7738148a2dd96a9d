import pytest
from hypothesis import settings
from toy_world import flexar_toy_world, toy_world

from soto_env import load_world
from soto_env.worlds import registry

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

TOYS = {"toy": toy_world, "flexar-toy": flexar_toy_world}
WORLDS = [*TOYS, "sprites"]


@pytest.fixture(params=WORLDS)
def world(request):
    """Each world in turn."""
    return TOYS[request.param]() if request.param in TOYS else load_world(request.param, "cpu")


@pytest.fixture
def prompts():
    """Prompts that every world can draw."""
    return ["a photo of a red car", "a photo of two dogs", "a photo of a cat left of a blue kite"]


@pytest.fixture
def toy_yaml(tmp_path, monkeypatch):
    """The toy world as a user's YAML file."""
    monkeypatch.setitem(registry.FAMILIES, "toy", "toy_world:ToyWorld")
    path = tmp_path / "toy" / "world.yaml"
    path.parent.mkdir()
    path.write_text("family: toy\nquality: {steps: 2, guidance: 1}\n")
    return path
