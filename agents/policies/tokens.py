"""The policy network for `SoTo/Tokens-v0`.

Shapes: B rows, K candidates, N tokens with F features each from a vocabulary of V, and prompts of E coordinates.
"""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from soto_agents.policies.network import Inputs, PolicyNetwork, silent, squash
from soto_agents.policy_files import WorldStamp
from soto_env.models.flops import linear_flops
from soto_env.settings import Settings

WAVES = 12  # The frequencies that code a coordinate's place in the prompt's embedding.


class TokenShape(Settings):
    """The size of a token policy.

    Attributes:
        width: Of a token's vector. Half of it is read from the prompt.
        rank: Of the table that ties tokens to the prompt's coordinates.
        words: How many of the prompt's coordinates a token can attend to: the most unusual ones.
    """

    width: Annotated[int, Field(ge=2, le=4096, multiple_of=2)] = 48
    rank: PositiveInt = 112
    words: PositiveInt = 20


class TokenPolicy(PolicyNetwork):
    """Scores each candidate on its own, so it ignores their order and number. The actor never sees a score.

    A token attends to the prompt's coordinates that it goes with, as `ground` has counted, and reads a learned vector
    from each. Products with the prefix's tokens then say, for example, whether two tokens are about the same thing.

    Attributes:
        token_keys, word_keys: [V, rank] and [E, rank]. Their product is how far, in standard deviations, a coordinate
            lies from its mean when the prior proposes a token.
        moments: [2, E], the mean and standard deviation of each coordinate.
        features: [V, F], standardised.
    """

    token_keys: Tensor
    word_keys: Tensor
    moments: Tensor
    features: Tensor
    places: Tensor

    def __init__(self, world: WorldStamp, shape: TokenShape | None = None) -> None:
        super().__init__()
        shape = shape or TokenShape()
        size, width, half = world.prompt_features, shape.width, shape.width // 2
        self.words, rank = min(shape.words, size), min(shape.rank, size, world.vocab_size)
        self.register_buffer("token_keys", torch.zeros(world.vocab_size, rank))
        self.register_buffer("word_keys", torch.zeros(size, rank))
        self.register_buffer("moments", torch.stack([torch.zeros(size), torch.ones(size)]))
        self.register_buffer("features", torch.zeros(world.vocab_size, world.token_features))
        self.register_buffer("places", torch.zeros(size, 2 * WAVES))
        if not self.places.is_meta:
            frequencies = torch.arange(1, WAVES + 1)
            angles = math.pi * (torch.arange(size)[:, None] + 0.5) / size * frequencies
            self.places = torch.cat([angles.sin(), angles.cos()], 1) * 2 / frequencies.repeat(2).clamp_min(3)

        self.read = nn.Linear(2 * WAVES, half, bias=False)
        nn.init.normal_(self.read.weight, std=0.6)
        self.word_vectors = nn.Parameter(torch.zeros(size, half))
        self.prompt_vectors = nn.Parameter(torch.zeros(size, 2 * width))
        self.token_vectors = nn.Parameter(torch.zeros(world.vocab_size, half))
        widen, narrow = nn.Linear(world.token_features, width), nn.Linear(width, half)
        self.describe = nn.Sequential(widen, nn.SiLU(), narrow)
        nn.init.normal_(narrow.weight, std=2 * width**-0.5)
        self.offsets = nn.Parameter(nn.init.normal_(torch.empty(world.max_length, 2, width), std=0.4))
        self.steps = nn.Parameter(nn.init.normal_(torch.empty(world.max_length + 1, width), std=0.3))

        self.subject, self.quality = nn.Linear(half, width), nn.Linear(half, width)
        self.context = nn.Linear(2 * width, 2 * width)
        self.first = nn.Linear(2 * width + 1, 2 * width)
        self.second = nn.Linear(width, 2 * width)
        self.logit = silent(2 * width, 1)
        self.stop = silent(2 * width, 1)
        self.trust = nn.Parameter(torch.ones(world.max_length + 1))
        self.critic = nn.Sequential(nn.Linear(4 * width + 1, 2 * width), nn.SiLU(), silent(2 * width, 1))

    def forward(self, seen: Inputs, critic: bool = True) -> Tensor:
        lengths, logprobs = seen["length"][:, 0].long(), seen["candidate_logprobs"]
        longest, count = int(lengths.max()), logprobs.shape[1]
        words = F.softshrink(self.standardise(seen["prompt_embedding"])).tanh()
        tokens = torch.cat([seen["tokens"][:, :longest], seen["candidates"]], 1).long()
        prefix, candidates = self._embed(tokens, words).split([longest, count], 1)

        # Two causal convolutions over the prefix: one to match candidates with, and one as context.
        offsets = lengths[:, None] - 1 - torch.arange(longest, device=lengths.device)
        filters = self.offsets[offsets.clamp_min(0)] * (offsets >= 0)[..., None, None]
        match, past = (filters * prefix[:, :, None]).sum(1).unbind(1)
        # Rare coordinates count for less here: their vectors see few rewards, and would mostly add noise.
        spreads = self.moments[1]
        prompt, wishes = ((words * spreads / spreads.mean()) @ self.prompt_vectors).chunk(2, 1)
        context = self.context(torch.cat([prompt + self.steps[lengths], past], 1))

        products = candidates * match[:, None]
        read, own = candidates.chunk(2, 2)
        granted = wishes[:, None] * self.subject(read) * self.quality(own)
        hidden = (
            self.first(torch.cat([candidates + granted, products, squash(logprobs)[..., None] / 2], 2))
            + context[:, None]
        )
        hidden = _gate(hidden)
        hidden = torch.cat([hidden + _gate(self.second(hidden)), products], 2)
        logits = self.logit(hidden)[..., 0] + granted.sum(2) + self.trust[lengths, None] * logprobs

        columns = [logits, self.stop(context) - 2][: 1 + seen["action_mask"].shape[1] - count]
        if critic:
            chances = logits.detach().masked_fill(seen["action_mask"][:, :count] == 0, -torch.inf).softmax(1)
            expected = (chances[..., None] * hidden).sum(1)
            columns.append(self.critic(torch.cat([expected, context, squash(seen["score"])], 1)))
        return torch.cat(columns, 1)

    def standardise(self, prompts: Tensor) -> Tensor:
        """Return how many standard deviations each coordinate of prompts [B, E] lies from its mean."""
        return (prompts - self.moments[0]) / self.moments[1]

    def flops(self, length: int, choices: int) -> float:
        reading = 2 * self.words * (self.token_keys.shape[1] + self.read.out_features)
        once = (
            2 * self.prompt_vectors.numel()
            + self.words * linear_flops(self.read)
            + linear_flops(self.context, self.stop)
        )
        each = linear_flops(self.subject, self.quality, self.first, self.second, self.logit)
        return once + (length + choices) * (reading + linear_flops(self.describe)) + choices * each

    def _embed(self, tokens: Tensor, words: Tensor) -> Tensor:
        """Describe tokens [B, n] in the light of their prompts' `words` [B, E], as [B, n, width]."""
        chosen = words.abs().topk(self.words).indices
        keys = self.word_keys[chosen] * words.gather(1, chosen)[..., None]
        attention = F.softshrink(F.embedding(tokens, self.token_keys) @ keys.mT, 0.15).clamp_min(0).mul(2).tanh()
        values = self.read(self.places[chosen]) + F.embedding(chosen, self.word_vectors)
        own = self.describe(F.embedding(tokens, self.features)) + F.embedding(tokens, self.token_vectors)
        return torch.cat([attention @ values, own], 2)


def _gate(values: Tensor) -> Tensor:
    gates, values = values.chunk(2, -1)
    return F.silu(gates) * values
