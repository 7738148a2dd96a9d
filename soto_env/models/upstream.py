"""The authors' own `flextok` and `flextok_ar` packages behind our protocols, for checkpoints that our readers refuse.

Their code builds whatever a config names, so only their model classes and torch's layers are let through.
"""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from soto_env import hub
from soto_env.models.checkpoint import check_shapes
from soto_env.models.flexar.labels import class_label
from soto_env.models.flexar.prior import count_branches
from soto_env.models.hydra import Node
from soto_env.models.kv_cache import to_device
from soto_env.protocols import PriorCache, Quality

TRUSTED = (
    *(f"flextok.{part}" for part in ("model", "regularizers", "flow_matching", "vae_wrapper", "flextok_wrapper")),
    *("flextok_ar.model", "l3m.model", "torch.nn"),
)
ROWS_PER_PASS = 16  # Their head makes logits for every position.


def read_tree(node: Node, field: str) -> dict[str, Any]:
    """Return a part of a config as plain values that are safe to build."""

    def check(value: Any, path: str) -> None:
        if isinstance(value, dict) and "_target_" in value and not _trusted(value["_target_"]):
            node.refuse(f"{path}._target_", f"is {value['_target_']!r}, which is none of the authors' model classes")
        if isinstance(value, str) and (value == "???" or "${" in value):
            node.refuse(path, "has no value, or needs a ${name:...} resolver")
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                check(item, f"{path}.{key}")

    tree: Any = OmegaConf.to_container(node.value(field), resolve=True)
    check(tree, field)
    return tree


def _trusted(target: Any) -> bool:
    def inside(name: str) -> bool:
        return f"{name}.".startswith(tuple(f"{package}." for package in TRUSTED))

    # A dotted path can leave a package through its imports, so where it ends counts too.
    return inside(str(target)) and inside(getattr(pkgutil.resolve_name(target), "__module__", None) or "")


def _fill(module: nn.Module, path: Path, frozen: tuple[str, ...] = ()) -> None:
    """Load weights strictly, which the authors' loaders do not. Names that contain one of `frozen` are left alone."""
    stored = {key.replace("_checkpoint_wrapped_module.", ""): value for key, value in hub.read_tensors(path).items()}
    own, stored = (
        {k: v for k, v in d.items() if not any(f in k for f in frozen)} for d in (module.state_dict(), stored)
    )
    check_shapes(path, {k: list(v.shape) for k, v in own.items()}, {k: list(v.shape) for k, v in stored.items()})
    module.load_state_dict(stored, strict=False)
    module.requires_grad_(False).eval()


class UpstreamTokenizer:
    """A `Detokenizer` with float32 weights, under bfloat16 autocast on a GPU. Its FLOPs are an estimate."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        from flextok.flextok_wrapper import FlexTokFromHub

        root = Node.load(folder / "config.json")
        root = root.optional("config") or root
        parts = ("vae", "encoder", "decoder", "regularizer", "flow_matching_noise_module", "pipeline")
        config = {part: read_tree(root, part) for part in parts}
        if source := config["vae"].get("hf_hub_path"):
            config["vae"]["hf_hub_path"] = str(
                hub.fetch(source, ["config.json", "diffusion_pytorch_model.safetensors"])
            )
        config["vae"]["sample_posterior"], config["pipeline"]["noise_read_key"] = False, "given_noise"
        self.model, self._device = FlexTokFromHub(config), device
        _fill(self.model, folder / "model.safetensors")
        self.model.to(device)

        sizes = {key: value for node in config["encoder"]["module_dict"].values() for key, value in node.items()}
        self._grid, self._ordered = sizes["max_sizes"], "n_max" in sizes
        self.vocab_size = int(self.model.regularizer.codebook_size)
        self.max_length = sizes.get("n_max", self._grid[0] * self._grid[1])
        sides = (count * side for count, side in zip(self._grid, sizes["patch_sizes"], strict=True))
        self.noise_shape: tuple[int, ...] = (self.model.vae.latent_dim, *sides)
        weights = sum(value.numel() for key, value in self.model.decoder.named_parameters() if "adaLN" not in key)
        self._pass_flops = 2.0 * weights * (self._grid[0] * self._grid[1] + self._ordered * self.max_length)

    @torch.no_grad()
    def decode(self, tokens: Tensor, lengths: Tensor, noise: Tensor, noise_index: Tensor, quality: Quality) -> Tensor:
        kept = torch.arange(self.max_length, device=tokens.device) < lengths[:, None]
        codes = self.token_features(tokens * kept)
        data: dict[str, Any] = {"given_noise": list(noise[noise_index].split(1))}
        data[self.model.quants_write_key] = list((codes if self._ordered else codes.unflatten(1, self._grid)).split(1))
        if self._ordered:
            data[self.model.decoder.module_dict["dec_nested_dropout"].eval_keep_k_read_key] = lengths.tolist()
        with self._autocast():
            data = self.model.decode(
                data,
                timesteps=quality.steps,
                vae_image_sizes=[self.noise_shape[1:]] * len(tokens),
                guidance_scale=quality.guidance,
                perform_norm_guidance=quality.apg,
                verbose=False,
            )
        return (torch.cat(list(data[self.model.image_write_key])).float() / 2 + 0.5).clamp(0, 1)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the ids [B, N] of images [B, 3, H, W] in [0, 1]."""
        with self._autocast():
            return torch.cat(list(self.model.tokenize(images * 2 - 1))).flatten(1).long()

    def flops(self, length: int, quality: Quality) -> float:
        return quality.steps * count_branches(quality.guidance) * self._pass_flops

    def token_features(self, tokens: Tensor) -> Tensor:
        return self.model.regularizer.indices_to_embedding(tokens).float()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda")


