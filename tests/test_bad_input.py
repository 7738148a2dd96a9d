"""Mistakes that cut across modules: each is named, and comes before the work that it would spoil."""

from pathlib import Path

import gymnasium as gym
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load, save_file
from toy_world import PROMPTS, ToyVerifier, toy_world

from soto_agents import Beam, BestOfN, Learned, make_agent
from soto_agents.cli import main
from soto_agents.policies.grounding import ground
from soto_agents.policies.tokens import TokenPolicy
from soto_agents.policy_files import WorldStamp
from soto_agents.recordings import read_recordings
from soto_agents.run_config import RunConfig
from soto_agents.training import parse_training
from soto_env import Simulator, SotoError, Task

VALUE = Path(__file__).parent / "stored" / "value-v1"
ROUND = {"tasks": 2, "budget": 2}


def make(name="Tokens", **keywords):
    return gym.make(f"SoTo/{name}-v0", **{"world": toy_world(), "prompts": PROMPTS} | keywords)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make(prompt=PROMPTS), "Nearest: 'prompts'"),
        (lambda: make("Search", budgt=3), "Nearest: 'budget'"),
        (lambda: make(prompts=5), "must be a list, a file or a named set"),
        (lambda: Simulator(verifer="clip"), "Nearest: 'verifier'"),
        (lambda: Simulator(device="meta"), "computes nothing"),
        (lambda: Simulator(quality={"step": 2}), "'step' under 'quality'. Nearest: 'steps'"),
        (lambda: Simulator(quality={"guidance": -3}), "guidance of 0 or more"),
        (lambda: Simulator().check_actions([[0], [0, 1]], 2), r"integer actions of shape \[2\]"),
        (lambda: Beam(widht=3), "Beam: Unknown setting 'widht'. Nearest: 'width'"),
        (lambda: Beam(width=0), "Bad width 0"),
        (lambda: Beam().search("sprites", PROMPTS), "Expected a Simulator"),
        (lambda: Beam().search(Simulator(), Task("a cat")), "Expected a list"),
        (lambda: Beam().search(Simulator(), PROMPTS, "3"), "budget must be"),
        (lambda: RunConfig.parse({"temperature": 0.5}), "belongs under 'env'"),
        (lambda: RunConfig.parse({"settings": {"ratio": 3}}).build(), "Learned: Unknown setting 'ratio'"),
        (lambda: parse_training({"method": "value", "rounds": [ROUND | {"setings": {}}]}), "Nearest: 'settings'"),
    ],
)
def test_a_mistake_in_python_is_named(mistake, message):
    with pytest.raises(SotoError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": [ROUND, ROUND | {"settings": {"widht": 1}}]}, "Nearest: 'width'"),
        ({"comparison": {"agents": ["beams"]}}, "Unknown agent 'beams'"),
        ({"env": {"device": "cpu"}}, "Unknown setting 'device'"),
        ({"env": {"temprature": 1}, "rounds": [], "recordings": ["nodes"]}, "Nearest: 'temperature'"),
        ({"verifier": "likelihood", "recordings": ["nodes"]}, "was made with the verifier"),
    ],
)
def test_value_training_refuses_before_it_searches(toy_yaml, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    BestOfN(record="nodes").search(Simulator(toy_yaml), PROMPTS, 2)
    config = {"method": "value", "world": str(toy_yaml), "prompts": PROMPTS, "rounds": [ROUND], "fitting": {"steps": 1}}
    with pytest.raises(SotoError, match=message):
        parse_training(config | settings).run(Path("policy"))
    assert not Path("policy").exists()


@pytest.mark.parametrize("text", ['{"meth', "[]"])
def test_a_damaged_training_folder_is_named_and_kept(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SotoError, match=r"config\.json"):
        parse_training({"method": "value", "recordings": ["nodes"]}).run(tmp_path)
    assert (tmp_path / "config.json").read_text() == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ppo": {"n_steps": 10**10}}, "limit is 1,000,000"),
        ({"ppo": {"learning_rate": 1e30}}, "Bad ppo.learning_rate"),
        ({"env_id": "SoTo/Search-v0", "env": {"budgt": 3}}, "Nearest: 'budget'"),
    ],
)
def test_ppo_refuses_before_it_loads(tmp_path, settings, message):
    with pytest.raises(SotoError, match=message):
        parse_training({"method": "ppo"} | settings).run(tmp_path)


def test_grounding_takes_the_largest_seed():
    simulator = Simulator(toy_world())
    network = TokenPolicy(WorldStamp.of(simulator, PROMPTS[0]))
    ground(network, simulator, simulator.prepare(PROMPTS), 4, 2**64 - 1)
    assert network.token_keys.any()


@pytest.mark.parametrize(
    ("name", "damage"),
    [("scores", lambda x: x * float("nan")), ("owners", lambda x: x + 99), ("tokens", lambda x: x[:, :3].contiguous())],
)
def test_an_inconsistent_recording_is_named(tmp_path, name, damage):
    path = next((VALUE.parent / "recording-v1").glob("*.safetensors"))
    tensors = load(path.read_bytes())
    save_file(tensors | {name: damage(tensors[name])}, tmp_path / path.name, safe_open(path, "pt").metadata())
    with pytest.raises(SotoError, match="do not fit"):
        read_recordings([tmp_path])


def test_a_policy_file_nested_without_end_is_named(tmp_path):
    (tmp_path / "policy.json").write_text("[" * 100_000)
    with pytest.raises(SotoError, match=r"Cannot read .*policy\.json"):
        make_agent(str(tmp_path))


def test_a_network_named_in_the_settings_is_pinned_like_one_named_as_the_agent():
    assert Learned(policy=str(VALUE)).defaults(Simulator(toy_world()))["sha256"] == make_agent(str(VALUE)).sha256


def test_a_reference_is_read_first_and_not_ignored_in_silence(toy_yaml, tmp_path, capsys):
    image = tmp_path / "reference.png"
    args = ["search", "a cat", "--world", str(toy_yaml), "--budget", "1", "--reference", str(image)]
    image.write_text("text")
    assert main([*args, "--out", str(tmp_path / "out")]) == 2
    assert "Cannot read the image" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    Image.new("L", (3, 3)).save(image)
    assert main([*args, "--out", str(tmp_path / "out")]) == 0
    assert "needs no --reference" in capsys.readouterr().err


def test_a_failed_step_of_a_search_costs_no_budget():
    class Flaky(ToyVerifier):
        broken = True

        def score(self, images, tasks):
            return super().score(images, tasks) * (float("nan") if self.broken else 1)

    env = make("Search", verifier=(verifier := Flaky()), budget=1)
    env.reset(seed=0)
    stop = env.action_space.n - 1
    with pytest.raises(SotoError, match="returned nan"):
        env.step(stop)
    verifier.broken = False
    assert env.step(stop)[2]
    assert env.unwrapped.answer().spent <= 1
