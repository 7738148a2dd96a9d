"""From prompts to cross-attention's keys and values, once for each prompt."""

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar.network import FlexAR
from soto_env.models.kv_cache import Indices, to_device
from soto_env.models.loading import load_tokenizer, reading
from soto_env.models.pretrained import Pretrained

CACHE_BYTES = 256 * 2**20
PROMPTS_PER_BATCH = 128

Item = TypeVar("Item", bound=Hashable)


class TextEncoder(Protocol):
    def encode(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return hidden states [P, M, E] and a mask [P, M] of the real positions. Even "" has one or more."""


def t5_source(name: str | Path) -> Pretrained:
    return Pretrained(name, "Apache-2.0" if str(name).startswith("google/flan-t5-") else None)


def empty_t5(source: Pretrained) -> Any:
    """Build a T5's encoder on the meta device, from its config alone."""
    folder = source.fetch()  # A repository that is not there should not cost the import.
    from transformers import T5Config, T5EncoderModel

    with reading(folder), empty_weights():
        return T5EncoderModel(source.config(T5Config)).encoder


def _stored_name(key: str) -> str:
    return "shared.weight" if key == "embed_tokens.weight" else f"encoder.{key}"


class T5Encoder:
    """A T5 encoder from the hub or a folder. `max_length` counts tokens, the final one included."""

    def __init__(
        self, name: str | Path, max_length: int | None, device: torch.device | str, dtype: torch.dtype
    ) -> None:
        source = t5_source(name)
        self.model = empty_t5(source)
        self.tokenizer, self.device = load_tokenizer(name, source.licence), torch.device(device)
        source.load(self.model, _stored_name, device, dtype, copies=("encoder.embed_tokens.weight",))
        self.max_length = max_length or self.tokenizer.model_max_length

    def encode(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        batch = self.tokenizer(
            list(prompts), padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        if any(encoding.overflowing for encoding in batch.encodings):
            warnings.warn(f"The prior reads only the first {self.max_length} tokens of a prompt.", stacklevel=1)
        ids, mask = batch.input_ids.to(self.device), batch.attention_mask.to(self.device)
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state, batch.attention_mask.bool()


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    """The keys and values of a prompt's M real positions [M, blocks, 2, H, d], and its mean hidden state [E]."""

    keys_values: Tensor
    pooled: Tensor


def distinct(items: Sequence[Item]) -> tuple[list[Item], Indices]:
    """Return the different items in order of appearance, and each item's index among them."""
    index = {item: place for place, item in enumerate(dict.fromkeys(items))}
    return list(index), np.fromiter(map(index.__getitem__, items), np.int64, len(items))


class PromptCache:
    """Encodes prompts, and remembers the most recently used up to `CACHE_BYTES`."""

    def __init__(self, model: FlexAR, encoder: TextEncoder) -> None:
        self.model, self.encoder = model, encoder
        self._known: OrderedDict[str, EncodedPrompt] = OrderedDict()
        self._bytes = 0

    def __call__(self, prompts: Sequence[str]) -> list[EncodedPrompt]:
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._known]
        for first in range(0, len(new), PROMPTS_PER_BATCH):
            self._encode(new[first : first + PROMPTS_PER_BATCH])
        for prompt in prompts:
            self._known.move_to_end(prompt)
        encoded = [self._known[prompt] for prompt in prompts]
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._known.popitem(last=False)[1].keys_values.nbytes
        return encoded

    @torch.inference_mode()
    def _encode(self, prompts: list[str]) -> None:
        hidden, mask = self.encoder.encode(prompts)
        real, width, like = mask.bool().cpu().numpy(), self.model.config.text_width, self.model.start
        if hidden.shape[-1] != width:
            raise SotoError(f"The text encoder's width is {hidden.shape[-1]}, but this FlexAR needs {width}")
        lengths = real.sum(axis=1).tolist()
        if 0 in lengths:
            raise SotoError(f"The text encoder gave no positions for {prompts[lengths.index(0)]!r}")
        hidden = hidden.flatten(0, 1)[to_device(np.flatnonzero(real), hidden.device)].to(like.device)
        layers = self.model.text_keys_values(hidden)
        table = torch.stack([torch.stack(pair, dim=1) for pair in layers], dim=1)
        for prompt, part, states in zip(prompts, table.split(lengths), hidden.split(lengths), strict=True):
            # A view would keep the whole batch's table alive.
            self._known[prompt] = EncodedPrompt(part.clone(), states.float().mean(dim=0))
            self._bytes += part.nbytes
