"""Similarity to a reference image under DreamSim's ensemble (Fu et al., 2023): three ViTs with LoRA adapters."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.checkpoint import check_shapes
from soto_env.models.loading import assign_weights, reading
from soto_env.verifiers.backbones.embedding import ImageEncoder, ReferenceOptions, ReferenceSimilarity
from soto_env.verifiers.backbones.preprocess import (
    CLIP_MEAN,
    CLIP_STD,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Preprocess,
    normalize,
)

RELEASE = (
    "https://github.com/ssundaram21/dreamsim/releases/download/v0.2.0-checkpoints/dreamsim_ensemble_checkpoint.zip"
)
BACKBONE = "timm/vit_base_patch16_224.dino"
CLIP_FILES = {"clip_vitb16_pretrain.pth.tar": "quick_gelu", "open_clip_vitb16_pretrain.pth.tar": "gelu"}
ADAPTER_CONFIG = "ensemble_lora/adapter_config.json"
ADAPTER = ("ensemble_lora/adapter_model.safetensors", "ensemble_lora/adapter_model.bin")
HEAD_WIDTH = 64


class Towers(nn.Module):
    """Embeds images in [0, 1] with DINO, OpenAI's CLIP and OpenCLIP side by side."""

    def __init__(self, dino: nn.Module, clips: list[nn.Module]) -> None:
        super().__init__()
        self.dino = dino
        self.clips = nn.ModuleList(clips)

    def forward(self, images: Tensor) -> Tensor:
        pixels = normalize(images, CLIP_MEAN, CLIP_STD).to(images.dtype)
        dino = self.dino(normalize(images, IMAGENET_MEAN, IMAGENET_STD).to(images.dtype))
        features = torch.cat([dino, *(clip(pixels) for clip in self.clips)], 1).float()
        return features - features.mean(1, keepdim=True)


class Options(ReferenceOptions):
    """One minus DreamSim's distance.

    Attributes:
        model: The folder of the unzipped release. It has no published checksum, so it is not downloaded.
        backbone: The repository or folder of DINO ViT-B/16 in timm's format, which DreamSim takes from elsewhere.
    """

    label = "dreamsim"

    model: str = Field("", validate_default=True)
    backbone: str = BACKBONE

    @field_validator("model")
    @classmethod
    def _given(cls, model: str) -> str:
        if not model:
            raise ValueError(f"unzip {RELEASE} and pass dreamsim:model=FOLDER")
        return model

    def load(self, device: torch.device, dtype: torch.dtype) -> ReferenceSimilarity:
        folder = hub.fetch(self.model, [*CLIP_FILES, ADAPTER_CONFIG, ADAPTER])
        licence = "Apache-2.0" if self.backbone == BACKBONE else None
        backbone = hub.fetch_file(self.backbone, ("model.safetensors", "pytorch_model.bin"), licence=licence)
        dino = _load_vit(backbone, None)
        clips = [_load_vit(folder / name, activation) for name, activation in CLIP_FILES.items()]
        _merge_adapter([dino, *clips], folder)
        preprocess = Preprocess(dino.patch_embed.img_size[0], "squash", mean=(0, 0, 0), std=(1, 1, 1))
        return ReferenceSimilarity(self.label, ImageEncoder(Towers(dino, clips), preprocess, device, dtype))


def _load_vit(path: Path, clip_activation: str | None) -> Any:
    """Load a tower in timm's ViT, sized by its tensors. DINO's feature is its class token before the last norm."""
    from timm.models.vision_transformer import VisionTransformer

    state = {name.replace("pos_drop.", "norm_pre."): tensor for name, tensor in hub.read_tensors(path).items()}
    with reading(path), torch.device("meta"):
        width, _, patch, _ = state["patch_embed.proj.weight"].shape
        vit = VisionTransformer(
            img_size=patch * math.isqrt(state["pos_embed"].shape[1] - 1),
            patch_size=patch,
            embed_dim=width,
            depth=sum(name.endswith("qkv.weight") for name in state),
            num_heads=width // HEAD_WIDTH,
            num_classes=0,
            act_layer=clip_activation or "gelu",
            norm_layer=partial(nn.LayerNorm, eps=1e-5 if clip_activation else 1e-6),
            weight_init="skip",
        )
        if clip_activation:
            state["head.weight"] = state.pop("proj").T
            vit.head = nn.Linear(width, len(state["head.weight"]), bias=False)
            vit.norm_pre = nn.LayerNorm(width)  # timm's `pre_norm` would also drop the patches' bias.
    assign_weights(vit, state, path, torch.device("cpu"), torch.float32)
    if not clip_activation:
        vit.norm = nn.Identity()
    return vit


def _merge_adapter(vits: list[Any], folder: Path) -> None:
    """Add the low-rank update to each block's qkv weight."""
    config = hub.read_json(folder / ADAPTER_CONFIG)
    for variant in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern"):
        if config.get(variant):
            raise SotoError(f"{folder / ADAPTER_CONFIG} sets {variant}, but only plain LoRA is read.")
    path = hub.fetch_file(folder, ADAPTER)
    weights = {
        f"base_model.model.extractor_list.{tower}.model.blocks.{layer}.attn.qkv": block.attn.qkv.weight
        for tower, vit in enumerate(vits)
        for layer, block in enumerate(vit.blocks)
    }
    with reading(folder / ADAPTER_CONFIG):
        rank, scale = config["r"], config["lora_alpha"] / config["r"]
    shapes = {f"{name}.lora_A.weight": [rank, weight.shape[1]] for name, weight in weights.items()}
    shapes |= {f"{name}.lora_B.weight": [len(weight), rank] for name, weight in weights.items()}
    adapter = hub.read_tensors(path)
    check_shapes(path, shapes, {name: list(tensor.shape) for name, tensor in adapter.items()})
    for name, weight in weights.items():
        weight.addmm_(adapter[f"{name}.lora_B.weight"].float(), adapter[f"{name}.lora_A.weight"].float(), alpha=scale)
