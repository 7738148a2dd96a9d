"""Semanticist as a stateful detokenizer. Token i picks the noise from which the prior samples slot i."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from soto_env.models.devices import attention_backends
from soto_env.models.flexar.labels import NO_CLASS, class_label
from soto_env.models.flexar.prior import count_branches
from soto_env.models.flexar.stepping import Stepper
from soto_env.models.flops import linear_flops
from soto_env.models.kv_cache import FlexARCache, Store, to_device
from soto_env.models.loading import count_flops
from soto_env.models.semanticist.config import SLOT_WIDTH
from soto_env.models.semanticist.decoder import SlotDecoder, check_quality
from soto_env.models.semanticist.prior import SlotPrior
from soto_env.protocols import Quality
from soto_env.randomness import mix, normal

VOCAB_SIZE = 65_536


@dataclass(frozen=True, eq=False)
class SemanticistCache:
    """B prefixes.

    Attributes:
        slots: [B, N, 16], with the decoder's learnt null slots past each row's length.
        keys: [B], the seeds of the decoder's noise.
        prior: The transformer's cache, which has read the class and every slot.
    """

    slots: Tensor
    keys: Tensor
    prior: FlexARCache

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.slots[rows], self.keys[rows], self.prior[rows])


class SemanticistTokenizer:
    """`guidance` is the prior's, which rises linearly to that value at the last slot. `Quality` is the decoder's."""

    vocab_size = VOCAB_SIZE

    def __init__(self, prior: SlotPrior, decoder: SlotDecoder, vae: Any, guidance: float, flow_steps: int) -> None:
        self.prior, self.decoder, self.vae = prior, decoder, vae
        self.guidance, self.flow_steps, self.max_length = guidance, flow_steps, prior.config.length
        self._branches, self._stepper = count_branches(guidance), Stepper(prior.trunk)

    @torch.inference_mode()
    def start(self, prompts: Sequence[str], keys: Tensor, quality: Quality) -> SemanticistCache:
        check_quality(quality)
        config, rows = self.prior.config, len(prompts)
        labels = np.full((rows, self._branches), NO_CLASS)  # As an index, that is the table's last row.
        labels[:, 0] = [class_label(prompt, config.num_classes) for prompt in prompts]
        x = self.prior.cls_embedding.embedding_table.weight[to_device(labels, keys.device)]
        store = Store(config.cache_shape, rows, self._branches, x.to(self.prior.dtype))
        pointers = np.full(rows, None), np.full(rows, store), store.take_rows(rows), np.zeros(rows, np.int64)
        slots = self.decoder.null_cond[:, : self.max_length].expand(rows, -1, -1)
        return SemanticistCache(slots, keys, self._feed(FlexARCache(self.guidance, x, *pointers), x))

    def prepare(self, cache: SemanticistCache) -> SemanticistCache:
        return cache  # The parent's own pass already gave the flow's condition.

    @torch.inference_mode()
    def extend(self, cache: SemanticistCache, tokens: Tensor) -> SemanticistCache:
        lengths = to_device(cache.prior.positions - 1, tokens.device)
        hidden = cache.prior.hidden + self.prior.diffusion_pos_embed_learned[0, lengths, None]
        noise = normal(mix(mix(torch.zeros_like(tokens), tokens), lengths), (self.flow_steps, SLOT_WIDTH))
        slot = self.prior.flow(hidden, noise, 1 + (self.guidance - 1) * (lengths[:, None] + 1) / self.max_length)
        slots = cache.slots.scatter(1, lengths[:, None, None].expand(-1, 1, SLOT_WIDTH), slot[:, None])
        x = self.prior.z_proj(slot)[:, None].expand(-1, self._branches, -1)
        return SemanticistCache(slots, cache.keys, self._feed(cache.prior, x))

    @torch.no_grad()
    def render(self, cache: SemanticistCache, quality: Quality) -> Tensor:
        rest = self.decoder.null_cond[:, self.max_length :].expand(len(cache.keys), -1, -1)
        with attention_backends(rest):
            latents = self.decoder.sample(torch.cat([cache.slots, rest], dim=1), cache.keys, quality)
        return self.vae.decode(latents / self.vae.config.scaling_factor).sample.add(1).mul_(0.5).clamp_(0, 1)

    def join(self, caches: Sequence[SemanticistCache]) -> SemanticistCache:
        slots, keys = torch.cat([cache.slots for cache in caches]), torch.cat([cache.keys for cache in caches])
        return SemanticistCache(slots, keys, FlexARCache.join([cache.prior for cache in caches]))

    def step_flops(self, position: int, quality: Quality) -> tuple[float, float]:
        config = self.prior.config
        return 0.0, self._branches * (self._slot_flops + 4 * config.depth * config.width * (position + 2))

    def flops(self, length: int, quality: Quality) -> float:
        return quality.steps * count_branches(quality.guidance) * self.decoder.pass_flops() + self._vae_flops

    def token_features(self, tokens: Tensor) -> Tensor:
        """A draw says nothing apart from its prefix, so every token has the one feature 0."""
        return torch.zeros(*tokens.shape, 1, device=tokens.device)

    def state_features(self, cache: SemanticistCache) -> Tensor:
        """Return the slots, as [B, 16, N, 1]."""
        return cache.slots.mT[..., None].clone()

    def _feed(self, cache: FlexARCache, x: Tensor) -> FlexARCache:
        return self._stepper(cache, x, lambda output: output) if len(cache) else cache

    @cached_property
    def _slot_flops(self) -> float:
        return linear_flops(self.prior.layers) + self.flow_steps * linear_flops(*self.prior.flow.row_layers())

    @cached_property
    def _vae_flops(self) -> float:
        return count_flops(self.vae.decoder, torch.empty(1, *self.decoder.shape, device="meta"))
