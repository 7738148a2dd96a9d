"""`soto check` passes sound models and fails broken ones."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_worlds import Brightness
from torch.nn.functional import avg_pool2d, cross_entropy, interpolate

from soto_agents.cli import main
from soto_env import World, WorldConfig, load_world
from soto_env.images import read_image
from soto_env.models.flexar import load_flexar, save_flexar
from soto_env.reporting.checks import Checker
from soto_env.worlds import registry
from soto_env.worlds.flexar import FlexARWorld

pytestmark = pytest.mark.usefixtures("offline")

PUBLISHED = {"prompt": "207", "tokens": [3, 141, 59, 265, 358, 97, 93, 238]}


def statuses(world, verifier, **keywords):
    return {finding.name: finding.status for finding in Checker(world, verifier, **keywords).run()}


def edit_tensors(path, part, edit):
    tensors = {name: edit(tensor) if part in name else tensor for name, tensor in load_file(path).items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


class Pixels:
    """A tokenizer that needs no training: a token is one channel of one pixel of a 16 x 16 picture."""

    vocab_size, max_length, noise_shape = 16, 768, (0,)

    def __init__(self, scale):
        self.scale = scale

    def encode(self, images):
        return (images.flatten(1) * 15).round().long()

    def decode(self, tokens, lengths, noise, noise_index, quality):
        return tokens.view(-1, 3, 16, 16) / 15 * self.scale


class PixelWorld(World):
    def load_detokenizer(self):
        return Pixels(self.config.options["scale"])


class Closeness:
    flops = 0.0

    def __init__(self, sign=1):
        self.sign = sign

    def score(self, images, tasks):
        references = torch.stack([read_image(task.reference) for task in tasks])
        return -self.sign * avg_pool2d(images - interpolate(references, images.shape[-2:]), 4).square().mean((1, 2, 3))


@pytest.mark.parametrize(("scale", "status"), [(1, "pass"), (0.5, "fail"), (0, "fail"), (torch.nan, "fail")])
def test_the_round_trip(scale, status):
    world = PixelWorld(WorldConfig(options={"scale": scale}))
    assert statuses(world, "likelihood", prior="uniform")["round trip of shapes"] == status


def test_each_member_of_an_ensemble_is_judged_apart():
    members = [Closeness(), Closeness(-1), Closeness(0), Closeness(torch.nan), Brightness(), "likelihood"]
    found = statuses(PixelWorld(WorldConfig(options={"scale": 1})), members, prior="uniform")
    assert [found[f"verifier {n} on shapes"] for n in range(1, 7)] == ["pass", "fail", "fail", "fail", "fail", "skip"]


@pytest.fixture(scope="module")
def taught(downloads, tmp_path_factory):
    """A world whose prior has learnt the published tokens by heart."""
    root = tmp_path_factory.mktemp("taught")
    shutil.copytree(downloads / "c2i", root / "prior")
    model, tokens = load_flexar(root / "prior").requires_grad_(), torch.tensor([PUBLISHED["tokens"]])
    for _ in range(30):
        inputs = model.inputs(model.embedding(tokens[:, :-1]), torch.tensor([207]))
        loss = cross_entropy(model.head(model.hidden(inputs))[0], tokens[0])
        for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True):
            weight.data -= 0.5 * gradient
    save_flexar(model, root / "trained")
    shutil.move(root / "trained" / "model.safetensors", root / "prior" / "model.safetensors")
    options = {"prior": "prior", "tokenizer": str(downloads / "flextok")}
    values = {"base": "flexar-c2i", "options": options, "published": PUBLISHED, "prompts": ["1", "2"]}
    (root / "world.yaml").write_text(yaml.safe_dump(values | {"quality": {"steps": 1}, "env": {"schedule": [2]}}))
    return root


def test_the_command_reports_each_check_and_exits_1(taught, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--world", str(taught), "--verifier", "likelihood", "--out", str(tmp_path), "--json"])
    report = json.loads(capsys.readouterr().out)
    found = {check["name"]: check["status"] for check in report["checks"]}
    # The tokenizer's weights are random.
    assert (report["passed"], found["round trip of samples"], found["published tokens"]) == (False, "fail", "pass")
    assert Image.open(tmp_path / "check.png").size == (4 * 256, 2 * 256)


@pytest.mark.parametrize(
    ("part", "edit"), [("head.linear", lambda t: t.roll(1, 0)), ("post_trunk_norm", torch.zeros_like)]
)
def test_a_prior_that_loads_but_is_wrong_fails(taught, tmp_path, part, edit):
    broken = shutil.copytree(taught, tmp_path / "broken")
    edit_tensors(broken / "prior" / "model.safetensors", part, edit)
    assert statuses(load_world(broken, "cpu"), "likelihood")["published tokens"] == "fail"


class Twin(FlexARWorld):
    """Stands in for the authors' packages."""


