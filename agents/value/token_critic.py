"""The critic for worlds of learned tokens. Each token adds to a slot for each word of the prompt that it matches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_agents.policy_files import WorldStamp
from soto_agents.recordings import Nodes
from soto_agents.value.critic import FittedCritic, Layout, Memory, chunks
from soto_agents.value.matching import GATES, Matcher
from soto_env.models.flops import linear_flops
from soto_env.search import Simulator
from soto_env.search.state import Proposal
from soto_env.tasks import Task

WORD_SIZE = 16  # What the critic keeps of each word, besides which tokens match it.
CUTS = 3  # Prefixes of each node that a step trains on, besides the whole.


class TokenCritic(FittedCritic):
    """An MLP reads the prompt and the sum of the tokens' terms, so a candidate costs one more term and that MLP.

    A term has a slot for each of the M words, one that every token fills, and one for tokens that match any word.

    Attributes:
        ids: [words], rising: the tokens with vectors and profiles of their own. All others share the last row.
        feature_moments: [2, F], the mean and standard deviation of the tokens' features.
    """

    ids: Tensor
    feature_moments: Tensor

    def __init__(self, layout: Layout, world: WorldStamp) -> None:
        super().__init__(layout)
        width, hidden, outputs = layout.width, self.hidden, len(self.center)
        self.term_size = (layout.text[0] + 2) * width
        self.register_buffer("ids", torch.zeros(layout.words, dtype=torch.long))
        self.register_buffer("feature_moments", torch.ones(2, world.token_features))
        self.matcher = Matcher(layout.words + 1, layout.text[1])
        self.features, self.token = _linear(world.token_features, 2 * width), _linear(2 * width, width)
        self.positions = nn.Embedding(min(layout.horizon or world.max_length, world.max_length), 2 * width)
        self.vectors = nn.Parameter(torch.zeros(layout.words + 1, width))
        # At first, each channel of a slot opens with one of the gates.
        self.channels = nn.Parameter(
            torch.tensor([[float(c % GATES == g) for c in range(width)] for g in range(GATES)])
        )
        self.word = _linear(self.matcher.profiles.shape[1], WORD_SIZE, gain=0.3)
        self.prompt = _linear(layout.text[0] * WORD_SIZE, hidden + self.term_size)
        self.prefix = _linear(2 * self.term_size, hidden)
        layers = (layer for _ in range(layout.depth) for layer in (_linear(hidden, hidden), nn.SiLU()))
        self.trunk = nn.Sequential(nn.SiLU(), *layers)
        self.final, self.own = _linear(hidden, outputs), _linear(hidden, outputs)

    def calibrate(self, nodes: Nodes, rows: Tensor) -> None:
        assert nodes.relabelled is not None
        super().calibrate(nodes, rows)
        spreads = nodes.features.std(0, correction=0).clamp_min(1e-3)
        self.feature_moments = torch.stack([nodes.features.mean(0), spreads])
        rows = rows[~nodes.relabelled[rows]]
        tokens, (tasks, owners) = nodes.tokens[rows, : self.horizon], nodes.owners[rows].unique(return_inverse=True)
        real = torch.arange(tokens.shape[1]) < nodes.lengths[rows, None]
        counts = torch.searchsorted(nodes.ids, tokens[real]).bincount(minlength=len(nodes.ids))
        self.ids = nodes.ids[counts.argsort(descending=True, stable=True)[: len(self.ids)]].sort().values
        pairs = (owners[:, None].expand_as(real)[real], self._rows(tokens[real]))
        self.matcher.count(*self.read_recorded(nodes, tasks), *pairs)

    def start(self, simulator: Simulator, tasks: Sequence[Task]) -> Memory:
        words, goals = self.matcher.words(*self.read(simulator, tasks)), self.goals(simulator, tasks)
        readout = goals @ torch.cat([self.final.weight, self.final.bias[:, None]], 1)
        return [words, self._describe(words), readout, words.new_zeros(len(words), 1, self.term_size)]

    def values(
        self, simulator: Simulator, memory: Memory, proposal: Proposal, previous: int, length: int
    ) -> tuple[Tensor, Memory]:
        words, prompts, readout, sums = memory
        positions = torch.arange(length + 1, device=words.device)
        if length:
            tokens = proposal.stem.tokens[:, max(previous, 0) : length]
            terms = self._terms(words, positions[max(previous, 0) : length], tokens, simulator.token_features(tokens))
            sums = sums + terms.sum(1, keepdim=True)
        values = []
        for rows in chunks(proposal, 4 * self.term_size):
            tokens = proposal.tokens[rows]
            terms = self._terms(words[rows], positions[length:], tokens, simulator.token_features(tokens))
            hidden = self(prompts[rows], sums[rows] + terms)
            values.append((hidden @ readout[rows, :-1, None])[..., 0] + readout[rows, -1:])
        return torch.cat(values), [words, prompts, readout, sums]

    def flops(self, previous: int, length: int, candidates: int) -> float:
        words, rank = self.layout.text[0], self.matcher.profiles.shape[1]
        word = 2 * self.matcher.whitening.numel() + linear_flops(self.word)
        start = words * word + linear_flops(self.prompt, self.final) + 2 * len(self.center) if previous < 0 else 0
        term = 2 * words * (rank + self.channels.numel()) + linear_flops(self.features, self.token)
        value = linear_flops(self.prefix, self.trunk) + 2 * self.hidden
        return start + (length - max(previous, 0)) * term + candidates * (term + value)

    def forward(self, prompts: Tensor, sums: Tensor) -> Tensor:
        """Return hidden states [B, K, hidden], given described prompts and sums of terms [B, K, ...]."""
        shift, scale = prompts[:, None].tensor_split([self.hidden], 2)
        # The product lets the prompt say what matters about each word's tokens, such as their being further left.
        return self.trunk(self.prefix(torch.cat([sums, sums * scale], 2)) + shift)

    def loss(self, nodes: Nodes, rows: Tensor, end: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """A finished node teaches its label to some of its prefixes, and every node teaches its own to a second output.

        A relabelled node was continued for another prompt, so its prefixes learn nothing from it.
        """
        assert nodes.relabelled is not None
        words = self.matcher.words(*self.read_recorded(nodes, nodes.owners[rows]))
        size, (labels, goals) = min(end, self.horizon or end), self.targets(nodes, rows)
        tokens, lengths = nodes.tokens[rows, :size], nodes.lengths[rows, None].clamp(1, size)
        positions = torch.arange(size, device=rows.device)
        terms = self._terms(words, positions, tokens, nodes.features[torch.searchsorted(nodes.ids, tokens)])
        # Short prefixes are drawn more often, since that is where a search decides most.
        cuts = (torch.rand(len(rows), CUTS, generator=generator, device=rows.device).square() * lengths).long()
        included = positions <= torch.cat([cuts, lengths - 1], 1)[..., None]
        hidden = self(self._describe(words), included.float() @ terms)

        drawn = F.pad(~nodes.relabelled[rows, None].expand(-1, CUTS), (0, 1), value=True)
        final = (self.final(hidden) - labels[:, None]).square().mean(2) * (drawn & (nodes.lengths[rows, None] == end))
        own = self.own(hidden[:, -1])
        return final.mean() + F.mse_loss(own, labels), (own * goals).sum(1)

    def _describe(self, words: Tensor) -> Tensor:
        return self.prompt(self.word(words).flatten(1))

    def _terms(self, words: Tensor, positions: Tensor, tokens: Tensor, features: Tensor) -> Tensor:
        """Return what `tokens` [B, K] at `positions` [K] or [1] add to the sum, as [B, K, term_size]."""
        rows, features = self._rows(tokens), (features - self.feature_moments[0]) / self.feature_moments[1]
        vectors = self.token(F.silu(self.features(features) + self.positions(positions)))
        gates = self.matcher(words, rows) @ self.channels
        gates = F.pad(torch.cat([gates, gates.sum(2, keepdim=True) / 4], 2), (0, 0, 0, 1), value=1 / 4)
        return (gates * (vectors + F.embedding(rows, self.vectors))[:, :, None]).flatten(2)

    def _rows(self, tokens: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, tokens.contiguous()).clamp_max(len(self.ids) - 1)
        return torch.where(self.ids[places] == tokens, places, len(self.ids))


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """Return a layer that keeps its input's variance, times `gain` squared."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    nn.init.zeros_(layer.bias)
    return layer
