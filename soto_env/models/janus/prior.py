"""Janus's language model as a `Prior`.

transformers' caches change in place and hold rows of one length, so its Llama's layers run here over our own cache,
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
from soto_env.models.flexar.decoding import Feed
from soto_env.models.janus.release import HEAD, TRUNK, Janus
from soto_env.models.kv_cache import CacheShape, FlexARCache, to_device
from soto_env.models.loading import reading
from soto_env.models.prompted_prior import PromptedPrior

TEMPLATE = "<|User|>: {}\n\n<|Assistant|>:"
MARKERS = ("<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5c\u2581pad\u2581\uff5c>", "<begin_of_image>")
MAX_PROMPT_TOKENS = 1472  # With an image's 576, a row has up to 2048 positions.


def cache_shape(janus: Janus) -> CacheShape:
    text = janus.config.text_config
    return CacheShape(
        text.num_hidden_layers, text.num_attention_heads, text.head_dim, MAX_PROMPT_TOKENS + janus.max_length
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


class JanusPrior(PromptedPrior):
    def __init__(self, janus: Janus, device: torch.device, dtype: torch.dtype) -> None:
        from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

        self._rotate = apply_rotary_pos_emb
        self.vocab_size, self.max_length = janus.vocab_size, janus.max_length
        self._prompts = JanusPrompts(janus)
        janus.load(TRUNK, device, dtype)
        janus.load(HEAD, device, torch.float32)  # Logits in half precision would tie.
        self._model, self._llama = janus.model, janus.model.language_model
        self._llama.rotary_emb = type(self._llama.rotary_emb)(self._llama.config).to(device)  # Not in the file.
        used = (self._llama.layers, self._model.generation_aligner, self._model.generation_head)
        products = sum(weight.numel() for part in used for weight in part.parameters() if weight.ndim == 2)
        super().__init__(cache_shape(janus), device, dtype, products)

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the float32 embeddings of each prompt's tokens [B, M, D], and a mask [B, M] of the real positions."""
        ids = pad_sequence([torch.tensor(self._prompts(prompt)[0]) for prompt in prompts], True, -1).to(self._device)
        return self._llama.embed_tokens(ids.clamp(min=0)).float(), ids >= 0

    def _prompt_inputs(self, prompt: str) -> Tensor:
        return self._llama.embed_tokens(to_device(np.array(self._prompts(prompt)), self._device).T)

    def _token_inputs(self, cache: FlexARCache, tokens: Tensor) -> Tensor:
        return self._model.generation_aligner(self._model.generation_embeddings(tokens))

    def _head(self, hidden: Tensor) -> Tensor:
        return self._model.generation_head(hidden)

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
