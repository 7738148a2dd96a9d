import pytest
import torch
from torch import nn

from soto_agents import Beam, Learned
from soto_env import Simulator, SotoError
from soto_env.worlds.sprites.training import loop
from soto_env.worlds.sprites.training.__main__ import retrain
from soto_env.worlds.sprites.training.art import NOTO_EMOJI


@pytest.mark.skipif(not NOTO_EMOJI.is_file(), reason="needs fonts-noto-color-emoji")
def test_one_command_makes_worlds_that_search_and_keeps_its_settings(tmp_path):
    retrain(tmp_path, device="cpu", effort=1e-4)
    for name in ("sprites-grid", "sprites"):
        simulator = Simulator(tmp_path / f"{name}.yaml", device="cpu")
        assert len(Beam().search(simulator, ["a red car"], 4)[0].tokens) == 16
    with pytest.raises(SotoError, match="another version of the world"):
        Learned().search(simulator, ["a red car"])
    with pytest.raises(SotoError, match="Choose another folder"):
        retrain(tmp_path, device="cpu", effort=1)


def test_a_resumed_stage_equals_a_straight_one(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", -1)
    steps = []

    def losses(layer, generator):
        steps.append(None)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return {"size": layer(torch.randn(8, 64, generator=generator)).square().mean()}

    def fit(folder):
        return loop.Trainer(tmp_path / folder).fit("layer", lambda: nn.Linear(64, 64), losses, 6)

    with pytest.raises(KeyboardInterrupt):
        fit("resumed")
    resumed = fit("resumed")
    assert len(steps) == 7
    assert torch.equal(resumed.weight, fit("straight").weight)
