"""Infinity as a stateful detokenizer. Token i picks the random numbers with which the bits of scale i are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.errors import SotoError
from soto_env.models.devices import attention_backends
from soto_env.models.flexar.prior import count_branches
from soto_env.models.flexar.text import TextEncoder
from soto_env.models.flops import linear_flops
from soto_env.models.infinity.network import Condition, Infinity
from soto_env.models.loading import count_flops
from soto_env.protocols import Quality
from soto_env.randomness import mix, uniform

VOCAB_SIZE = 65_536
REMEMBERED_PROMPTS = 16
FEATURE_SIDE = 8


@dataclass(frozen=True, eq=False)
class Scale:
    """One pass of the transformer, which siblings share: its inputs, and the guided log-odds of its bits [T, bits]."""

    inputs: Tensor | None
    odds: Tensor


@dataclass(frozen=True, eq=False)
class Prefix:
    """One image so far.

    Attributes:
        codes: [bits, S, S], the sum of the finished scales at the size of the last.
        scales: The passes so far. A prepared prefix has one more than `length`.
        logprob: The log-probability of the bits of the latest scale.
    """

    prompt: str
    guidance: float
    codes: Tensor
    logprob: Tensor
    length: int = 0
    scales: tuple[Scale, ...] = ()


@dataclass(frozen=True)
class InfinityCache:
    prefixes: tuple[Prefix, ...]

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(tuple(self.prefixes[row] for row in rows.tolist()))


class InfinityTokenizer:
    """The tokens pick all the randomness, so an image depends on its tokens and prompt, and not on the seed.

    A scale's keys and values are kept once for all its descendants, while any of them lives. Those that would pass
    `cache_bytes` are computed again when they are needed.
    """

    vocab_size = VOCAB_SIZE

    def __init__(
        self, model: Infinity, decoder: nn.Module, text_encoder: TextEncoder, temperature: float, cache_bytes: float
    ) -> None:
        self.model, self.decoder, self._text = model, decoder, text_encoder
        self.temperature, self.cache_bytes = temperature, cache_bytes
        self.max_length, self._sides = model.config.scales, model.config.sides
        self._kept: WeakKeyDictionary[Scale, list[Tensor]] = WeakKeyDictionary()
        self._condition = lru_cache(REMEMBERED_PROMPTS)(self._condition_anew)

    def start(self, prompts: Sequence[str], keys: Tensor, quality: Quality) -> InfinityCache:
        if quality.steps != 1 or quality.apg:
            raise SotoError("In Infinity each token is one scale, so quality.steps must be 1 and quality.apg false.")
        codes = self.model.pos_start.new_zeros(self.model.config.bits, self._sides[-1], self._sides[-1])
        return InfinityCache(tuple(Prefix(prompt, quality.guidance, codes, codes.new_zeros(())) for prompt in prompts))

    @torch.no_grad()
    def prepare(self, cache: InfinityCache) -> InfinityCache:
        with attention_backends(self.model.pos_start):
            prepared = {prefix: self._prepare(prefix) for prefix in dict.fromkeys(cache.prefixes)}
        return InfinityCache(tuple(prepared[prefix] for prefix in cache.prefixes))

    def extend(self, cache: InfinityCache, tokens: Tensor) -> InfinityCache:
        keys = mix(torch.zeros_like(tokens), tokens)
        return InfinityCache(tuple(self._extend(prefix, key) for prefix, key in zip(cache.prefixes, keys, strict=True)))

    def last_logprobs(self, cache: InfinityCache) -> Tensor:
        """Return the log-probability [B] of the bits that each row's latest token drew."""
        return torch.stack([prefix.logprob for prefix in cache.prefixes])

    @torch.no_grad()
    def render(self, cache: InfinityCache, quality: Quality) -> Tensor:
        codes = self._codes(cache).to(next(self.decoder.parameters()).dtype)
        return self.decoder(codes).float().add_(1).mul_(0.5).clamp_(0, 1)

    def join(self, caches: Sequence[InfinityCache]) -> InfinityCache:
        return InfinityCache(tuple(prefix for cache in caches for prefix in cache.prefixes))

    def step_flops(self, position: int, quality: Quality) -> tuple[float, float]:
        """Work that depends on the prompt's length is left out, as is any that a full cache causes."""
        config, counts = self.model.config, [side**2 for side in self._sides[: position + 1]]
        each = self._position_flops + 4 * config.depth * config.width * sum(counts)
        return count_branches(quality.guidance) * counts[-1] * each, 0.0

    def flops(self, length: int, quality: Quality) -> float:
        return self._render_flops

    def token_features(self, tokens: Tensor) -> Tensor:
        """A draw says nothing apart from its prefix, so every token has the one feature 0."""
        return torch.zeros(*tokens.shape, 1, device=tokens.device)

    def state_features(self, cache: InfinityCache) -> Tensor:
        """Return the summed codes, pooled to at most `FEATURE_SIDE` cells a side."""
        return F.adaptive_avg_pool2d(self._codes(cache), min(FEATURE_SIDE, self._sides[-1]))

    def _condition_anew(self, prompt: str, branches: int) -> Condition:
        return self.model.condition(self._text.encode([prompt])[0][0], branches)

    def _prepare(self, prefix: Prefix) -> Prefix:
        if len(prefix.scales) > prefix.length:
            return prefix
        condition, past = self._condition(prefix.prompt, count_branches(prefix.guidance)), list[list[Tensor]]()
        for scale in prefix.scales:
            past.append(self._kept.get(scale) or self._keep(scale, self.model(condition, scale.inputs, past)[1]))
        inputs = _resize(prefix.codes, self._sides[prefix.length]).flatten(1).T if past else None
        odds, keys_values = self.model(condition, inputs, past)
        scale = Scale(inputs, torch.lerp(odds[-1], odds[0], prefix.guidance) / self.temperature)
        if prefix.length + 1 < self.max_length:  # Nothing attends to the last scale, which is the largest.
            self._keep(scale, keys_values)
        return replace(prefix, scales=(*prefix.scales, scale))

    def _keep(self, scale: Scale, keys_values: list[Tensor]) -> list[Tensor]:
        if sum(len(held) * held[0].nbytes for held in (keys_values, *self._kept.values())) <= self.cache_bytes:
            self._kept[scale] = keys_values
        return keys_values

    def _extend(self, prefix: Prefix, key: Tensor) -> Prefix:
        odds, side = prefix.scales[prefix.length].odds, self._sides[prefix.length]
        draws = uniform(mix(mix(key[None], prefix.length), torch.arange(odds.numel(), device=key.device)))
        signs = torch.where(draws.view(odds.shape) < odds.sigmoid(), 1.0, -1.0)
        codes = _resize(signs.T.unflatten(1, (side, side)) / odds.shape[1] ** 0.5, self._sides[-1])
        logprob = F.logsigmoid(odds * signs).sum()
        return replace(prefix, codes=prefix.codes + codes, logprob=logprob, length=prefix.length + 1)

    def _codes(self, cache: InfinityCache) -> Tensor:
        return torch.stack([prefix.codes for prefix in cache.prefixes])

    @cached_property
    def _position_flops(self) -> float:
        model = self.model
        prompt_layers = linear_flops(*(block.ca.mat_kv for block in model.blocks))
        return linear_flops(*model.blocks, model.word_embed, model.head) - prompt_layers

    @cached_property
    def _render_flops(self) -> float:
        side = self._sides[-1]
        return count_flops(self.decoder, torch.empty(1, self.model.config.bits, side, side, device="meta"))


def _resize(codes: Tensor, side: int) -> Tensor:
    return F.interpolate(codes[None], side, mode="bilinear")[0]
