"""Fingerprints of weights."""

import torch

from soto_agents.run_config import EvalConfig
from soto_env import load_world
from soto_env.evaluation.provenance import fingerprints
from soto_env.evaluation.run_writer import changed_model


def test_a_janus_world_is_evaluated_and_resumes_after_more_of_it_has_loaded(downloads, tmp_path):
    settings = {"world": str(downloads / "janus"), "verifier": "likelihood", "device": "cpu", "prompts": ["a red car"]}
    config = EvalConfig.parse(settings | {"agent": "direct", "budget": 1, "env": {"schedule": [4, 9]}})
    models = config.run(tmp_path).manifest.models
    assert any("language_model" in name for name in models)
    assert not any("vision_model" in name for name in models)

    load_world(config.world, "cpu").detokenizer.encode(torch.zeros(1, 3, 6, 6))
    assert config.run(tmp_path).summary().prompts == 1


def test_a_change_in_the_loaded_part_of_a_network_is_seen():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta")).requires_grad_(False)
    before = fingerprints({"prior": network})
    network[0].weight += 1
    assert changed_model(before, fingerprints({"prior": network})) == "prior.0"
