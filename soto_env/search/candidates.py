"""From the prior's logits to candidate tokens and longer prefixes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from soto_env.protocols import ExtendsMany, Prior, PriorCache
from soto_env.randomness import draw_distinct, mix
from soto_env.search.config import EnvSettings
from soto_env.search.ledger import Costs, Ledger
from soto_env.search.state import CacheOwners, Proposal, State, merge
from soto_env.search.stateful import StatefulDecoder

CPU_LOGITS = 2**19  # How many a CPU turns into draws at once, so that they stay in its cache.
PARALLEL_LOGITS = 2**26  # How many one parallel pass of the prior may return: 256 MB.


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
        drawn = self._draw(*self._next(state, lengths), min(count, self.vocab_size), greedy=False)
        padding = (0, count - drawn.mask.shape[1])
        mask = torch.nn.functional.pad(drawn.mask, padding)
        if self.prior is not None and self.settings.coverage < 1:
            mask[:, 1 : drawn.mask.shape[1]] &= drawn.logprobs.exp().cumsum(1)[:, :-1] < self.settings.coverage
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
            if drawn := getattr(self.decoder.detokenizer, "last_logprobs", None):
                logprobs = drawn(cache)
        return replace(
            stem,
            tokens=stem.tokens.scatter(1, stem.lengths[:, None], tokens[:, None]),
            lengths=stem.lengths + 1,
            logprobs=stem.logprobs + logprobs,
            keys=mix(stem.keys, tokens),
            proposal=None,
            decoder_cache=cache,
        )

    def fill(
        self,
        state: State,
        lengths: np.ndarray,
        targets: np.ndarray,
        greedy: bool = False,
        given: Tensor | None = None,
        tolerance: float = math.inf,
    ) -> State:
        """Extend each prefix to its target length, with each node's first candidate or its likeliest token.

        Where `given` [B, N] is not negative that token is taken instead, unless its log-probability is more than
        `tolerance` lower.
        """
        self._charge_drawing(state, lengths, targets)
        rows, finished = np.arange(len(state)), []
        while (growing := lengths < targets).any():
            if not growing.all():
                finished.append((rows[~growing], state[~growing]))
                state, rows, lengths, targets = state[growing], rows[growing], lengths[growing], targets[growing]
                given = None if given is None else given[torch.as_tensor(growing, device=given.device)]
            stem, logits = self._next(state, lengths)
            drawn = self._draw(stem, logits, 1, greedy)
            tokens, logprobs = drawn.tokens[:, 0], drawn.logprobs[:, 0]
            if given is not None:
                wanted = given.gather(1, stem.lengths[:, None])[:, 0]
                own = logprobs if logits is None else self._logprobs(logits, wanted.clamp_min(0))
                kept = (wanted >= 0) & ~(own < logprobs - tolerance)
                tokens, logprobs = wanted.where(kept, tokens), own.where(kept, logprobs)
            state, lengths = self.append(stem, lengths, tokens, logprobs), lengths + 1
        return merge([*finished, (rows, state)], self.owners)

    def read(self, state: State, lengths: np.ndarray, targets: np.ndarray, given: Tensor) -> State:
        """Like `fill` with every token given, in one parallel pass for equally long rows if the prior has one."""
        if not isinstance(self.prior, ExtendsMany) or state.cache is None or not len(state):
            return self.fill(state, lengths, targets, given=given)
        self._charge_drawing(state, lengths, targets)
        parts = []
        given = given.where(torch.arange(given.shape[1], device=given.device) >= state.lengths[:, None], state.tokens)
        for start, end in sorted({*zip(lengths.tolist(), targets.tolist(), strict=True)}):
            alike = np.flatnonzero((lengths == start) & (targets == end))
            size = max(PARALLEL_LOGITS // (max(end - start, 1) * self.vocab_size), 1)
            for rows in np.array_split(alike, math.ceil(len(alike) / size)):
                tokens = given[torch.as_tensor(rows, device=given.device), :end]
                parts.append((rows, self._read(state[rows], start, tokens) if end > start else state[rows]))
        return merge(parts, self.owners)

    def _read(self, state: State, start: int, tokens: Tensor) -> State:
        """Take rows of length `start` to the end of `tokens` [B, L]."""
        prior, cache = self.prior, state.cache
        assert isinstance(prior, ExtendsMany) and cache is not None
        logprobs = [] if start else [self._logprobs(prior.logits(cache), tokens[:, 0])[:, None]]
        if (first := max(start, 1)) < tokens.shape[1]:
            cache, logits = prior.extend_many(cache, tokens[:, first - 1 : -1])
            logprobs.append(self._logprobs(logits.flatten(0, 1), tokens[:, first:].flatten()).view(len(tokens), -1))
        for length, column in enumerate(torch.cat(logprobs, 1).T, start):
            state = self.append(self._prepare(state), np.full(len(state), length), tokens[:, length], column)
        return replace(state, cache=cache)

    def _logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Return the log-probability of `tokens` [B] under the distribution that they would be drawn from."""
        settings = self.settings
        if settings.temperature and (settings.top_k or 0 < settings.top_p < 1):
            logprobs = filtered_probs(logits, settings.temperature, settings.top_k, settings.top_p).log()
        else:
            logprobs = (logits / (settings.temperature or 1)).log_softmax(-1)
        return logprobs.gather(1, tokens[:, None])[:, 0]

    def _next(self, state: State, lengths: np.ndarray) -> tuple[State, Tensor | None]:
        """Return the stems that are ready for a token, and that token's logits unless the prior is uniform."""
        stem = self._prepare(self._feed(replace(state, proposal=None), lengths))
        return stem, None if self.prior is None or stem.cache is None else self.prior.logits(stem.cache)

    def _prepare(self, state: State) -> State:
        if self.decoder is None or state.decoder_cache is None:
            return state
        return replace(state, decoder_cache=self.decoder.prepare(state.decoder_cache, state.lengths))

    def _draw(self, stem: State, logits: Tensor | None, count: int, greedy: bool) -> Proposal:
        settings = self.settings
        if logits is None:
            probs = stem.logprobs.new_full((1, self.vocab_size), 1 / self.vocab_size).expand(len(stem), -1)
            return Proposal(*_sample(probs, stem.keys, count), stem)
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
            self.ledger.charge(state.accounts, self.costs.drawing(start, end))
            self.ledger.prior_tokens += count * (self.prior is not None)
