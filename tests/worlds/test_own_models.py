"""A user's prior and detokenizer, taken from the example in docs/worlds.md."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import pytest
from tiny_worlds import Brightness

from soto_agents.beam import Beam
from soto_agents.cli import main
from soto_env import Simulator, SotoError
from soto_env.worlds.flexar import FlexARWorld
from soto_env.worlds.registry import read_world_config

PAGE = (Path(__file__).parents[2] / "docs" / "worlds.md").read_text(encoding="utf-8")


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Install the example, with its entry point."""
    (source,) = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "class Stripes" in block]
    (tmp_path / "my_package.py").write_text(source)
    (info := tmp_path / "my_package-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[soto_env.worlds]\nstripes = my_package:StripesWorld\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("my_package")
    del sys.modules["my_package"]


def test_in_python(package):
    simulator = Simulator(package.StripesWorld(), Brightness())
    (plain,), (searched,) = (Beam().search(simulator, ["anything"], budget) for budget in (1, 64))
    assert searched.score > plain.score
    env = gym.make("SoTo/Tokens-v0", world=package.StripesWorld(), verifier=Brightness(), prompts=["anything"])
    env.reset(seed=0)
    assert env.step(1)[0] in env.observation_space


def test_on_the_command_line(package, tmp_path, capsys):
    (tmp_path / "stripes.yaml").write_text("family: stripes\nverifier: likelihood\n")
    assert (
        main(["search", "anything", "--world", str(tmp_path / "stripes.yaml"), "--out", str(tmp_path), "--json"]) == 0
    )
    assert len(json.loads(capsys.readouterr().out)["tokens"]) == 16


def test_an_own_prior_over_a_released_tokenizer(package, downloads):
    class Mine(FlexARWorld):
        def load_prior(self):
            return prior

    config, prior = read_world_config(downloads / "flextok"), package.Smooth("cpu")
    keywords = {"prior": "conditional", "quality": {"steps": 1}}
    with pytest.raises(SotoError, match="vocabulary size is 512, not 64"):
        Simulator(Mine(config), Brightness(), **keywords).start(["anything"])
    prior.vocab_size = 512
    assert len(Beam().search(Simulator(Mine(config), Brightness(), **keywords), ["anything"], 2)[0].tokens) == 16
