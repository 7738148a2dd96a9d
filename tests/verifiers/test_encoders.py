"""The verifiers made of CLIP-like encoders, each loaded from a tiny folder as a user would load it."""

import os
import shutil
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy_world import ToyWorld, toy_world
from verifiers.tiny_encoders import BUILDERS, TINY, aesthetic_head, randomize, write_json, write_letter_tokenizer

from soto_agents import make_agent
from soto_env import Simulator, SotoError, Task, World
from soto_env.models.checkpoint import empty_weights
from soto_env.models.loading import count_flops
from soto_env.verifiers import dreamsim, hpsv2, load_verifier
from soto_env.verifiers.backbones.open_clip_models import OpenClip
from soto_env.verifiers.backbones.preprocess import CLIP_MEAN, CLIP_STD, IMAGENET_MEAN, IMAGENET_STD

PROMPTS = ["a red car", "two dogs", "a red car", "a cat left of a kite", ""]
PIXELS = np.random.default_rng(0).integers(256, size=(5, 5, 7, 3), dtype=np.uint8).repeat(9, 1).repeat(9, 2)
PHOTOS = [Image.fromarray(pixels) for pixels in PIXELS]
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255

each = pytest.mark.parametrize("name", BUILDERS)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def verifier(spec):
    return cache(lambda name: load_verifier(spec(name)))


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Row b has photo b + 1 as its reference."""
    folder = tmp_path_factory.mktemp("references")
    for row in range(5):
        PHOTOS[(row + 1) % 5].save(folder / f"{row}.png")
    return [Task(prompt, reference=folder / f"{row}.png") for row, prompt in enumerate(PROMPTS)]


@pytest.fixture
def copy(spec, tmp_path):
    """Return a copy of a verifier's folder to damage, and its spec."""

    def make(name):
        folder = Path(shutil.copytree(spec(name)["model"], tmp_path / "copy"))
        return folder, spec(name) | {"model": str(folder)}

    return make


def assert_close(scores, expected, tolerance=2e-3):
    assert expected.std() > 5 * tolerance, "the rows are too alike to tell right from wrong"
    torch.testing.assert_close(scores, expected, atol=tolerance, rtol=0)


@torch.no_grad()
def open_clip_embeddings(folder, images=None):
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    pixels = torch.stack([transform(photo) for photo in PHOTOS]) if images is None else images
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(PROMPTS)
    return model.eval().encode_image(pixels, normalize=True), model.encode_text(tokens, normalize=True)


def processed(folder):
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil")(PHOTOS, return_tensors="pt")


@torch.no_grad()
def transformers_output(folder, pixels):
    from transformers import AutoModel, AutoTokenizer

    text = AutoTokenizer.from_pretrained(folder)(PROMPTS, padding="max_length", return_tensors="pt")
    return AutoModel.from_pretrained(folder)(**text, **pixels)


def test_clip_is_clipscore(spec, copy, verifier, tasks):
    image, text = open_clip_embeddings(spec("clip")["model"])
    cosines = (image * text).sum(1)
    assert_close(verifier("clip").score(IMAGES, tasks), 2.5 * cosines.clamp(min=0))
    assert_close(load_verifier(spec("clip")["model"]).score(IMAGES, tasks), cosines)
    folder, opposite = copy("clip")
    state = load_file(Path(spec("clip")["model"]) / "open_clip_model.safetensors")
    save_file(state | {"visual.proj": -state["visual.proj"]}, folder / "open_clip_model.safetensors")
    assert_close(load_verifier(str(folder)).score(IMAGES, tasks), -cosines)
    assert load_verifier(opposite).score(IMAGES, tasks).tolist() == pytest.approx(
        2.5 * (-cosines).clamp(min=0), abs=2e-3
    )


def test_siglip_matches_open_clip(spec, verifier, tasks):
    image, text = open_clip_embeddings(spec("siglip-open-clip")["model"])
    assert_close(verifier("siglip-open-clip").score(IMAGES, tasks), (image * text).sum(1))


def test_siglip_matches_transformers(spec, verifier, tasks):
    folder = spec("siglip-transformers")["model"]
    output = transformers_output(folder, processed(folder))
    assert_close(
        verifier("siglip-transformers").score(IMAGES, tasks), (output.image_embeds * output.text_embeds).sum(1)
    )


def test_pickscore_is_the_models_logit(spec, verifier, tasks):
    from transformers import CLIPImageProcessorPil

    output = transformers_output(spec("pickscore")["model"], CLIPImageProcessorPil()(PHOTOS, return_tensors="pt"))
    assert_close(verifier("pickscore").score(IMAGES, tasks), output.logits_per_image.diagonal(), 0.05)