class OtherTwin(FlexARWorld):
    def load_detokenizer(self):
        tokenizer = super().load_detokenizer()
        tokenizer.codec.scale *= -1
        return tokenizer

    def build_prior(self):
        prior = super().build_prior()
        prior.model.head.weight *= 2
        return prior


@pytest.mark.parametrize(("twin", "status"), [(Twin, "pass"), (OtherTwin, "fail")])
def test_the_two_backends_are_compared(taught, monkeypatch, twin, status):
    monkeypatch.setattr(registry, "_build", lambda _, text, device: twin(WorldConfig.model_validate_json(text), device))
    found = statuses(FlexARWorld(registry.read_world_config(taught)), "likelihood")
    assert (found["upstream decoder"], found["upstream prior"]) == (status, status)


def refusal(soto, world, *flags):
    status, _, error = soto("check", "--world", str(world), "--verifier", "likelihood", *flags)
    assert status == 2
    return Path(re.search(r"shapes to (.+), for a bug report", error)[1]).read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "tensor"),
    [
        ("flexar/config.yaml", "is_causal: true", "is_causal: false", "head.linear.weight F32 [512, 16]"),
        ("flexar/config.yaml", "num_blocks: 1", "num_blocks: 2", "head.linear.weight F32 [512, 16]"),
        ("flexar/config.yaml", "owner/flextok", "owner/gridtok", "dec_from_latents.proj.weight F32"),
        ("flextok/config.json", "FlexTransformer", "OtherTransformer", "dec_from_latents.proj.weight F32"),
        ("janus/config.json", '"intermediate_size": 48', '"intermediate_size": 40', "up_proj.weight F32 [48, 32]"),
        ("janus/config.json", '"num_key_value_heads": 2', '"num_key_value_heads": 1', "k_proj.weight F32 [32, 32]"),
    ],
)
def test_a_refused_checkpoint_is_described_for_a_bug_report(soto, downloads, tmp_path, file, old, new, tensor):
    path = shutil.copytree(downloads, tmp_path / "copy") / file
    path.write_text(path.read_text().replace(old, new))
    text = refusal(soto, tmp_path / "copy" / ("janus" if "janus" in file else "flexar"))
    assert path.read_text() in text and tensor in text


def test_a_refused_config_gets_its_shapes_from_the_hub_without_the_weights(soto, downloads, tmp_path, monkeypatch):
    folder = tmp_path / "models--owner--prior" / "snapshots" / "abc"
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text("model: {}")
    assert "could not be read: Offline" in refusal(soto, folder, "--out", "new")

    def headers(name, revision):
        tensors = {f"{name}@{revision}": SimpleNamespace(dtype="F32", shape=[2, 3])}
        return SimpleNamespace(files_metadata={"model.safetensors": SimpleNamespace(tensors=tensors)})

    monkeypatch.setattr("huggingface_hub.get_safetensors_metadata", headers)
    assert "owner/prior@abc F32 [2, 3]" in refusal(soto, folder, "--out", "new")
    assert len(list((tmp_path / "new").iterdir())) == 2
