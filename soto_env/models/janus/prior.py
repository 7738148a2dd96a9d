"""Janus's language model as a `Prior`.

transformers' caches change in place and hold rows of one length, so its Llama's layers run here over FlexAR's cache,
which forks and joins by reference. A row starts with its prompt; both guidance branches have the same length.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from soto_env.errors import SotoError
from soto_env.models.devices import attention_backends
from soto_env.models.flexar.config import FlexARConfig
from soto_env.models.flexar.decoding import Chunk, Feed
from soto_env.models.flexar.prior import count_branches, own_cache
from soto_env.models.flexar.stepping import Stepper
from soto_env.models.flexar.text import distinct
from soto_env.models.janus.release import HEAD, TRUNK, Janus
from soto_env.models.kv_cache import FlexARCache, Store, to_device
from soto_env.models.loading import reading
from soto_env.protocols import PriorCache

TEMPLATE = "<|User|>: {}\n\n<|Assistant|>:"
MARKERS = ("<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5c\u2581pad\u2581\uff5c>", "<begin_of_image>")
MAX_PROMPT_TOKENS = 1472  # With an image's 576, a row has up to 2048 positions.


def cache_shape(janus: Janus) -> FlexARConfig:
    """Describe the language model to FlexAR's cache, which reads the depth, the heads and the length."""
    text = janus.config.text_config
    return FlexARConfig(
        vocab_size=janus.vocab_size,
        max_length=MAX_PROMPT_TOKENS + janus.max_length,
        width=text.num_attention_heads * text.head_dim,
        depth=text.num_hidden_layers,
        heads=text.num_attention_heads,
        mlp_width=text.intermediate_size,
        text_width=text.hidden_size,
    )


class JanusPrompts:
    """Turns a prompt into the ids of both guidance branches."""

    def __init__(self, janus: Janus) -> None:
        path = janus.files.fetch("tokenizer.json") / "tokenizer.json"
        from transformers import PreTrainedTokenizerFast

        with reading(path):  # The file as it stands: a model's own class may rebuild its splitting rules.
            self._tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
        vocabulary = self._tokenizer.get_vocab()
        if missing := [token for token in (*MARKERS, "<|User|>") if token not in vocabulary]:
            raise SotoError(f"{janus.files.source} is not a Janus-Pro: its tokenizer lacks {missing[0]!r}.")
        self._first, self._pad, self._last = (vocabulary[token] for token in MARKERS)

    def __call__(self, prompt: str) -> tuple[list[int], list[int]]:
        text = self._tokenizer.encode(TEMPLATE.format(prompt.strip()), add_special_tokens=False)
        if len(text) + 2 > MAX_PROMPT_TOKENS:
            raise SotoError(f"A prompt takes {len(text) + 2} tokens; Janus's limit here is {MAX_PROMPT_TOKENS}.")
        blank = [self._first, *[self._pad] * len(text), self._last]  # These pads are attended to.
        return [self._first, *text, self._last] if prompt else blank, blank