def test_hpsv2_pads_the_whole_image(copy, verifier, tasks):
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms import functional as tv

    folder, _ = copy("hpsv2")
    (folder / hpsv2.FILE).rename(folder / "open_clip_pytorch_model.bin")
    padded = tv.pad(tv.resize(IMAGES, [23, 32], InterpolationMode.BICUBIC), [0, 4, 0, 5])
    image, text = open_clip_embeddings(folder, tv.normalize(padded, CLIP_MEAN, CLIP_STD))
    assert_close(verifier("hpsv2").score(IMAGES, tasks), (image * text).sum(1), 1e-5)


def test_aesthetic_equals_its_five_layers(spec, verifier, tasks):
    image, _ = open_clip_embeddings(spec("aesthetic")["model"])
    assert_close(verifier("aesthetic").score(IMAGES, tasks), aesthetic_head()(image)[:, 0].detach(), 5e-4)


def test_dino_matches_transformers(spec, verifier, tasks):
    from transformers import AutoModel

    folder = spec("dino")["model"]
    features = AutoModel.from_pretrained(folder)(**processed(folder)).pooler_output.detach()
    assert_close(verifier("dino").score(IMAGES, tasks), F.cosine_similarity(features, features.roll(-1, 0)), 2e-4)


def dreamsim_tower(tower, weights, adapter, images):
    """One tower, written out, with its adapter beside the weights instead of merged into them."""

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, [128], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-5 if tower else 1e-6)

    mean, std = torch.tensor((CLIP_MEAN, CLIP_STD) if tower else (IMAGENET_MEAN, IMAGENET_STD))[..., None, None]
    x = F.conv2d((images - mean) / std, weights["patch_embed.proj.weight"], weights["patch_embed.proj.bias"], 16)
    x = torch.cat([weights["cls_token"].expand(len(x), 1, 128), x.flatten(2).mT], 1) + weights["pos_embed"]
    x = norm("pos_drop", x) if tower else x
    for block in "blocks.0", "blocks.1":
        down, up = (
            adapter[f"base_model.model.extractor_list.{tower}.model.{block}.attn.qkv.lora_{p}.weight"] for p in "AB"
        )
        y = norm(f"{block}.norm1", x)
        qkv = (linear(f"{block}.attn.qkv", y) + 8 / 4 * y @ down.T @ up.T).unflatten(2, (3, 2, 64))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + linear(f"{block}.attn.proj", attended.transpose(1, 2).flatten(2))
        y = linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", x))
        x = x + linear(f"{block}.mlp.fc2", y * (1.702 * y).sigmoid() if tower == 1 else F.gelu(y))
    return norm("norm", x)[:, 0] @ weights["proj"] if tower else x[:, 0]


def test_dreamsim_matches_its_towers_written_out(spec, verifier):
    folder = Path(spec("dreamsim")["model"])
    files = "clip_vitb16_pretrain.pth.tar", "open_clip_vitb16_pretrain.pth.tar"
    towers = [load_file(folder / "model.safetensors"), *(torch.load(folder / file)["state_dict"] for file in files)]
    adapter = load_file(folder / "ensemble_lora/adapter_model.safetensors")
    images = IMAGES[..., :32, :32]
    features = torch.cat([dreamsim_tower(tower, weights, adapter, images) for tower, weights in enumerate(towers)], 1)
    expected = F.normalize(features - features.mean(1, keepdim=True))
    assert_close(verifier("dreamsim").encoder(images), expected, 2e-6)


@each
def test_a_score_does_not_depend_on_the_batch(name, spec, verifier, tasks):
    together = verifier(name).score(IMAGES, tasks)
    fresh = load_verifier(spec(name))
    alone = torch.cat([fresh.score(IMAGES[row, None], [tasks[row]]) for row in range(5)])
    assert together.dtype == torch.float32 and not together.requires_grad
    torch.testing.assert_close(alone, together, atol=1e-4, rtol=1e-5)


