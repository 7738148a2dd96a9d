"""From the prior's logits to candidate tokens and longer prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from soto_env.protocols import Prior, PriorCache
from soto_env.randomness import draw_distinct, mix
from soto_env.search.config import EnvSettings
from soto_env.search.ledger import Costs, Ledger
from soto_env.search.state import CacheOwners, Proposal, State, merge
from soto_env.search.stateful import StatefulDecoder

CPU_LOGITS = 2**19  # How many a CPU turns into draws at once, so that they stay in its cache.


def filtered_probs(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Return the sampling distribution [B, V]. Tokens that tie at a cut-off are all kept."""
    if temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)).div_(temperature)
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    probs = logits.softmax(-1)
    if 0 < top_p < 1:
        # On a CPU, NumPy sorts many times faster than torch.
        rising = torch.from_numpy(np.sort(probs.numpy())) if probs.is_cpu else probs.sort().values
        falling = rising.flip(-1)
        last_kept = (falling.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
        probs = probs * (probs >= falling.gather(1, last_kept))
        probs = probs / probs.sum(-1, keepdim=True)
    return probs


def _sample(probs: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return distinct tokens [B, count], their log-probabilities, and whether each is real."""
    tokens, real = draw_distinct(probs, keys, count)
    return tokens, probs.gather(1, tokens).log(), real


@dataclass(frozen=True)
class Sampler:
    """Grows prefixes, and keeps the prior and a stateful decoder in step with them. Without a prior, every token
    is equally likely.

    Lengths come as host arrays, so that a run of tokens is drawn without waiting for the device.
    """

    prior: Prior | None
    guidance: float
    vocab_size: int
    settings: EnvSettings
    costs: Costs
    ledger: Ledger
    decoder: StatefulDecoder | None
    owners: CacheOwners

    def start(self, prompts: Sequence[str], device: torch.device) -> PriorCache | None:
        """Return the prior's cache for empty prefixes, encoding each distinct prompt once."""
        if self.prior is None:
            return None
        places: dict[str, int] = {}
        conditional = self.settings.prior == "conditional"
        rows = [places.setdefault(prompt if conditional else "", len(places)) for prompt in prompts]
        return self.prior.start(list(places), self.guidance)[torch.tensor(rows, device=device)]

    def candidates(self, state: State, lengths: np.ndarray, count: int) -> Proposal:
        """Draw `count` distinct next tokens for each row."""
        self._charge_drawing(state, lengths, lengths + 1)
        drawn = self._draw(state, lengths, min(count, self.vocab_size), greedy=False)
        padding = (0, count - drawn.mask.shape[1])
        mask = torch.nn.functional.pad(drawn.mask, padding)
        mask[:, 0] = True
        source = torch.arange(count, device=mask.device) * mask
        return Proposal(drawn.tokens.gather(1, source), drawn.logprobs.gather(1, source), mask, drawn.stem)

    def append(self, stem: State, lengths: np.ndarray, tokens: Tensor, logprobs: Tensor) -> State:
        """Add one token [B] to each stem of a proposal."""
        cache = stem.decoder_cache
        if self.decoder is not None and cache is not None:
            self.ledger.charge(stem.accounts, self.costs.appending(lengths, lengths + 1))
            self.ledger.decoder_passes += len(stem) * self.decoder.passes
            cache = self.decoder.extend(cache, tokens)
        return replace(
            stem,
            tokens=stem.tokens.scatter(1, stem.lengths[:, None], tokens[:, None]),
            lengths=stem.lengths + 1,
            logprobs=stem.logprobs + logprobs,
            keys=mix(stem.keys, tokens),
            proposal=None,
            decoder_cache=cache,
        )

    def fill(self, state: State, lengths: np.ndarray, targets: np.ndarray, greedy: bool = False) -> State:
        """Extend each prefix to its target length, with each node's first candidate or its likeliest token."""
        self._charge_drawing(state, lengths, targets)
        rows, finished = np.arange(len(state)), []
        while (growing := lengths < targets).any():
            if not growing.all():
                finished.append((rows[~growing], state[~growing]))
                state, rows, lengths, targets = state[growing], rows[growing], lengths[growing], targets[growing]
            drawn = self._draw(state, lengths, 1, greedy)
            state = self.append(drawn.stem, lengths, drawn.tokens[:, 0], drawn.logprobs[:, 0])
            lengths = lengths + 1
        return merge([*finished, (rows, state)], self.owners)

    def _draw(self, state: State, lengths: np.ndarray, count: int, greedy: bool) -> Proposal:
        stem = self._feed(replace(state, proposal=None), lengths)
        if self.decoder is not None and stem.decoder_cache is not None:
            stem = replace(stem, decoder_cache=self.decoder.prepare(stem.decoder_cache, stem.lengths))
        settings = self.settings
        if self.prior is None or stem.cache is None:
            probs = stem.logprobs.new_full((1, self.vocab_size), 1 / self.vocab_size).expand(len(stem), -1)
            return Proposal(*_sample(probs, stem.keys, count), stem)
        logits = self.prior.logits(stem.cache)
        if greedy or settings.temperature == 0:
            logprobs, tokens = logits.log_softmax(-1).topk(count)
            return Proposal(tokens, logprobs, logprobs.isfinite(), stem)
        size = max(CPU_LOGITS // self.vocab_size if logits.is_cpu else len(stem), 1)
        parts = [
            _sample(filtered_probs(part, settings.temperature, settings.top_k, settings.top_p), keys, count)
            for part, keys in zip(logits.split(size), stem.keys.split(size), strict=True)
        ]
        tokens, logprobs, real = map(torch.cat, zip(*parts, strict=True))
        return Proposal(tokens, logprobs, real, stem)

    def _feed(self, state: State, lengths: np.ndarray) -> State:
        """Give the prior each row's last token."""
        empty = lengths == 0
        if self.prior is None or state.cache is None or empty.all():
            return state
        if empty.any():
            fed = self._feed(state[~empty], lengths[~empty])
            return merge([(np.flatnonzero(empty), state[empty]), (np.flatnonzero(~empty), fed)], self.owners)
        last = state.tokens.gather(1, state.lengths[:, None] - 1)[:, 0]
        return replace(state, cache=self.prior.extend(state.cache, last))

    def _charge_drawing(self, state: State, start: np.ndarray, end: np.ndarray) -> None:
        if (self.prior is not None or self.decoder is not None) and (count := int((end - start).sum())):
            self.ledger.prior_tokens += count * (self.prior is not None)
            self.ledger.charge(state.accounts, self.costs.drawing(start, end))
