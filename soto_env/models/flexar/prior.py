"""FlexAR as a `Prior`: guided next-token logits from a cache that forks."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.models.flexar.config import FlexARConfig
from soto_env.models.flexar.decoding import TextAttention
from soto_env.models.flexar.labels import NO_CLASS, class_label
from soto_env.models.flexar.network import FlexAR
from soto_env.models.flexar.release import load_flexar, read_release
from soto_env.models.flexar.stepping import Stepper
from soto_env.models.flexar.text import EncodedPrompt, PromptCache, T5Encoder, TextEncoder, distinct
from soto_env.models.kv_cache import CacheShape, FlexARCache, Store, capacity, to_device
from soto_env.protocols import PriorCache


def count_branches(guidance: float) -> int:
    if not math.isfinite(guidance):
        raise SotoError(f"guidance must be finite, got {guidance}")
    return 1 if guidance == 1 else 2


def cache_shape(config: FlexARConfig) -> CacheShape:
    return CacheShape(config.depth, config.heads, config.head_size, config.max_length)


def row_bytes(shape: CacheShape, dtype: torch.dtype, length: int, guidance: float) -> int:
    """Return the size of the keys and values of one row of `length` tokens."""
    values = shape.depth * shape.heads * shape.head_size * capacity(shape, length + 1)
    return 2 * count_branches(guidance) * values * dtype.itemsize


def own_cache(cache: PriorCache) -> FlexARCache:
    assert isinstance(cache, FlexARCache), "this cache belongs to another kind of prior"
    return cache


class FlexARPrior:
    """Runs a FlexAR on its own device and in its own dtype. Its weights must not change afterwards.

    A text-conditional model needs `text_encoder`. A class-conditional one reads each prompt with `class_label`.
    """

    def __init__(self, model: FlexAR, text_encoder: TextEncoder | None = None) -> None:
        self.model, self.config = model, model.config
        self.vocab_size, self.max_length = self.config.vocab_size, self.config.max_length
        if (text_encoder is None) != (self.config.text_width is None):
            raise SotoError("A text-conditional FlexAR needs a text encoder, and a class-conditional one takes none")
        self._encode = None if text_encoder is None else PromptCache(model, text_encoder)
        self._empty = [] if self._encode is None else self._encode([""])
        self.stepper = Stepper(model.trunk, self._text)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        text_encoder: TextEncoder | None = None,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """Read a folder in the released layout, with the T5 that it names unless `text_encoder` is given."""
        release = read_release(folder)
        model = load_flexar(release, device=device, dtype=dtype)
        if text_encoder is None and release.text_model is not None:
            text_encoder = T5Encoder(release.text_model, release.text_length, device, dtype)
        return cls(model, text_encoder)

    @torch.inference_mode()
    def start(self, prompts: Sequence[str], guidance: float) -> FlexARCache:
        """Return one empty prefix for each prompt. The empty string is the unconditional prompt."""
        unique, which = distinct(prompts)
        rows, branches, like = len(unique), count_branches(guidance), self.model.start
        labels = np.full((rows, branches), NO_CLASS)
        encoded = np.full(rows, None)
        if self._encode is None:
            labels[:, 0] = self._labels(unique)
        else:
            encoded[:] = self._encode(unique)
        no_tokens = like.new_empty(rows * branches, 0, self.config.width)
        x = self.model.inputs(no_tokens, to_device(labels, like.device).flatten())
        store = Store(cache_shape(self.config), rows, branches, x.to(self.model.dtype))
        stores, positions = np.full(rows, store), np.zeros(rows, np.int64)
        blank = FlexARCache(guidance, x[::branches, 0], encoded, stores, store.take_rows(rows), positions)
        return self._feed(blank, x.view(rows, branches, self.config.width))[torch.from_numpy(which)]

    @torch.inference_mode()
    def extend(self, cache: PriorCache, tokens: Tensor) -> FlexARCache:
        """Append `tokens` [B], one to each row."""
        cache = own_cache(cache)
        if tokens.shape != (len(cache),):
            raise SotoError(f"Expected one token for each of {len(cache)} rows, got shape {list(tokens.shape)}")
        return self._feed(cache, self._inputs(cache, tokens[:, None])[:, 0])

    @torch.inference_mode()
    def extend_many(self, cache: PriorCache, tokens: Tensor) -> tuple[FlexARCache, Tensor]:
        """Append `tokens` [B, L] in one pass. Return the cache, and the logits that follow each token [B, L, V]."""
        cache = own_cache(cache)
        cache, hidden = self.stepper.many(cache, self._inputs(cache, tokens), partial(_guided, cache.guidance))
        return cache, self.model.head(hidden)

    @torch.no_grad()
    def logits(self, cache: PriorCache) -> Tensor:
        """Return the guided logits of each row's next token, as float32 [B, V]."""
        return self.model.head(own_cache(cache).hidden)

    def join(self, caches: Sequence[PriorCache]) -> FlexARCache:
        """Concatenate the rows of caches that were started with the same guidance."""
        return FlexARCache.join([own_cache(cache) for cache in caches])

    @torch.no_grad()
    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return float32 [B, E]: the text encoder's mean hidden state, or the class's start vector."""
        unique, which = distinct(prompts)
        like = self.model.start
        if self._encode is None:
            labels = to_device(np.array(self._labels(unique), np.int64), like.device)
            table = self.model.inputs(like.new_empty(len(unique), 0, self.config.width), labels)[:, 0]
        else:
            table = torch.stack([prompt.pooled for prompt in self._encode(unique) or self._empty])
        return table[to_device(which, like.device)]

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the text encoder's float32 hidden states [B, M, E], and a mask [B, M] of the real positions.

        A class has one position, its start vector.
        """
        device = self.model.start.device
        if self._encode is None:
            return self.embed_prompts(prompts)[:, None], torch.ones(len(prompts), 1, dtype=torch.bool, device=device)
        unique, which = distinct(prompts)
        hidden, mask = self._encode.encoder.encode(unique or [""])
        rows = to_device(which, device)
        return hidden.to(device).float()[rows], mask.to(device).bool()[rows]

    def flops(self, position: int, guidance: float) -> float:
        """Return the cost of one row's logits for the token at `position`.

        Work that depends on the prompt's length, its encoding and cross-attention's scores, is left out.
        """
        c = self.config
        projections = (4 if c.text_width is None else 6) * c.width + (3 if c.gated else 2) * c.mlp_width
        block = c.width * (projections + 2 * (position + 1))
        return 2.0 * (count_branches(guidance) * c.depth * block + c.vocab_size * c.width)

    def cache_bytes(self, length: int, guidance: float) -> int:
        """Return the size of the keys and values of one row of `length` tokens that shares nothing.

        While rows are copied, the old ones exist too. A batch joined from several caches reserves a quarter more rows.
        """
        return row_bytes(cache_shape(self.config), self.model.dtype, length, guidance)

    def _labels(self, prompts: Sequence[str]) -> list[int]:
        assert self.config.num_classes is not None
        return [class_label(prompt, self.config.num_classes) for prompt in prompts]

    def _inputs(self, cache: FlexARCache, tokens: Tensor) -> Tensor:
        """Embed the next `tokens` [B, L] of each row, as [B, L, G, D]."""
        positions = cache.positions[:, None] + np.arange(tokens.shape[1])
        if (positions >= self.max_length).any():
            raise SotoError(f"A prefix cannot be extended past {self.max_length - 1} tokens: the last is never fed")
        x = self.model.embedding(tokens)
        if self.model.positions is not None:
            x = x + self.model.positions[to_device(positions, x.device)]
        return x[:, :, None].expand(-1, -1, count_branches(cache.guidance), -1)

    def _feed(self, cache: FlexARCache, x: Tensor) -> FlexARCache:
        """Run the next position of every row and branch, from its input [B, G, D]."""
        return self.stepper(cache, x, partial(_guided, cache.guidance)) if len(cache) else cache

    def _text(self, prompts: Sequence[EncodedPrompt], branches: int) -> list[TextAttention]:
        if self._encode is None:
            return []
        return [TextAttention(branch) for branch in [prompts, self._empty * len(prompts)][:branches]]


def _guided(guidance: float, output: Tensor) -> Tensor:
    """Combine the branches [B, G, D]. The head is affine, so guiding its input equals guiding the logits."""
    return torch.lerp(output[:, -1], output[:, 0], guidance)