@each
def test_uint8_images_and_a_callers_autocast_change_nothing(name, verifier, tasks):
    expected = verifier(name).score(IMAGES, tasks)
    assert torch.equal(verifier(name).score(torch.from_numpy(PIXELS).permute(0, 3, 1, 2), tasks), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(verifier(name).score(IMAGES, tasks), expected)


@each
@pytest.mark.parametrize(
    ("images", "message"),
    [
        (255 * IMAGES, "from 0 to 255"),
        (2 * IMAGES - 1, "from -1 to 1"),
        (IMAGES.permute(0, 2, 3, 1), "permute"),
        (IMAGES[0], r"got \[3, 45, 63\]"),
        ((255 * IMAGES).long(), "int64"),
        (IMAGES[:1], "got 5 for 1 images"),
        (PHOTOS, "got list"),
    ],
)
def test_images_in_another_form_are_refused(name, verifier, tasks, images, message):
    with pytest.raises(SotoError, match=message):
        verifier(name).score(images, tasks)


class OneDevice(TorchDispatchMode):
    """Fails where a GPU would, as the meta device accepts CPU tensors in places."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim}
        assert len(devices) < 2, f"{func} mixes devices"
        if func is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return False  # transformers asks whether a prompt has no padding.
        return func(*args, **kwargs or {})


@each
def test_nothing_stays_on_the_cpu(name, spec, tasks):
    verifier = load_verifier(spec(name), "meta", torch.bfloat16)
    with OneDevice():
        scores = verifier.score(IMAGES.to("meta"), tasks)
    assert (scores.device.type, scores.dtype, scores.shape) == ("meta", torch.float32, (5,))


@each
def test_loading_leaves_the_global_generator_alone_and_bfloat16_is_close(name, spec, verifier, tasks):
    expected = verifier(name).score(IMAGES, tasks)
    before = torch.get_rng_state()
    scores = load_verifier(spec(name), "cpu", torch.bfloat16).score(IMAGES, tasks)
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(scores, expected, atol=1.5 if name == "pickscore" else 0.04, rtol=0)


@each
def test_it_steers_a_whole_search(name, spec, verifier, tasks, monkeypatch):
    monkeypatch.setattr(ToyWorld, "load_verifier", World.load_verifier)
    monkeypatch.setattr("toy_world.ToyDetokenizer.flops", lambda *_: 100 * verifier(name).flops)
    simulator = Simulator(toy_world(), verifier=spec(name))
    answers = make_agent("beam").search(simulator, tasks[:2], budget=24)
    images = simulator.draw(tasks[:2], [answer.seed for answer in answers], [answer.tokens for answer in answers])
    expected = verifier(name).score(images, tasks[:2]).tolist()
    assert [answer.score for answer in answers] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["clip", "siglip-open-clip", "siglip-transformers", "pickscore", "hpsv2"])
def test_long_prompts_are_cut_and_the_user_is_told_once(name, spec, capfd):
    verifier = load_verifier(spec(name))
    verifier.score(IMAGES[:1], [Task("a car")])
    assert "cuts" not in capfd.readouterr().err
    long = "a red car " * 30
    scores = [verifier.score(IMAGES, [Task(long + end)] * 5) for end in ("by day", "at night")]
    assert torch.equal(*scores)
    (notice,) = capfd.readouterr().err.splitlines()
    assert "reads only the first" in notice


@pytest.mark.parametrize("name", ["dino", "dreamsim"])
def test_references(name, verifier, tmp_path):
    task = Task("", reference=tmp_path / "reference.png")
    with pytest.raises(SotoError, match="needs a reference image"):
        verifier(name).check(Task("a car"))
    with pytest.raises(SotoError, match="is not a file"):
        verifier(name).check(task)
    for row in range(2):  # The second round overwrites the file.
        PHOTOS[row].save(task.reference)
        os.utime(task.reference, (row, row))
        scores = verifier(name).score(IMAGES, [task] * 5)
        assert scores.argmax() == row and scores[row] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "file", "tensor"),
    [
        ("clip", "open_clip_model.safetensors", "visual.proj"),
        ("pickscore", "model.safetensors", "text_projection.weight"),
        ("dino", "model.safetensors", "layernorm.bias"),
        ("dreamsim", dreamsim.ADAPTER[0], "base_model.model.extractor_list.2.model.blocks.1.attn.qkv.lora_B.weight"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "left over", "reshaped", "cut short"])
def test_damaged_weights_are_refused(name, file, tensor, fault, copy):
    folder, spec = copy(name)
    state = {key: value.clone() for key, value in load_file(folder / file).items()}
    if fault == "missing":
        del state[tensor]
    elif fault == "left over":
        state[tensor := "extra.weight"] = torch.zeros(1)
    elif fault == "reshaped":
        state[tensor] = state[tensor][:3]
    save_file(state, folder / file, {"format": "pt"})
    if fault == "cut short":
        os.truncate(folder / file, 1000)
    with pytest.raises(SotoError, match=str(folder) if fault == "cut short" else tensor):
        load_verifier(spec)


def test_a_pickle_with_objects_is_refused(copy):
    folder, spec = copy("hpsv2")
    torch.save({"state_dict": partial(print, "ran")}, folder / hpsv2.FILE)
    with pytest.raises(SotoError, match="more than tensors"):
        load_verifier(spec)


def test_models_of_another_kind_are_refused(spec, copy):
    with pytest.raises(SotoError, match="not a dual encoder"):
        load_verifier({"name": spec("dino")["model"], "tokenizer": spec("pickscore")["model"]})
    with pytest.raises(SotoError, match="Cannot load"):
        load_verifier({"name": "dino", "model": spec("siglip-transformers")["model"]})
    folder, lanczos = copy("dino")
    write_json(folder / "preprocessor_config.json", {"image_processor_type": "BitImageProcessor", "resample": 1})
    with pytest.raises(SotoError, match="bilinear or bicubic"):
        load_verifier(lanczos)


def test_a_text_tower_from_transformers_loads_unless_it_brings_code(tmp_path):
    import open_clip

    bert = TINY | {"model_type": "bert", "vocab_size": 54}
    write_json(tmp_path / "config.json", bert)
    write_letter_tokenizer(tmp_path)
    text = {"hf_model_name": str(tmp_path), "hf_tokenizer_name": "some/tokenizer", "hf_pooler_type": "mean_pooler"}
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}
    settings = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text | {"hf_model_pretrained": False}}
    save_file(randomize(open_clip.CustomTextCLIP(**settings)).state_dict(), tmp_path / "open_clip_model.safetensors")
    write_json(tmp_path / "open_clip_config.json", {"model_cfg": settings | {"text_cfg": text}})
    image, text = open_clip_embeddings(tmp_path)
    assert_close(load_verifier(str(tmp_path)).score(IMAGES, list(map(Task, PROMPTS))), (image * text).sum(1))
    write_json(tmp_path / "config.json", bert | {"auto_map": {"AutoConfig": "own.Config"}})
    with pytest.raises(SotoError, match="its own code"):
        load_verifier(str(tmp_path))


def test_open_clip_tags_bring_their_activation(monkeypatch):
    monkeypatch.setattr("soto_env.hub.fetch_file", lambda repo, file: Path(repo))
    openai, laion = (OpenClip.from_tag("ViT-B-32", tag) for tag in ("openai", "laion2b_s34b_b79k"))
    assert openai.weights == Path("timm/vit_base_patch32_clip_224.openai")
    assert openai.model_cfg["quick_gelu"] and not laion.model_cfg["quick_gelu"]
    with pytest.raises(SotoError, match=r"Its tags: .*openai"):
        load_verifier("clip:model=ViT-B-32,pretrained=opnai")


# The figures are those of open_clip's docs/model_profile.csv.
@pytest.mark.parametrize(
    ("architecture", "millions", "image_gigaflops"),
    [
        ("ViT-B-16", 149.62, 35.13),
        ("ViT-L-14", 427.62, 162.03),
        (hpsv2.ARCHITECTURE, 986.11, 334.59),
        ("ViT-B-16-SigLIP", 203.16, 35.42),
    ],
)
def test_full_sizes_have_the_published_parameters_and_flops(architecture, millions, image_gigaflops):
    import open_clip

    with empty_weights():
        model = OpenClip(open_clip.get_model_config(architecture), {}, Path()).build()
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.005)
    assert count_flops(model.visual, torch.empty(1, 3, 224, 224)) / 1e9 == pytest.approx(image_gigaflops, rel=1e-3)


def test_full_sizes_in_transformers():
    from transformers import CLIPConfig, CLIPModel, Dinov2Config, Dinov2Model

    text = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    vision = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
    with empty_weights():
        pick = CLIPModel(CLIPConfig(text_config=text, vision_config=vision | {"patch_size": 14}, projection_dim=1024))
        dino = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14))
    assert pick.num_parameters() / 1e6 == pytest.approx(986.11, abs=0.005)
    assert dino.num_parameters() / 1e6 == pytest.approx(22.1, abs=0.05)
    assert count_flops(pick.vision_model, torch.empty(1, 3, 224, 224)) / 1e9 == pytest.approx(334.59, rel=1e-3)


def test_dreamsims_towers_take_their_full_size_from_the_file(monkeypatch):
    import timm

    with empty_weights():
        released = timm.create_model("vit_base_patch16_224", num_classes=0)
    blank = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in released.state_dict().items()}
    monkeypatch.setattr("soto_env.hub.read_tensors", lambda path: blank)
    tower = dreamsim._load_vit(Path(), None)
    assert sum(parameter.numel() for parameter in tower.parameters()) / 1e6 == pytest.approx(85.8, abs=0.005)
    assert tower.blocks[0].attn.num_heads == 12 and tower.patch_embed.img_size == (224, 224)
