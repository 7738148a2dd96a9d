"""A FlexAR on disk, in the released layout: a folder with `config.yaml` and `model.safetensors`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from soto_env.models.checkpoint import Layout, empty_weights, load_weights, save_weights
from soto_env.models.flexar.config import FlexARConfig
from soto_env.models.flexar.network import FlexAR
from soto_env.models.flexar.reader import ATTENTION_TENSORS, read_network, token_grid
from soto_env.models.flexar.writer import describe_network
from soto_env.models.hydra import Node

CONFIG_FILE = "config.yaml"
WEIGHTS_FILE = "model.safetensors"

# Frozen models with repositories of their own, which a file may or may not repeat.
_SKIPPED = ("models.image_tokenizer.", "models.text_encoder.t5_embedder.")


@dataclass(frozen=True, kw_only=True)
class Release:
    """What a folder's `config.yaml` says.

    Attributes:
        attention: The self-attention class, which decides the names of its tensors.
        text_model: The T5's repository or folder; None if the model reads classes or brings its own encoder.
        text_length: The most text tokens that the prior reads.
        tokenizer: The image tokenizer's repository.
        token_grid: The shape of the image tokenizer's tokens.
        latent_size: The side of the VAE's latent.
        guidance: The authors' guidance scale for this prior.
    """

    folder: Path
    config: FlexARConfig
    attention: str
    text_model: str | None = None
    text_length: int | None = None
    tokenizer: str = "EPFL-VILAB/flextok_d18_d28_dfn"
    token_grid: tuple[int, ...] = (256, 1)
    latent_size: int = 32
    guidance: float = 1.0


def read_release(folder: str | Path) -> Release:
    """Read a folder's config and no weights, or raise a `SotoError` that names the field at fault."""
    root = Node.load(Path(folder) / CONFIG_FILE)
    models = root.child("model", strict=False).child("meta_model", strict=False).child("models")
    config, attention = read_network(models)
    found: dict[str, Any] = {}
    if config.text_width is not None:
        t5 = models.child("text_encoder", strict=False).child("t5_embedder", strict=False)
        found["text_model"] = t5.value("hf_hub_path", "google/flan-t5-xl")
        found["text_length"] = t5.value("encoder_seqlen_max", None)
    if tokenizer := models.optional("image_tokenizer", strict=False):
        found["tokenizer"] = tokenizer.get("model_id", str, Release.tokenizer)
        found["token_grid"] = token_grid(tokenizer, list(Release.token_grid))
    if decode := root.optional("decode", strict=False):
        found["latent_size"] = decode.get("vae_image_sizes", int, Release.latent_size)
    if generation := root.optional("generation", strict=False):
        model_type = "ar_label_to_image_model" if config.text_width is None else "ar_text_to_image_model"
        generation.expect("model_type", model_type, default=model_type)
        found["guidance"] = generation.get("cfg_factor", float, None) or Release.guidance
    models.refuse_unread()
    return Release(folder=Path(folder), config=config, attention=attention, **found)


def load_flexar(
    source: str | Path | Release, *, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> FlexAR:
    """Load a folder's network, frozen, straight to `device` and `dtype`."""
    release = source if isinstance(source, Release) else read_release(source)
    with empty_weights():
        model = FlexAR(release.config, dtype)
    layout = _layout(release.config, release.attention)
    load_weights(model, release.folder / WEIGHTS_FILE, layout, device=device, dtype=None, skip=_SKIPPED)
    return model


def save_flexar(
    model: FlexAR,
    folder: str | Path,
    *,
    dtype: torch.dtype = torch.float32,
    text_model: str | None = None,
    text_length: int | None = None,
) -> None:
    """Write the folder that `load_flexar` reads. `text_model` and `text_length` are as in `Release`."""
    tree = {"model": {"meta_model": {"models": describe_network(model.config, text_model, text_length)}}}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_weights(model, folder / WEIGHTS_FILE, _layout(model.config, "EfficientAttention"), dtype=dtype)
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(tree, sort_keys=False), encoding="utf-8")


def _layout(config: FlexARConfig, attention: str) -> Layout:
    text = config.text_width is not None
    attn = "self_attn" if text else "attn"
    qkv, proj = ATTENTION_TENSORS[attention]
    outside_blocks = {
        "start": "preprocessor.sos_token_embed",
        "positions": "preprocessor.positional_embedding",
        "embedding": "preprocessor.embedding",
        "classes": "preprocessor.cls_embedding",
        "final_norm": "trunk.post_trunk_norm",
        "head_norm": "head.norm",
        "head": "head.linear",
    }
    inside_blocks = {
        "self_norm": ["norm_1"],
        "cross_norm": ["norm_2"],
        "mlp_norm": ["norm_3" if text else "norm_2"],
        "self_attn.qkv": [f"{attn}.{name}" for name in qkv],
        "self_attn.proj": [f"{attn}.{proj}"],
        "cross_attn.q": ["cross_attn.Wq"],
        "cross_attn.kv": ["cross_attn.Wk", "cross_attn.Wv"],
        "mlp.fc1": ["mlp.fc1", "mlp.fc3"] if config.gated else ["mlp.fc1"],
    }

    def names(key: str) -> list[str]:
        first, dot, rest = key.partition(".")
        if first == "text_mlp":
            return [f"models.text_encoder.mlp.{rest}"]
        if first != "blocks":
            return [f"models.ar_image_model.{outside_blocks[first]}{dot}{rest}"]
        index, _, rest = rest.partition(".")
        module, _, leaf = rest.rpartition(".")
        parts = inside_blocks.get(module, [module.replace("self_attn", attn)])
        return [f"models.ar_image_model.trunk.blocks.{index}.{part}.{leaf}" for part in parts]

    return names
