"""Tiny random models in their released file layouts. Each builder fills a folder and returns a verifier's spec."""

import json
import string

import torch
from safetensors.torch import save_file
from torch import nn

from soto_env.verifiers import aesthetic, dreamsim, hpsv2

LETTERS = string.ascii_lowercase
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def randomize(module, seed=0):
    """Fill every tensor, so that a bias or norm that is loaded wrongly changes the result."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        values = torch.randn(parameter.shape, generator=generator) * 0.1
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = values + (4.5 if name == "logit_scale" else is_gain)
    return module.eval()


def write_json(path, values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values))


def write_open_clip(folder, **changes):
    import open_clip

    settings = {
        "embed_dim": 8,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 16, "head_width": 8, "patch_size": 8},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 2},
    } | changes
    write_json(folder / "open_clip_config.json", {"model_cfg": settings})
    return randomize(open_clip.CLIP(**settings))


def write_letter_tokenizer(folder, **config):
    """CLIP's tokenizer, with a token for each letter."""
    tokens = [*LETTERS, *(f"{letter}</w>" for letter in LETTERS), "<|startoftext|>", "<|endoftext|>"]
    write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\n")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "CLIPTokenizer", "model_max_length": 24} | config)


def clip(folder):
    save_file(write_open_clip(folder).state_dict(), folder / "open_clip_model.safetensors")
    return {"name": "clip", "model": str(folder)}


def siglip_in_open_clip(folder):
    import open_clip

    text = {"context_length": 24, "vocab_size": 54, "width": 16, "heads": 2, "layers": 2, "no_causal_mask": True}
    text |= {"pool_type": "last", "hf_tokenizer_name": "some/tokenizer", "tokenizer_kwargs": {"clean": "canonicalize"}}
    vision = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "map", "timm_proj": "none"}
    settings = {"embed_dim": 64, "init_logit_bias": -10, "vision_cfg": vision, "text_cfg": text}
    recipe = {"mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "bicubic", "resize_mode": "squash"}
    config = {"model_cfg": settings | {"custom_text": True}, "preprocess_cfg": recipe}
    write_json(folder / "open_clip_config.json", config)
    write_json(folder / "config.json", {"model_type": "clip"})
    torch.save(randomize(open_clip.CustomTextCLIP(**settings)).state_dict(), folder / "open_clip_pytorch_model.bin")
    write_letter_tokenizer(folder)
    return {"name": "siglip", "model": str(folder)}


def siglip_in_transformers(folder):
    from transformers import SiglipConfig, SiglipModel

    text = TINY | {"vocab_size": 54, "max_position_embeddings": 24, "bos_token_id": 52, "eos_token_id": 53}
    config = SiglipConfig(text_config=text, vision_config=TINY | {"image_size": 32, "patch_size": 8})
    randomize(SiglipModel(config)).save_pretrained(folder)
    processor = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}
    write_json(folder / "preprocessor_config.json", processor)
    write_letter_tokenizer(folder, model_input_names=["input_ids"])
    return {"name": "siglip", "model": str(folder)}


def pickscore(folder):
    from transformers import CLIPConfig, CLIPModel

    text = TINY | {"vocab_size": 54, "max_position_embeddings": 24, "bos_token_id": 52, "eos_token_id": 53}
    model = randomize(
        CLIPModel(CLIPConfig(text_config=text, vision_config=TINY | {"patch_size": 56}, projection_dim=8))
    )
    model.config.save_pretrained(folder)
    # Files written by transformers 4.2x also hold these buffers.
    positions = {
        f"{name}_model.embeddings.position_ids": torch.arange(n)[None] for name, n in [("text", 24), ("vision", 17)]
    }
    save_file(model.state_dict() | positions, folder / "model.safetensors", {"format": "pt"})
    write_letter_tokenizer(folder)
    return {"name": "pickscore", "model": str(folder)}


def hps(folder):
    torch.save({"state_dict": write_open_clip(folder, quick_gelu=False).half().state_dict()}, folder / hpsv2.FILE)
    return {"name": "hpsv2", "model": str(folder)}


def aesthetic_head():
    sizes = [(8, 1024), None, (1024, 128), None, (128, 64), None, (64, 16), (16, 1)]
    return randomize(nn.Sequential(*(nn.Linear(*size) if size else nn.Dropout() for size in sizes)))


def aesthetic_predictor(folder):
    torch.save(aesthetic_head().state_dict(prefix="layers."), folder / aesthetic.HEAD_FILE)
    return clip(folder) | {"name": "aesthetic", "head": str(folder)}


def dino(folder):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=56, patch_size=7)
    randomize(Dinov2Model(config)).save_pretrained(folder)
    processor = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 33}, "resample": 3}
    write_json(folder / "preprocessor_config.json", processor | {"crop_size": {"height": 28, "width": 28}})
    return {"name": "dino", "model": str(folder)}


def dreamsim_ensemble(folder):
    from timm.models.vision_transformer import VisionTransformer

    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator) * 0.1

    adapter = {}
    for tower, file in enumerate(["model.safetensors", *dreamsim.CLIP_FILES]):
        vit = VisionTransformer(img_size=32, patch_size=16, embed_dim=128, depth=2, num_heads=2, num_classes=0)
        state = randomize(vit, tower).state_dict()
        if tower:
            state |= {"pos_drop.weight": 1 + noise(128), "pos_drop.bias": noise(128), "proj": noise(128, 32)}
            torch.save({"state_dict": state}, folder / file)
        else:
            save_file(state, folder / file)
        for block in range(2):
            name = f"base_model.model.extractor_list.{tower}.model.blocks.{block}.attn.qkv"
            adapter |= {f"{name}.lora_A.weight": noise(4, 128), f"{name}.lora_B.weight": noise(384, 4)}
    write_json(folder / dreamsim.ADAPTER_CONFIG, {"r": 4, "lora_alpha": 8, "target_modules": ["qkv"]})
    save_file(adapter, folder / dreamsim.ADAPTER[0])
    return {"name": "dreamsim", "model": str(folder), "backbone": str(folder)}


BUILDERS = {
    "clip": clip,
    "siglip-open-clip": siglip_in_open_clip,
    "siglip-transformers": siglip_in_transformers,
    "pickscore": pickscore,
    "hpsv2": hps,
    "aesthetic": aesthetic_predictor,
    "dino": dino,
    "dreamsim": dreamsim_ensemble,
}