@dataclass(frozen=True, eq=False)
class Prefixes:
    """The authors' prior keeps nothing between tokens, so its cache is the prompts [B] and the tokens [B, N]."""

    guidance: float
    prompts: np.ndarray
    tokens: Tensor
    lengths: np.ndarray

    def __getitem__(self, rows: Tensor) -> Self:
        index = rows.cpu().numpy()
        return replace(self, prompts=self.prompts[index], tokens=self.tokens[rows], lengths=self.lengths[index])


class UpstreamPrior:
    """A `Prior` in float32. Each token costs a pass over the whole prefix, though it is charged as one position."""

    def __init__(self, folder: Path, text_folder: Path | None, device: torch.device) -> None:
        from hydra.utils import instantiate

        tree = read_tree(Node.load(folder / "config.yaml").child("model"), "meta_model")
        tree["models"].pop("image_tokenizer", None)
        tree.pop("order", None)
        if text_folder:
            tree["models"]["text_encoder"]["t5_embedder"]["hf_hub_path"] = str(text_folder)
        self.model, self._device, self._reads_text = instantiate(tree), device, text_folder is not None
        _fill(self.model, folder / "model.safetensors", frozen=("image_tokenizer", "t5_embedder"))
        self.model.to(device).generation(True)
        self._network = self.model.models["ar_image_model"]
        inputs = self._network.preprocessor
        self.vocab_size, self.max_length = inputs.embedding.num_embeddings, int(inputs.num_tokens)
        self._weights = sum(w.numel() for part in (self._network.trunk, self._network.head) for w in part.parameters())
        self._text = lru_cache(maxsize=64)(self._encode)

    def start(self, prompts: Sequence[str], guidance: float) -> Prefixes:
        tokens = torch.zeros(len(prompts), self.max_length, dtype=torch.long, device=self._device)
        return Prefixes(guidance, np.array(prompts, object), tokens, np.zeros(len(prompts), np.int64))

    def extend(self, cache: PriorCache, tokens: Tensor) -> Prefixes:
        assert isinstance(cache, Prefixes)
        longer = cache.tokens.scatter(1, to_device(cache.lengths, self._device)[:, None], tokens[:, None])
        return replace(cache, tokens=longer, lengths=cache.lengths + 1)

    @torch.no_grad()
    def logits(self, cache: PriorCache) -> Tensor:
        assert isinstance(cache, Prefixes)
        logits = self._run(cache, cache.prompts)
        if cache.guidance == 1:
            return logits
        return torch.lerp(self._run(cache, np.full(len(logits), "", object)), logits, cache.guidance)

    def join(self, caches: Sequence[Any]) -> Prefixes:
        prompts, lengths = np.concatenate([c.prompts for c in caches]), np.concatenate([c.lengths for c in caches])
        return Prefixes(caches[0].guidance, prompts, torch.cat([c.tokens for c in caches]), lengths)

    def flops(self, position: int, guidance: float) -> float:
        return 2.0 * count_branches(guidance) * self._weights

    def _run(self, cache: Prefixes, prompts: np.ndarray) -> Tensor:
        logits = torch.empty(len(prompts), self.vocab_size, device=self._device)
        for prompt in set(prompts):
            group = np.flatnonzero(prompts == prompt)
            for rows in np.split(group, range(ROWS_PER_PASS, len(group), ROWS_PER_PASS)):
                index, ends = to_device(rows, self._device), to_device(cache.lengths[rows], self._device)
                longest = int(cache.lengths[rows].max())
                data = self._condition(prompt, len(rows), longest + 1)
                data[self._network.preprocessor.inference_read_key] = cache.tokens[index, :longest]
                every = self.model(data, model_name="ar_image_model")[self._network.head.write_key]
                logits[index] = every.take_along_dim(ends[:, None, None], 1)[:, 0].float()
        return logits

    def _condition(self, prompt: str, rows: int, positions: int) -> dict[str, Tensor]:
        inputs = self._network.preprocessor
        if not self._reads_text:  # New labels each time: their preprocessor overwrites "no class" with class 0.
            label = class_label(prompt, inputs.num_classes)
            return {inputs.class_target_key: torch.full((rows,), label, device=self._device)}
        text, encoded = self.model.models["text_encoder"], self._text(prompt)
        states, mask = text.text_embeddings_write_key, text.text_embeddings_mask_write_key
        return {states: encoded[states].repeat(rows, 1, 1), mask: encoded[mask][:, :positions].repeat(rows, 1, 1)}

    def _encode(self, prompt: str) -> dict[str, Tensor]:
        return self.model({self.model.models["text_encoder"].read_key: [prompt]}, model_name="text_encoder")
