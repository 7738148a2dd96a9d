import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from toy_world import PROMPTS, toy_world

from soto_agents import Beam
from soto_env import Simulator, SotoError, Task
from soto_env.images import read_image
from soto_env.models.checkpoint import empty_weights
from soto_env.verifiers import cycle_reward, image_reward, load_verifier
from soto_env.verifiers.backbones import blip

GOLDEN = Path(__file__).parents[1] / "golden" / "imagereward-tiny"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
TASKS = [Task(prompt) for prompt in EXPECTED["prompts"]]
FILES = {"image-reward": "ImageReward.pt", "cycle-reward": "CycleReward-Combo.pth"}


def release(folder, name, edit=lambda state: None):
    """Write the golden weights as their authors release them: one pickled float32 state dict."""
    last = "mlp.layers.8" if name == "cycle-reward" else "mlp.layers.7"
    state = {
        key.replace("mlp.layers.7", last): tensor.float() if tensor.is_floating_point() else tensor
        for key, tensor in load_file(GOLDEN / "weights.safetensors").items()
    }
    edit(state)
    torch.save(state, folder / FILES[name])
    for file in ("config.json", "vocab.txt"):
        shutil.copy(GOLDEN / file, folder)
    return {"name": name, "model": str(folder)}


@pytest.fixture(params=FILES)
def spec(request, tmp_path):
    return release(tmp_path, request.param)


def golden(spec, image):
    key = spec["name"].replace("-", "_")
    return torch.tensor([case[key] for case in EXPECTED["cases"] if case["image"] == image])


def score_all_prompts(verifier, image):
    return verifier.score(read_image(GOLDEN / image).expand(len(TASKS), -1, -1, -1), TASKS)


def test_scores_match_the_authors_packages(spec):
    verifier = load_verifier(spec)
    for image, bound in {"a.png": 1e-4, "b.png": 5e-3, "c.png": 5e-3, "d.png": 5e-3}.items():
        torch.testing.assert_close(score_all_prompts(verifier, image), golden(spec, image), atol=bound, rtol=0)


def test_bfloat16_keeps_a_float32_head(spec):
    verifier = load_verifier(spec, dtype=torch.bfloat16)
    assert (verifier.network.vision.dtype, verifier.network.head[0].weight.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(score_all_prompts(verifier, "b.png"), golden(spec, "b.png"), atol=0.3, rtol=0)


@pytest.mark.parametrize("model", [GOLDEN, GOLDEN / "weights.safetensors"])
def test_safetensors_load_from_a_folder_or_by_path(model):
    spec = {"name": "image-reward", "model": str(model)}
    torch.testing.assert_close(
        score_all_prompts(load_verifier(spec), "a.png"), golden(spec, "a.png"), atol=1e-4, rtol=0
    )


def test_a_score_does_not_depend_on_its_batch(spec):
    images = torch.rand(len(TASKS), 3, 40, 56, generator=torch.Generator().manual_seed(0))
    verifier = load_verifier(spec)
    alone = torch.cat([verifier.score(image[None], [task]) for image, task in zip(images, TASKS, strict=True)])
    torch.testing.assert_close(load_verifier(spec).score(images, TASKS), alone, atol=1e-4, rtol=0)


def test_a_cut_prompt_is_reported_once(spec, capsys):
    verifier, images = load_verifier(spec), torch.zeros(1, 3, 8, 8)
    verifier.score(images, TASKS[:1])
    assert "cuts" not in capsys.readouterr().err
    verifier.score(images, TASKS[4:])
    verifier.score(images, [Task("cat " * 200)])
    limit = 35 if spec["name"] == "image-reward" else 128
    assert capsys.readouterr().err.count(f"{spec['name']} reads only the first {limit} tokens") == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("blip.visual_encoder.norm.bias"), "post_layernorm.bias is missing"),
        (lambda state: state.update({"blip.extra": torch.zeros(1)}), "blip.extra is left over"),
        (lambda state: state.update({"mlp.layers.0.bias": torch.zeros(3)}), r"0.bias has shape \[3\]"),
        (lambda state: state.update({"note": Path("not a tensor")}), "holds more than tensors"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, edit, message):
    with pytest.raises(SotoError, match=message):
        load_verifier(release(tmp_path, "image-reward", edit))


def test_one_reward_does_not_load_the_weights_of_the_other():
    with pytest.raises(SotoError, match=r"8\.weight is missing"):
        load_verifier({"name": "cycle-reward", "model": str(GOLDEN)})


@pytest.mark.parametrize("head", [image_reward.head, cycle_reward.head])
def test_the_full_size_is_the_published_one(head):
    with empty_weights():
        network = blip.BlipNetwork(head, {})
    unused_projections = (1024 + 1) * 256 + (768 + 1) * 256
    assert sum(parameter.numel() for parameter in network.parameters()) + unused_projections == 446_665_953
    vision, text = network.vision.config, network.text.config
    assert (vision.num_attention_heads, vision.layer_norm_eps, text.num_attention_heads) == (16, 1e-6, 12)


def test_nothing_is_left_on_the_cpu(spec):
    scores = load_verifier(spec, "meta", torch.bfloat16).score(torch.empty(2, 3, 32, 32, device="meta"), TASKS[:2])
    assert (scores.device.type, scores.shape, scores.dtype) == ("meta", (2,), torch.float32)


def test_it_runs_a_search(spec):
    simulator = Simulator(toy_world(max_length=4), verifier=spec)
    (answer,) = Beam().search(simulator, PROMPTS[:1], budget=8)
    image = simulator.draw([answer.task], [answer.seed], [answer.tokens])
    assert answer.score == pytest.approx(load_verifier(spec).score(image, [answer.task]).item(), abs=1e-4)
    assert 1 < answer.spent <= 8


@pytest.mark.hub
def test_berts_own_vocabulary_is_the_default(tmp_path):
    release(tmp_path, "image-reward")
    (tmp_path / "vocab.txt").unlink()
    _, tokenizer = blip.load_blip(tmp_path / "ImageReward.pt", image_reward.head, torch.device("cpu"), torch.float32)
    assert tokenizer("A Café").input_ids == [101, 1037, 7668, 102]
