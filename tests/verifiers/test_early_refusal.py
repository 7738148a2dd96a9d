"""A task that the verifier cannot score is refused before any model is loaded, and so before any is downloaded."""

import gymnasium as gym
import pytest
from toy_world import ToyWorld

from soto_agents.run_config import EvalConfig
from soto_env import SotoError

ENSEMBLE = "rank(clip + image-reward + dino)"


@pytest.fixture(autouse=True)
def no_loading(monkeypatch):
    for method in "load_detokenizer", "load_prior", "load_verifier", "load_judge":
        monkeypatch.setattr(ToyWorld, method, lambda *_, method=method: pytest.fail(f"{method} was called"))


@pytest.mark.parametrize("command", [["search", "a sunset"], ["eval", "--prompts", "prompts.txt"]])
def test_by_a_command(soto, tmp_path, command):
    (tmp_path / "prompts.txt").write_text("a sunset")
    status, _, error = soto(*command, "--world", "toy", "--verifier", ENSEMBLE)
    assert status == 2 and "dino needs a reference image" in error


def test_by_an_extra_verifier(toy_yaml, tmp_path):
    config = EvalConfig(world=str(toy_yaml), prompts=["a sunset"], verifier="clip", extra_verifiers={"like": "dino"})
    with pytest.raises(SotoError, match="dino needs a reference image"):
        config.run(tmp_path / "run")


def test_by_an_env(toy_yaml):
    with pytest.raises(SotoError, match="dino needs a reference image"):
        gym.make("SoTo/Tokens-v0", world=toy_yaml, verifier=ENSEMBLE, prompts=["a sunset"])
