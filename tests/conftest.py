import pytest
import yaml
from huggingface_hub import constants
from hypothesis import settings
from tiny_worlds import write_all
from toy_world import flexar_toy_world, toy_world

from soto_agents.cli import main
from soto_env import load_world
from soto_env.models.flexar import labels
from soto_env.worlds import registry

pytest_plugins = ["pytester", "skips"]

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


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    """A folder of tiny checkpoints, which tests must not change."""
    return write_all(tmp_path_factory.mktemp("downloads"))


@pytest.fixture
def offline(request, monkeypatch, downloads, tmp_path):
    """Unless a test is marked `hub`, it has an empty cache and no network."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(labels, "NAMES_REPOSITORY", downloads / "names")
        monkeypatch.setattr(labels, "_imagenet_names", labels._imagenet_names.__wrapped__)


@pytest.fixture
def soto(toy_yaml, tmp_path, monkeypatch, capsys):
    """Run a command beside the toy world's folder, `toy`, and return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: (main(args), *capsys.readouterr())


@pytest.fixture
def study(soto, tmp_path):
    """Write a study of the toy world, and run it into `out`."""

    def run(*flags, base=None, **settings):
        base = {"world": "toy", "prompts": ["a red car", "a blue dog", "two cats"], "budget": 8} | (base or {})
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"base": base} | settings, sort_keys=False))
        return soto("study", "mine.yaml", "--out", "out", *flags)

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Leave out the plots, which take most of a toy study's time."""
    for module in ("soto_agents.studies.study", "soto_env.reporting.report"):
        monkeypatch.setattr(f"{module}.draw_plots", lambda *curves: {})


@pytest.fixture
def stand_ins(monkeypatch):
    """Give the toy world a second verifier, under the name `aesthetic`, and one of references, under `dino`."""
    import torch

    from soto_env.images import read_image
    from soto_env.verifiers import aesthetic, dino

    class Red:
        flops = 100.0

        def score(self, images, tasks):
            return images[:, 0].mean((1, 2))

    class Near(Red):
        def score(self, images, tasks):
            return -(images - torch.stack([read_image(task.reference) for task in tasks])).abs().mean((1, 2, 3))

    monkeypatch.setattr(aesthetic.Options, "load", lambda *_: Red())
    monkeypatch.setattr(dino.Options, "load", lambda *_: Near())
