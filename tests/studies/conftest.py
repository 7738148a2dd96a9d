import pytest
import yaml

from soto_agents.cli import main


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
    for module in ("soto_agents.study", "soto_env.evaluation.report"):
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
