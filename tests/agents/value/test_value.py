import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy_world import PROMPTS, ToyVerifier, toy_world

from soto_agents import Beam, BestOfN, Learned, make_agent
from soto_agents.recordings import read_recordings
from soto_agents.training import parse_training
from soto_agents.value import training
from soto_env import Simulator, SotoError
from soto_env.worlds import registry

STORED = Path(__file__).parents[2] / "stored"
SMALL = {"method": "value", "network": {"width": 8, "hidden": 32}, "fitting": {"steps": 3}}


def test_a_recording_holds_every_scored_node_once(tmp_path):
    simulator, agent = Simulator(toy_world()), Beam(record=str(tmp_path))
    answers = [answer for prompts in (PROMPTS[:1], PROMPTS[1:]) for answer in agent.search(simulator, prompts, 9)]
    agent.search(simulator, PROMPTS[:1], 9)
    _, nodes = read_recordings([tmp_path])
    rows = zip(nodes.prompts[nodes.owners].tolist(), nodes.tokens.tolist(), nodes.lengths, nodes.scores, strict=True)
    assert sorted((prompt, tuple(tokens[:length]), score) for prompt, tokens, length, score in rows) == sorted(
        (simulator.embed_prompts([answer.task.prompt])[0].tolist(), node.tokens, node.score)
        for answer in answers
        for node in answer.trace
    )
    assert torch.equal(nodes.features, simulator.token_features(nodes.ids))


def test_a_recording_refuses_another_world_or_verifier_before_searching(tmp_path):
    agent = BestOfN(record=str(tmp_path))
    agent.search(Simulator(toy_world()), PROMPTS, 2)
    others = {"vocab_size was 23": Simulator(toy_world(24)), "verifier": Simulator(toy_world(), ToyVerifier())}
    for message, simulator in others.items():
        with pytest.raises(SotoError, match=message):
            agent.search(simulator, PROMPTS, 2)
        assert simulator.ledger.flops == 0
    assert len(list(tmp_path.iterdir())) == 1


def test_damaged_and_newer_recordings_are_named(tmp_path):
    with pytest.raises(SotoError, match="is not a recording"):
        read_recordings([tmp_path])
    BestOfN(record=str(tmp_path)).search(Simulator(toy_world()), PROMPTS, 2)
    (path,) = tmp_path.iterdir()
    source = json.loads(safe_open(path, "pt").metadata()["source"])
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    save_file(tensors, path, {"source": json.dumps(source | {"format_version": 2})})
    with pytest.raises(SotoError, match="format version is 2"):
        read_recordings([tmp_path])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SotoError, match=path.name):
        read_recordings([tmp_path])


def test_a_network_trained_from_recordings_alone_guides_a_better_search(tmp_path, monkeypatch):
    def mean_score(agent, budget):
        answers = [a for seed in range(3) for a in agent.search(Simulator(world), PROMPTS, budget, seed)]
        return sum(answer.score for answer in answers) / len(answers)

    # A decode that is dear beside the network, as real ones are.
    world = toy_world(quality={"steps": 100_000, "guidance": 1}, env={"schedule": "single"}, micro_batch=512)
    BestOfN(samples=800, record=str(tmp_path / "nodes")).search(Simulator(world), PROMPTS, 1000, seed=9)
    monkeypatch.setattr(registry, "_build", None)
    config = SMALL | {"recordings": [str(tmp_path / "nodes")], "fitting": {"steps": 400, "rate": 0.01}}
    parse_training(config).run(tmp_path / "policy")
    assert mean_score(make_agent(str(tmp_path / "policy"), trust=0, jitter=0), 4) > mean_score(BestOfN(), 64)
    with pytest.raises(SotoError, match="another version of the world"):
        make_agent(str(tmp_path / "policy")).search(Simulator(toy_world(24)), PROMPTS)


def test_interrupted_training_resumes_to_the_same_network(toy_yaml, tmp_path, monkeypatch):
    rounds = [{"tasks": 8, "budget": 6}, {"tasks": 8, "budget": 400, "settings": {"children": 3, "width": 1}}]
    config = parse_training(SMALL | {"world": str(toy_yaml), "prompts": PROMPTS, "rounds": rounds})
    config.run(tmp_path / "straight")

    def interrupt(done, total, note):
        if note == "searching for fit 2":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        config.run(tmp_path / "resumed", interrupt)
    with pytest.raises(SotoError, match="seed 0, not 1"):
        config.model_copy(update={"seed": 1}).run(tmp_path / "resumed")
    names, record = [], training.record
    monkeypatch.setattr(training, "record", lambda *args: (names.append(args[-1]), record(*args)))
    config.run(tmp_path / "resumed")
    assert names == ["round-1-task-4"]
    straight, resumed = ((tmp_path / name / "policy.safetensors").read_bytes() for name in ("straight", "resumed"))
    assert straight == resumed


def test_training_again_fits_new_recordings_and_otherwise_changes_nothing(tmp_path):
    agent, simulator, out = BestOfN(samples=5, record=str(tmp_path / "nodes")), Simulator(toy_world()), tmp_path / "out"
    config = parse_training(SMALL | {"recordings": [str(tmp_path / "nodes")]})
    agent.search(simulator, PROMPTS, 99)
    first = config.run(out)
    assert first["nodes"] == 20 and config.run(out) == first
    agent.search(simulator, PROMPTS, 99, seed=1)
    assert config.run(out)["nodes"] == 40
    (out / "policy.safetensors").unlink()
    config.run(out)
    assert (out / "policy.safetensors").exists()


def test_a_world_without_a_shipped_network_says_how_to_train_one():
    with pytest.raises(SotoError, match="soto train --config value"):
        Learned().search(Simulator(toy_world()), PROMPTS)


def test_a_recording_and_a_value_network_of_format_1_open():
    source, nodes = read_recordings([STORED / "recording-v1"])
    assert (source.world.name, nodes.tokens.shape, len(nodes.prompts)) == ("toy", (16, 8), 4)
    (answer,) = make_agent(str(STORED / "value-v1")).search(Simulator(toy_world()), PROMPTS[:1], 400)
    assert len(answer.tokens) == 8
    assert len(answer.trace) > 1
