import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy_world import PROMPTS, ToyVerifier, toy_world

from soto_agents import Beam, BestOfN, Direct, Learned, make_agent
from soto_agents.policy_files import Objective
from soto_agents.recorder import recording
from soto_agents.recordings import read_recordings
from soto_agents.training import parse_training, read_training
from soto_agents.value import training
from soto_agents.value.comparison import verdict
from soto_env import Simulator, SotoError, Task
from soto_env.evaluation.runner import draw_answers
from soto_env.verifiers import describe_verifier
from soto_env.worlds import registry

STORED = Path(__file__).parents[2] / "stored"
SMALL = {"method": "value", "network": {"width": 8, "depth": 1}, "fitting": {"steps": 3}, "comparison": {"budget": 4}}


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
    save_file(tensors, path, {"source": json.dumps(source | {"format_version": 3})})
    with pytest.raises(SotoError, match="format version is 3"):
        read_recordings([tmp_path])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SotoError, match=path.name):
        read_recordings([tmp_path])


def test_training_from_recordings_alone_loads_no_model(tmp_path, monkeypatch):
    Beam(record=str(tmp_path / "nodes")).search(Simulator(toy_world()), PROMPTS, 9)
    monkeypatch.setattr(registry, "_build", None)
    result = parse_training(SMALL | {"recordings": [str(tmp_path / "nodes")]}).run(tmp_path / "policy")
    assert "was not compared" in result["verdict"]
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
    names, recording = [], training.recording
    monkeypatch.setattr(training, "recording", lambda *args: names.append(args[3]) or recording(*args))
    config.run(tmp_path / "resumed")
    assert names == ["round-1-task-3", "round-1-task-6"]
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


def test_a_recording_and_a_critic_of_format_2_open():
    source, nodes = read_recordings([STORED / "recording-v2"])
    assert (source.objective.prior, nodes.text.shape, nodes.text_lengths.tolist()) == (
        "conditional",
        (4, 3, 64),
        [3, 3, 2, 3],
    )
    (answer,) = make_agent(str(STORED / "value-v2")).search(Simulator(toy_world()), PROMPTS[:1], 400)
    assert answer.tokens == (6, 16, 18, 16, 16, 2, 6, 8)


def test_a_recording_of_format_1_trains_alone_and_with_newer_files(tmp_path):
    nodes = shutil.copytree(STORED / "recording-v1", tmp_path / "nodes")
    config = parse_training(SMALL | {"recordings": [str(nodes)]})
    assert config.run(tmp_path / "out")["nodes"] == 16
    BestOfN(samples=2, record=str(nodes)).search(Simulator(toy_world()), PROMPTS, 99)
    assert config.run(tmp_path / "out")["nodes"] == 24
    (answer,) = make_agent(str(tmp_path / "out")).search(Simulator(toy_world()), PROMPTS[:1], 400)
    assert len(answer.trace) > 1


def test_a_network_of_format_1_refuses_another_verifier():
    with pytest.raises(SotoError, match='not "likelihood"'):
        make_agent(str(STORED / "value-v1")).search(Simulator(toy_world(), "likelihood"), PROMPTS, 400)


@pytest.mark.parametrize("budget", [2, 6, 16])
def test_the_shipped_critic_spends_its_budget(budget):
    (answer,) = Learned().search(Simulator("sprites"), ["a photo of a red car"], budget)
    assert 0.95 * budget < answer.spent <= budget


def test_spellings_and_precisions_of_a_verifier_are_one_objective():
    def difference(one, other):
        return Objective(verifier=one).difference(Objective(verifier=other))

    assert difference("clip", {"name": "clip", "precision": "float16"}) is None
    assert difference("2*clip:precision=float16 + siglip", describe_verifier([("clip", 2), "siglip"])) is None
    assert difference("ToyVerifier", describe_verifier(ToyVerifier())) is None
    assert all(difference("clip + siglip", other) for other in ("clip", "2*clip + siglip", "rank(clip + siglip)"))


def test_relabelling_scores_each_image_against_other_prompts(tmp_path):
    simulator = Simulator(toy_world())
    with recording(tmp_path, simulator, [*map(Task, PROMPTS)], relabel=3):
        answers = Direct().search(simulator, PROMPTS)
    _, nodes = read_recordings([tmp_path])
    for owner, (answer, image) in enumerate(zip(answers, draw_answers(simulator, answers), strict=True)):
        rows = (nodes.tokens == torch.tensor(answer.tokens)).all(1)
        assert sorted(nodes.owners[rows].tolist()) == [0, 1, 2, 3]
        assert nodes.relabelled[rows].equal(nodes.owners[rows] != owner)
        tasks = [Task(PROMPTS[other]) for other in nodes.owners[rows]]
        torch.testing.assert_close(nodes.scores[rows], ToyVerifier().score(image.expand(4, -1, -1, -1), tasks))


def test_training_holds_out_prompts_and_says_that_a_useless_critic_lost(toy_yaml, tmp_path):
    prompts = [f"prompt {number}" for number in range(16)]
    changes = {"world": str(toy_yaml), "prompts": prompts, "rounds": [{"tasks": 16, "budget": 2}]}
    result = parse_training(SMALL | changes | {"comparison": {"budget": 64}}).run(tmp_path / "out")
    assert result["scores"].keys() == {"learned", "best-of-n", "beam", "halving"}
    assert f"LOST to {max(result['scores'], key=result['scores'].get)}" in result["verdict"]
    assert "4 held-out prompts" in result["verdict"]
    seen = read_recordings([tmp_path / "out" / "recording"])[1].prompts.unique(dim=0)
    assert seen.equal(Simulator(toy_yaml).embed_prompts([p for i, p in enumerate(prompts) if i % 4]).unique(dim=0))


def test_a_verdict_claims_a_win_only_beyond_the_noise():
    rival = np.zeros(4)
    assert " beat beam" in (clear := verdict(np.array([1, 1.1, 0.9, 1]), rival, "beam", 4)) and "not" not in clear
    assert "did not clearly beat beam" in verdict(np.array([1, -1, 1, -0.9]), rival, "beam", 4)


def test_a_diverging_fit_is_named(tmp_path):
    config = SMALL | {"recordings": [str(STORED / "recording-v1")], "fitting": {"steps": 9, "rate": 1e30}}
    with pytest.raises(SotoError, match=r"diverged.*fitting\.rate"):
        parse_training(config).run(tmp_path / "out")


def test_a_config_holds_settings_for_each_world(tmp_path):
    path, worlds = tmp_path / "mine.yaml", "{flexar: {seed: 2, fitting: {steps: 4}}, flexar-3b: {seed: 3}}"
    path.write_text(f"method: value\nseed: 1\nfitting: {{batch: 2}}\nworlds: {worlds}")
    chosen, other = read_training(path, {"world": "flexar-3b", "fitting": {"rate": 5}}), read_training(path, {})
    assert (chosen.seed, chosen.fitting.model_dump(), other.seed) == (3, {"steps": 4, "batch": 2, "rate": 5}, 1)
