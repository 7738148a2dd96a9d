"""Dual encoders in open_clip's format."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from soto_env import hub
from soto_env.errors import SotoError, suggest
from soto_env.models.checkpoint import empty_weights
from soto_env.models.loading import fetch_tokenizer, reading, tokenizer_source
from soto_env.verifiers.backbones.embedding import DualEncoder, ImageEncoder, Tower
from soto_env.verifiers.backbones.encoding import CutNotice
from soto_env.verifiers.backbones.preprocess import CLIP_MEAN, CLIP_STD, Preprocess

CONFIG = "open_clip_config.json"
WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin")
FITS: dict[str, Literal["crop", "squash", "pad"]] = {"shortest": "crop", "squash": "squash", "longest": "pad"}


class InPlaceQuickGelu(nn.Module):
    """x * sigmoid(1.702 x). open_clip's own form allocates three tensors of the network's largest size."""

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x.mul_(1.702), inplace=True).div_(1.702)


@dataclass(frozen=True)
class OpenClip:
    """A model's settings, as the two entries of `open_clip_config.json`, and its file of weights."""

    model_cfg: dict[str, Any]
    preprocess_cfg: dict[str, Any]
    weights: Path

    @classmethod
    def fetch(cls, source: str | Path, licence: str | None) -> Self:
        """Find the model in a repository or folder."""
        folder = hub.fetch(source, [CONFIG, WEIGHTS], licence=licence)
        return cls.beside(hub.fetch_file(folder, WEIGHTS))

    @classmethod
    def beside(cls, weights: Path) -> Self:
        """Read the settings from the folder of `weights`."""
        path = weights.with_name(CONFIG)
        config = hub.read_json(path)
        with reading(path):
            return cls(config["model_cfg"], config.get("preprocess_cfg", {}), weights)

    @classmethod
    def from_tag(cls, architecture: str, tag: str) -> Self:
        """Find a model by open_clip's own names, such as `ViT-B-32` and `laion2b_s34b_b79k`."""
        import open_clip

        if architecture not in open_clip.list_models():
            raise SotoError(
                f"open_clip has no {architecture!r}. Nearest: {suggest(architecture, open_clip.list_models())}."
            )
        entry = open_clip.get_pretrained_cfg(architecture, tag)
        if not entry.get("hf_hub"):
            known = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
            raise SotoError(f"open_clip has no hub weights {tag!r} for {architecture}. Its tags: {known}.")
        repo, _, file = entry["hf_hub"].rpartition("/")
        # open_clip itself only warns when the weights were trained with the other activation.
        model_cfg = open_clip.get_model_config(architecture) | {"quick_gelu": entry.get("quick_gelu", False)}
        return cls(model_cfg, entry, hub.fetch_file(repo, file or WEIGHTS))

    def build(self) -> Any:
        """Build the network, without its weights."""
        import open_clip

        settings = dict(self.model_cfg)
        custom = settings.pop("custom_text", False)
        if "timm_model_name" in settings["vision_cfg"]:
            settings["vision_cfg"] = settings["vision_cfg"] | {"timm_model_pretrained": False}
        if "hf_model_name" in settings["text_cfg"]:
            custom, settings["text_cfg"] = True, _local_text_config(settings["text_cfg"])
        kind = (
            open_clip.CoCa if "multimodal_cfg" in settings else open_clip.CustomTextCLIP if custom else open_clip.CLIP
        )
        return kind(**settings)

    def load(self) -> tuple[Any, Preprocess]:
        """Return the network, on the CPU in float32, and its image recipe."""
        import open_clip

        with reading(self.weights):
            # On the CPU after all, as attention masks are computed here and are in no file.
            with torch.random.fork_rng(devices=[]), empty_weights(), torch.device("cpu"):
                model = self.build()
            faults = open_clip.load_checkpoint(model, str(self.weights), strict=False, weights_only=True)
            for fault, names in ("missing", faults.missing_keys), ("left over", faults.unexpected_keys):
                if names:
                    raise SotoError(f"{self.weights} does not match its config: tensor {names[0]} is {fault}.")
            for name, layer in list(model.named_modules()):
                if isinstance(layer, open_clip.transformer.QuickGELU):
                    model.set_submodule(name, InPlaceQuickGelu())
            recipe = self.preprocess_cfg
            size = self.model_cfg["vision_cfg"].get("image_size", 224)
            return model, Preprocess(
                size if isinstance(size, int) else size[0],
                FITS[recipe.get("resize_mode", "shortest")],
                tuple(recipe.get("mean", CLIP_MEAN)),
                tuple(recipe.get("std", CLIP_STD)),
                "bilinear" if recipe.get("interpolation") == "bilinear" else "bicubic",
            )

    def image_encoder(self, device: torch.device, dtype: torch.dtype) -> ImageEncoder:
        """Load the image tower alone."""
        model, preprocess = self.load()
        return ImageEncoder(model.visual, preprocess, device, dtype)

    def dual_encoder(
        self, name: str, device: torch.device, dtype: torch.dtype, tokenizer_from: str | None = None
    ) -> DualEncoder:
        """Load both towers for the verifier called `name`."""
        model, preprocess = self.load()
        tokenizer = self._tokenizer(tokenizer_from)
        notice = CutNotice(name, tokenizer.context_length)

        def text(prompts: list[str]) -> Tensor:
            notice(prompts, [len(tokenizer.encode(prompt, add_special_tokens=True)) for prompt in prompts])
            return model.encode_text(tokenizer(prompts).to(device))

        scale = model.logit_scale.exp().item()
        return DualEncoder(ImageEncoder(Tower(model, type(model).encode_image), preprocess, device, dtype), text, scale)

    def padded(self) -> Self:
        """Return the same model, reading whole images on black instead of their centres."""
        return replace(self, preprocess_cfg=self.preprocess_cfg | {"resize_mode": "longest"})

    def _tokenizer(self, source: str | None) -> Any:
        from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

        text = self.model_cfg["text_cfg"]
        options = {"context_length": text.get("context_length", 77)} | text.get("tokenizer_kwargs", {})
        if not text.get("hf_tokenizer_name"):
            return SimpleTokenizer(**options)
        folder = fetch_tokenizer(source or tokenizer_source(self.weights.parent, text["hf_tokenizer_name"]))
        # With its own limit lifted, the tokenizer does not warn of prompts that are measured before they are cut.
        options |= {"local_files_only": True, "trust_remote_code": False, "model_max_length": sys.maxsize}
        with reading(folder):
            return HFTokenizer(str(folder), tokenizer_mode=text.get("tokenizer_mode"), **options)


def _local_text_config(text: dict[str, Any]) -> dict[str, Any]:
    """Fetch the config of a transformers text tower, which open_clip would fetch itself and offer to run code for."""
    folder = hub.fetch(text["hf_model_name"], ["config.json"])
    if "auto_map" in hub.read_json(folder / "config.json"):
        raise SotoError(f"The text tower {text['hf_model_name']} comes with its own code, which is never run.")
    return text | {"hf_model_name": str(folder), "hf_model_pretrained": False}
