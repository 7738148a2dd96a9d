"""A FlexTok on disk, in the released layout: a folder with `config.json` and `model.safetensors`."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from soto_env.hub import fetch_file
from soto_env.models.checkpoint import Layout, View, empty_weights, load_weights, save_weights
from soto_env.models.flextok.config import FlexTokConfig
from soto_env.models.flextok.decoder import Decoder, Timing
from soto_env.models.flextok.encoder import Encoder
from soto_env.models.flextok.reader import Description, describe
from soto_env.models.flextok.tokenizer import Codec, FlexTok
from soto_env.models.flextok.writer import config_tree
from soto_env.models.hydra import Node

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

_BLOCK = {
    "qkv": ("attn.wq", "attn.wk", "attn.wv"),
    "proj": ("attn.proj",),
    "up": ("mlp.fc1", "mlp.fc3"),
    "down": ("mlp.fc2",),
}
# Our name for a tensor or layer, the role of the module that holds it in the file, and its name there.
_NAMES = {
    "embed": ("patches", "patch_proj"),
    "positions": ("positions", "posembs"),
    "registers": ("registers", "registers"),
    "embed_codes": ("codes", "proj"),
    "token_positions": ("token_positions", "posembs"),
    "mask_token": ("mask", "dropout_mask_token"),
    "null_token": ("null", "nullcond"),
    "head": ("head", "proj"),
}


def read_flextok(folder: str | Path) -> FlexTokConfig:
    """Read a folder's config and no weights, or raise a `SotoError` that names the field at fault."""
    return describe(_root(folder)).config


def load_flextok(
    folder: str | Path,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    codec: Codec | None = None,
) -> FlexTok:
    """Load a tokenizer strictly. Its VAE, unless `codec` takes that place, runs in float32 as the authors' does."""
    root, path = _root(folder), Path(folder) / WEIGHTS_FILE
    found = describe(root)
    layout = _layout(found)

    def load(name: str, build: Callable[[FlexTokConfig], nn.Module], skip: tuple[str, ...], on_cpu: bool) -> nn.Module:
        with empty_weights():
            part = nn.ModuleDict({name: build(found.config)})
        where = "cpu" if on_cpu else device
        load_weights(part, path, layout, device=where, dtype=None, skip=skip, view=_view(found.config))
        return part[name]

    with empty_weights():
        timing_names = [name for key in Timing(found.config).state_dict() for name in layout(f"timing.{key}")]
    repa = [stack["repa"] + "." for stack in (found.encoder, found.decoder) if "repa" in stack]
    decoder = load(
        "decoder", lambda config: Decoder(config, dtype), ("encoder.", "vae.", *timing_names, *repa), on_cpu=False
    )
    timing = load("timing", Timing, ("",), on_cpu=True)
    assert isinstance(decoder, Decoder) and isinstance(timing, Timing)

    def load_encoder() -> Encoder:
        encoder = load("encoder", lambda config: Encoder(config).to(dtype), ("decoder.", "vae.", *repa), on_cpu=False)
        assert isinstance(encoder, Encoder)
        return encoder

    return FlexTok(decoder, timing, codec or _load_vae(root, path, found.config, device), load_encoder)


def save_flextok(
    model: FlexTok, folder: str | Path, *, dtype: torch.dtype = torch.float32, tree: dict | None = None
) -> None:
    """Write all of a tokenizer but its codec, which `load_flextok` must then be given.

    `tree` is the contents of a `config.json` that describes the same model, to write under its names.
    """
    folder, tree = Path(folder), tree or config_tree(model.config)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(tree, indent=2) + "\n", encoding="utf-8")
    parts = nn.ModuleDict({"encoder": model.encoder, "decoder": model.decoder, "timing": model.timing})
    save_weights(parts, folder / WEIGHTS_FILE, _layout(describe(_root(folder))), dtype=dtype, view=_view(model.config))


def _root(folder: str | Path) -> Node:
    root = Node.load(Path(folder) / CONFIG_FILE)
    return root.optional("config") or root


def _load_vae(root: Node, path: Path, config: FlexTokConfig, device: torch.device | str) -> Codec:
    from soto_env.models.flextok.vae import VAE

    node = root.child("vae")
    node.target(["StableDiffusionVAE"])
    node.expect("latent_channels", config.channels, default=16)
    scale = node.get("scaling_factor", float, None)
    if scale is None:
        scale = Node.load(fetch_file(node.get("hf_hub_path", str), CONFIG_FILE)).get("scaling_factor", float)
    sizes = root.optional("vae_arch")
    fields = ("block_out_channels", "layers_per_block", "norm_num_groups")
    vae = VAE(config.latent_shape, scale, **({field: sizes.value(field) for field in fields} if sizes else {}))
    skip = ("encoder.", "decoder.", "vae.logvar")
    load_weights(vae, path, lambda key: [f"vae.{key}"], device=device, dtype=torch.float32, skip=skip)
    return vae


def _layout(found: Description) -> Layout:
    """Name the tensors of a module whose children are `encoder`, `decoder` and `timing`."""

    def names(key: str) -> list[str]:
        part, first, *rest = key.split(".")
        prefixes = found.encoder if part == "encoder" else found.decoder
        if first == "blocks":
            layers = ("adaLN_modulation.1",) if part == "timing" else _BLOCK[rest[1]]
            return [f"{prefixes['transformer']}.blocks.{rest[0]}.{layer}.{rest[-1]}" for layer in layers]
        timing = {"mlp": ("time", "mlp"), "head": ("head", "adaLN_modulation.1")}
        role, name = (timing if part == "timing" else _NAMES)[first]
        return [".".join([prefixes[role], name, *rest])]

    return names


def _view(config: FlexTokConfig) -> View:
    """Position tables are stored with the width first, and MLPs without our padding."""

    def view(key: str, tensor: Tensor) -> Tensor:
        hidden = (config.encoder if key.startswith("encoder.") else config.decoder).mlp_dim
        if key.endswith(".token_positions") and config.registers:
            return tensor.T[None, None]
        if key.endswith("positions"):
            return tensor.T.unflatten(1, config.grid)[None]
        if key.endswith(".up.weight"):
            return tensor[:hidden]
        return tensor[:, :hidden] if key.endswith(".down.weight") else tensor

    return view
