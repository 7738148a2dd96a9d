"""The value network of policies in format version 1. It still runs, but is no longer trained.

Shapes: B prefixes of up to N tokens with F features each, K candidates, prompts of M parts with E numbers each.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from soto_agents.policy_files import WorldStamp
from soto_agents.value.critic import Critic, Memory
from soto_env.search import Simulator
from soto_env.search.state import Proposal
from soto_env.settings import Settings
from soto_env.tasks import Task


class ValueShape(Settings):
    """The size of a value network.

    Attributes:
        parts: A prompt's embedding is this many parts of one size, such as its phrases.
        width: Of a token's vector.
        hidden: Of the layers that read the prefix.
        words: The most (position, token) pairs that get a profile and a vector of their own.
    """

    parts: Annotated[int, Field(ge=1, le=4096)] = 1
    width: Annotated[int, Field(ge=1, le=4096)] = 32
    hidden: Annotated[int, Field(ge=1, le=4096)] = 128
    words: Annotated[int, Field(ge=1, le=100_000_000)] = 8192


class ValueNetwork(Critic):
    """Predicts a prefix's final score, and its own, from a sum over its tokens, so a candidate costs one more term.

    A token's *profile* is the mean embedding of the prompts that it was recorded with. Its product with a part of the
    prompt says whether the token is about that part. Counting gives in one pass what scores would teach slowly.

    Attributes:
        keys: [words], rising: position * vocab_size + token, for the pairs that have a profile.
        profiles: [words + 1, E]. The last one is zero, for all other pairs.
        scale: The scores' mean and standard deviation.
    """

    keys: Tensor
    profiles: Tensor
    scale: Tensor

    def __init__(self, shape: ValueShape, world: WorldStamp) -> None:
        super().__init__()
        self.shape, self.vocab_size = shape, world.vocab_size
        width, hidden, size = shape.width, shape.hidden, world.prompt_features // shape.parts
        self.register_buffer("keys", torch.zeros(shape.words, dtype=torch.long))
        self.register_buffer("profiles", torch.zeros(shape.words + 1, size))
        self.register_buffer("scale", torch.tensor([0.0, 1.0]))
        self.features = nn.Linear(world.token_features, 2 * width)
        self.positions = nn.Embedding(world.max_length, 2 * width)
        self.token = nn.Linear(2 * width, width)
        self.words = nn.Embedding(shape.words + 1, width)
        self.relevance = nn.Parameter(torch.ones(size))
        self.gate = nn.Linear(1, width)
        self.part = nn.Linear(size, 8)
        self.prompt = nn.Linear(8 * shape.parts, hidden + (1 + shape.parts) * width, bias=False)
        self.prefix = nn.Linear(2 * (1 + shape.parts) * width, hidden)
        self.head = nn.Sequential(
            nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, 2)
        )

    def start(self, simulator: Simulator, tasks: Sequence[Task]) -> Memory:
        return [simulator.embed_prompts([task.prompt for task in tasks])]

    def values(
        self, simulator: Simulator, memory: Memory, proposal: Proposal, previous: int, length: int
    ) -> tuple[Tensor, Memory]:
        (prompts,), tokens = memory, torch.cat([proposal.stem.tokens[:, :length], proposal.tokens], 1)
        positions = torch.arange(tokens.shape[1], device=tokens.device).clamp_max(length)
        terms = self.terms(prompts, positions[None], tokens, simulator.token_features(tokens))
        return self(prompts, terms[:, :length].sum(1, keepdim=True) + terms[:, length:])[..., 0], memory

    def terms(self, prompts: Tensor, positions: Tensor, tokens: Tensor, features: Tensor) -> Tensor:
        """Return what `tokens` [B, K] at `positions` add to the sum, as [B, K, (1 + M) * width]."""
        words = self.lookup(positions * self.vocab_size + tokens)
        vectors = self.token(F.silu(self.features(features) + self.positions(positions))) + self.words(words)
        matches = self.profiles[words] @ (self._parts(prompts) * self.relevance).mT
        gates = F.pad(self.gate(matches[..., None]).sigmoid(), (0, 0, 1, 0), value=0.25)
        return (gates * vectors[:, :, None]).flatten(2)

    def forward(self, prompts: Tensor, sums: Tensor) -> Tensor:
        """Return the standardised final score and own score [B, K, 2], given sums of `terms` [B, K, ...]."""
        asked = self.prompt(self.part(self._parts(prompts)).flatten(1))[:, None]
        shift, scale = asked.tensor_split([self.shape.hidden], -1)
        # The product lets the prompt say what matters about each part, such as its being further left.
        return self.head(self.prefix(torch.cat([sums, sums * scale], -1)) + shift)

    def lookup(self, keys: Tensor) -> Tensor:
        """Return the rows of `profiles` for pairs."""
        places = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
        return torch.where(self.keys[places] == keys, places, len(self.keys))

    def flops(self, previous: int, length: int, candidates: int) -> float:
        def cost(*modules: nn.Module) -> int:
            return sum(2 * weight.numel() for module in modules for weight in module.parameters())

        parts = self.shape.parts
        term = cost(self.features, self.token) + parts * (2 * len(self.relevance) + 2 * cost(self.gate))
        once = parts * cost(self.part) + cost(self.prompt)
        return once + (length + candidates) * term + candidates * cost(self.prefix, self.head)

    def _parts(self, prompts: Tensor) -> Tensor:
        return prompts.unflatten(1, (self.shape.parts, -1))
