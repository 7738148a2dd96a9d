"""The prior of a decoder-only transformer whose sequence begins with its prompt, as in Janus and LlamaGen."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from soto_env.models.devices import attention_backends
from soto_env.models.flexar.decoding import Chunk, Feed
from soto_env.models.flexar.prior import count_branches, own_cache
from soto_env.models.flexar.stepping import Stepper
from soto_env.models.flexar.text import distinct
from soto_env.models.kv_cache import CacheShape, FlexARCache, Store, to_device
from soto_env.protocols import PriorCache


class PromptedPrior(ABC):
    """Its caches hold each guidance branch's last hidden state [B, G, D], and the length of each row's prompt.

    Args:
        dtype: That of the keys and values.
        products: The multiplications of one position's pass through the linear layers.
    """

    vocab_size: int
    max_length: int

    def __init__(self, shape: CacheShape, device: torch.device, dtype: torch.dtype, products: float) -> None:
        self._shape, self._device, self._dtype, self._products = shape, device, dtype, products
        self.stepper = Stepper(self._trunk)

    @abstractmethod
    def _prompt_inputs(self, prompt: str) -> Tensor:
        """Embed a prompt and its unconditional twin of the same length, as [M, 2, D]."""

    @abstractmethod
    def _token_inputs(self, cache: FlexARCache, tokens: Tensor) -> Tensor:
        """Embed the next `tokens` [B, L] of each row, as [B, L, D]."""

    @abstractmethod
    def _trunk(self, x: Tensor, feed: Feed) -> Tensor:
        """Run the layers on [B, G, D]."""

    @abstractmethod
    def _head(self, hidden: Tensor) -> Tensor:
        """Map the trunk's outputs to float32 logits."""

    @torch.inference_mode()
    def start(self, prompts: Sequence[str], guidance: float) -> FlexARCache:
        """Return one empty prefix for each prompt. The empty string is the unconditional prompt."""
        unique, which = distinct(prompts)
        branches = count_branches(guidance)
        inputs = [self._prompt_inputs(prompt)[:, :branches] for prompt in unique or [""]]
        lengths = np.array([len(part) for part in inputs])
        rows, longest = len(inputs), int(lengths.max())
        x = pad_sequence(inputs, batch_first=True).flatten(0, 1)  # Attention is causal, so the padding is unseen.
        store = Store(self._shape, rows, branches, x.new_empty(0, dtype=self._dtype))
        store.reserve(longest)
        store.filled[:] = lengths
        with attention_backends(x):
            hidden = self._trunk(x, Chunk(store, np.arange(rows), np.zeros(rows, np.int64), longest))
        hidden = hidden[to_device(np.arange(rows) * longest + lengths - 1, self._device)]
        stores = np.full(rows, store)
        cache = FlexARCache(guidance, hidden, lengths.astype(object), stores, store.take_rows(rows), lengths)
        return cache[torch.from_numpy(which)]

    @torch.inference_mode()
    def extend(self, cache: PriorCache, tokens: Tensor) -> FlexARCache:
        """Append `tokens` [B], one to each row."""
        cache = own_cache(cache)
        if not len(cache):
            return cache
        return self.stepper(cache, self._inputs(cache, tokens[:, None])[:, 0], lambda output: output)

    @torch.inference_mode()
    def extend_many(self, cache: PriorCache, tokens: Tensor) -> tuple[FlexARCache, Tensor]:
        """Append `tokens` [B, L] in one pass. Return the cache, and the logits that follow each token [B, L, V]."""
        cache = own_cache(cache)
        cache, hidden = self.stepper.many(cache, self._inputs(cache, tokens), lambda output: output)
        return cache, self._logits(hidden, cache.guidance)

    @torch.no_grad()
    def logits(self, cache: PriorCache) -> Tensor:
        """Return the guided logits of each row's next token, as float32 [B, V]."""
        cache = own_cache(cache)
        return self._logits(cache.hidden, cache.guidance)

    def join(self, caches: Sequence[PriorCache]) -> FlexARCache:
        """Concatenate the rows of caches that were started with the same guidance."""
        return FlexARCache.join([own_cache(cache) for cache in caches])

    def flops(self, position: int, guidance: float) -> float:
        """Return the cost of one row's logits. Work that depends on the prompt's length is left out."""
        shape = self._shape
        attention = 2 * shape.depth * shape.heads * shape.head_size * (position + 1)
        return 2.0 * count_branches(guidance) * (self._products + attention)

    def _inputs(self, cache: FlexARCache, tokens: Tensor) -> Tensor:
        return self._token_inputs(cache, tokens)[:, :, None].expand(-1, -1, count_branches(cache.guidance), -1)

    def _logits(self, hidden: Tensor, guidance: float) -> Tensor:
        logits = self._head(hidden)
        return torch.lerp(logits[..., -1, :], logits[..., 0, :], guidance)