class JanusPrior:
    """Its caches hold each branch's last hidden state [B, G, D], since the head is not linear."""

    def __init__(self, janus: Janus, device: torch.device, dtype: torch.dtype) -> None:
        from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

        self._rotate = apply_rotary_pos_emb
        self.vocab_size, self.max_length = janus.vocab_size, janus.max_length
        self._prompts, self._shape, self._device = JanusPrompts(janus), cache_shape(janus), device
        janus.load(TRUNK, device, dtype)
        janus.load(HEAD, device, torch.float32)  # Logits in half precision would tie.
        self._model, self._llama = janus.model, janus.model.language_model
        self._llama.rotary_emb = type(self._llama.rotary_emb)(self._llama.config).to(device)  # Not in the file.
        used = (self._llama.layers, self._model.generation_aligner, self._model.generation_head)
        self._products = sum(weight.numel() for part in used for weight in part.parameters() if weight.ndim == 2)
        self.stepper = Stepper(self._trunk)

    @torch.inference_mode()
    def start(self, prompts: Sequence[str], guidance: float) -> FlexARCache:
        """Return one empty prefix for each prompt. The empty string is the unconditional prompt."""
        unique, which = distinct(prompts)
        branches, encoded = count_branches(guidance), [self._prompts(prompt) for prompt in unique or [""]]
        lengths = np.array([len(pair[0]) for pair in encoded])
        rows, longest = len(encoded), int(lengths.max())
        ids = np.zeros((rows, longest, branches), np.int64)  # Attention is causal, so padding at the end is unseen.
        for row, pair in zip(ids, encoded, strict=True):
            row[: len(pair[0])] = np.transpose(pair[:branches])
        x = self._llama.embed_tokens(to_device(ids, self._device).flatten(0, 1))
        store = Store(self._shape, rows, branches, x)
        store.reserve(longest)
        store.filled[:] = lengths
        with attention_backends(x):
            hidden = self._trunk(x, Chunk(store, np.arange(rows), np.zeros(rows, np.int64), longest))
        hidden = hidden[to_device(np.arange(rows) * longest + lengths - 1, self._device)]
        cache = FlexARCache(guidance, hidden, np.full(rows, None), np.full(rows, store), store.take_rows(rows), lengths)
        return cache[torch.from_numpy(which)]

    @torch.inference_mode()
    def extend(self, cache: PriorCache, tokens: Tensor) -> FlexARCache:
        """Append `tokens` [B], one to each row."""
        cache = own_cache(cache)
        return self.stepper(cache, self._inputs(cache, tokens), lambda output: output) if len(cache) else cache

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

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the float32 embeddings of each prompt's tokens [B, M, D], and a mask [B, M] of the real positions."""
        ids = pad_sequence([torch.tensor(self._prompts(prompt)[0]) for prompt in prompts], True, -1).to(self._device)
        return self._llama.embed_tokens(ids.clamp(min=0)).float(), ids >= 0

    def flops(self, position: int, guidance: float) -> float:
        """Return the cost of one row's logits. Work that depends on the prompt's length is left out."""
        attention = 2 * self._shape.depth * self._shape.width * (position + 1)
        return 2.0 * count_branches(guidance) * (self._products + attention)

    def _inputs(self, cache: FlexARCache, tokens: Tensor) -> Tensor:
        """Embed `tokens` [...] for each guidance branch, as [..., G, D]."""
        x = self._model.generation_aligner(self._model.generation_embeddings(tokens))
        return x[..., None, :].expand(*tokens.shape, count_branches(cache.guidance), -1)

    def _logits(self, hidden: Tensor, guidance: float) -> Tensor:
        logits = self._model.generation_head(hidden)
        return torch.lerp(logits[..., -1, :], logits[..., 0, :], guidance)

    def _trunk(self, x: Tensor, feed: Feed) -> Tensor:
        """Run the layers on [B, G, D]. The residual stream is float32."""
        cos, sin = self._llama.rotary_emb(x, feed.positions[:, None])
        x, dtype = x.float(), x.dtype
        for index, layer in enumerate(self._llama.layers):
            own, normed = layer.self_attn, _normed(layer.input_layernorm, x).to(dtype)
            q, k, v = (part(normed).unflatten(-1, (-1, own.head_dim)) for part in (own.q_proj, own.k_proj, own.v_proj))
            q, k = self._rotate(q, k, cos, sin, unsqueeze_dim=2)
            x = x + own.o_proj(feed.attend_tokens(index, q, k, v, own.scaling).flatten(-2))
            x = x + layer.mlp(_normed(layer.post_attention_layernorm, x).to(dtype))
        return _normed(self._llama.norm, x)


def _normed(norm: Any, x: Tensor) -> Tensor:
    """Apply a `LlamaRMSNorm` in two kernels, where its own code takes six."""
    return F.rms_norm(x, x.shape[-1:], eps=norm.variance_epsilon) * norm.weight
