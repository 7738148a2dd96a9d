"""LlamaGen as a `Prior`."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from soto_env.models.flexar.decoding import Feed
from soto_env.models.flexar.labels import class_label
from soto_env.models.flexar.text import TextEncoder
from soto_env.models.flops import linear_flops
from soto_env.models.kv_cache import FlexARCache, to_device
from soto_env.models.llamagen.network import Classes, LlamaGen
from soto_env.models.prompted_prior import PromptedPrior
from soto_env.models.rotary import grid_turns

REMEMBERED_PROMPTS = 64


def clean_caption(prompt: str) -> str:
    """Apply the parts of the authors' caption cleaning that ordinary prose meets: case, brackets and spacing."""
    return " ".join(re.sub(r"[#&@~()\[\]{}|/*]", " ", prompt.lower()).split())


class LlamaGenPrior(PromptedPrior):
    """An input has one channel beyond the model's width: its row of the rotary table.

    That row depends on the prompt's length, and a recorded step can read only its input. Row 0 serves the whole
    prompt and is zero, as in the authors' model, so the prompt's queries and keys are zero.
    """

    def __init__(self, model: LlamaGen, text_encoder: TextEncoder | None) -> None:
        config, device = model.config, model.output.weight.device
        super().__init__(config.cache_shape, device, model.dtype, linear_flops(model.layers, model.output) / 2)
        self.model, self._text = model, text_encoder
        self.vocab_size, self.max_length = config.vocab_size, config.side**2
        turns = grid_turns(torch.arange(config.side, device=device), self._shape.head_size)
        self._turns = torch.cat([torch.zeros_like(turns[:1]), turns])
        self._embed = lru_cache(REMEMBERED_PROMPTS)(self._embed_anew)

    def encode_prompts(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return what the transformer reads of each prompt [B, M, D], and a mask [B, M] of the real positions."""
        rows = [self._embed(prompt)[:, 0] for prompt in prompts]
        masks = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
        return pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True)

    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return the mean of each prompt's vectors [B, D]."""
        return torch.stack([self._embed(prompt)[:, 0].mean(0) for prompt in prompts])

    @torch.no_grad()
    def _embed_anew(self, prompt: str) -> Tensor:
        embed = self.model.cls_embedding
        if isinstance(embed, Classes):
            table = embed.embedding_table.weight
            return torch.stack([table[class_label(prompt, len(table) - 1)], table[-1]])[None]
        assert self._text is not None
        return embed(self._text.encode([clean_caption(prompt)])[0][0] if prompt else None)

    def _prompt_inputs(self, prompt: str) -> Tensor:
        return F.pad(self._embed(prompt), (0, 1))

    def _token_inputs(self, cache: FlexARCache, tokens: Tensor) -> Tensor:
        rows = (cache.positions - cache.prompts.astype(np.int64))[:, None] + np.arange(tokens.shape[1]) + 1
        return torch.cat([self.model.tok_embeddings(tokens), to_device(rows, self._device)[..., None]], dim=-1)

    def _trunk(self, x: Tensor, feed: Feed) -> Tensor:
        return self.model.trunk(x[..., :-1], self._turns[x[:, 0, -1].long()], feed)

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.output(hidden)
