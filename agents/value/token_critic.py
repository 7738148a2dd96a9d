"""The critic for worlds of learned tokens: a small transformer over the prompt's vectors and the prefix."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_agents.policy_files import WorldStamp
from soto_agents.recordings import Nodes
from soto_agents.value.critic import FittedCritic, Layout, Memory, screen
from soto_env.models.flops import linear_flops
from soto_env.search import Simulator
from soto_env.search.state import Proposal
from soto_env.tasks import Task

HEADS = 4
NEXT_TOKEN_WEIGHT = 0.1  # Predicting the next token teaches which tokens go with which words sooner than scores do.


class TokenCritic(FittedCritic):
    """One pass gives a prefix's value and a direction. A candidate adds that direction's product with its own vector.

    So the transformer runs once for each prefix, and each candidate costs only an inner product.

    Attributes:
        ids: [words], rising: the tokens with vectors of their own. All others share the tables' last row.
        feature_moments: [2, F], the mean and standard deviation of the tokens' features.
    """

    ids: Tensor
    feature_moments: Tensor

    def __init__(self, layout: Layout, world: WorldStamp) -> None:
        super().__init__(layout)
        width, outputs, features = layout.width, len(self.center), world.token_features
        self.register_buffer("ids", torch.zeros(layout.words, dtype=torch.long))
        self.register_buffer("feature_moments", torch.ones(2, features))
        self.text, self.features = nn.Linear(layout.text[1], width), nn.Linear(features, width)
        self.places = nn.Parameter(nn.init.normal_(torch.empty(layout.text[0] + 1 + world.max_length, width), std=0.3))
        self.vectors = nn.Parameter(nn.init.normal_(torch.empty(layout.words + 1, width), std=0.02))
        self.keys = nn.Parameter(nn.init.normal_(torch.empty(layout.words + 1, width), std=0.02))
        self.blocks = nn.ModuleList(_Block(width, self.hidden) for _ in range(layout.depth))
        self.final, self.direction = nn.Linear(width, outputs), nn.Linear(width, width + features)
        self.change = nn.Parameter(nn.init.normal_(torch.empty(outputs, width + features), std=0.3))
        # These two serve training only.
        self.own, self.next_token = nn.Linear(width, outputs), nn.Linear(width, width)

    def calibrate(self, nodes: Nodes, rows: Tensor) -> None:
        super().calibrate(nodes, rows)
        counts = torch.searchsorted(nodes.ids, nodes.tokens[:, : self.horizon].flatten()).bincount(
            minlength=len(nodes.ids)
        )
        self.ids = nodes.ids[counts.argsort(descending=True, stable=True)[: len(self.ids)]].sort().values
        spreads = nodes.features.std(0, correction=0).clamp_min(1e-3)
        self.feature_moments = torch.stack([nodes.features.mean(0), spreads])

    def start(self, simulator: Simulator, tasks: Sequence[Task]) -> Memory:
        text, mask = self.read(simulator, tasks)
        goals = self.goals(simulator, tasks)
        return [goals, goals @ self.change, mask, *self._run(self.text(text), mask, [])[1]]

    def values(self, simulator: Simulator, memory: Memory, proposal: Proposal, length: int) -> tuple[Tensor, Memory]:
        goals, weights, mask, *past = memory
        seen = past[0].shape[3] - mask.shape[1]  # The start's place, and then the tokens'.
        tokens = proposal.stem.tokens[:, max(seen - 1, 0) : length]
        inputs = goals.new_zeros(len(goals), int(seen == 0), self.layout.width)
        if length:
            inputs = torch.cat([inputs, self._embed(tokens, simulator.token_features(tokens))], 1)
        hidden, past = self._run(inputs, mask, past)
        directions = self.direction(hidden[:, -1]) * weights
        gains = screen(directions, proposal.tokens, lambda part: self._describe(part, simulator.token_features(part)))
        return (self.final(hidden[:, -1]) * goals).sum(1, keepdim=True) + gains, [goals, weights, mask, *past]

    def flops(self, previous: int, length: int, candidates: int) -> float:
        text, width = self.layout.text[0], self.layout.width

        def run(places: int, context: int) -> float:
            return places * (linear_flops(self.blocks) + 4 * len(self.blocks) * width * context)

        start = text * linear_flops(self.text) + run(text, text) + 2 * self.change.numel() if previous < 0 else 0
        reading = (length - max(previous, 0)) * linear_flops(self.features) + run(length - previous, text + 1 + length)
        return start + reading + linear_flops(self.final, self.direction) + 2 * candidates * self.change.shape[1]

    def loss(self, nodes: Nodes, rows: Tensor, end: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """Each prefix of a finished node learns the node's label, and each token the change that it made to that.

        An unfinished node teaches a second output, which shares the transformer. A relabelled node was continued for
        another prompt, so only its full length counts.
        """
        assert nodes.relabelled is not None
        (text, mask), targets = self.read_recorded(nodes, rows), self.targets(nodes, rows)
        size, labels = min(end, self.horizon or end), targets[0][:, None]
        tokens, lengths = nodes.tokens[rows, :size], nodes.lengths[rows, None].clamp_max(size)
        features = nodes.features[torch.searchsorted(nodes.ids, tokens)]
        inputs = torch.cat([F.pad(self.text(text), (0, 0, 0, 1)), self._embed(tokens, features)], 1)
        hidden = self._run(inputs, mask, [])[0][:, mask.shape[1] :]

        places = torch.arange(size + 1, device=rows.device)
        finished, drawn, last = nodes.lengths[rows, None] == end, ~nodes.relabelled[rows, None], places == lengths
        final, own = self.final(hidden), self.own(hidden.take_along_dim(lengths[..., None], 1))
        changes = (self.direction(hidden[:, :-1]) * self._describe(tokens, features)) @ self.change.T
        logits = self.next_token(hidden[:, :-1]) @ self.vectors.T
        surprise = F.cross_entropy(logits.flatten(0, 1), self._rows(tokens).flatten(), reduction="none")
        loss = (
            ((final - labels).square().mean(2) * (finished & (drawn | last))).mean()
            + ((changes - final.detach().diff(dim=1)).square().mean(2) * (finished & drawn)).mean()
            + ((own - labels).square().mean(2) * ~finished).mean()
            + NEXT_TOKEN_WEIGHT * (surprise.view_as(tokens) * (drawn & (places[:-1] < lengths))).mean()
        )
        return loss, (torch.where(finished, final[:, -1], own[:, 0]) * targets[1]).sum(1)

    def _run(self, inputs: Tensor, mask: Tensor, past: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Continue from each block's `past` keys and values. All places see the prompt, and tokens see earlier ones."""
        first = past[0].shape[3] if past else 0
        places = torch.arange(first + inputs.shape[1], device=inputs.device)
        visible = (places[first:, None] >= places) | (places < mask.shape[1])
        visible = visible & F.pad(mask, (0, len(places) - mask.shape[1]), value=True)[:, None]
        hidden, present = inputs + self.places[first : len(places)], []
        for index, block in enumerate(self.blocks):
            hidden, keys_values = block(hidden, past[index] if past else None, visible[:, None])
            present.append(keys_values)
        return _normalise(hidden), present

    def _embed(self, tokens: Tensor, features: Tensor) -> Tensor:
        return 3 * F.embedding(self._rows(tokens), self.vectors) + self.features(self._scaled(features)) / 2

    def _describe(self, tokens: Tensor, features: Tensor) -> Tensor:
        return torch.cat([F.embedding(self._rows(tokens), self.keys), self._scaled(features) / 10], -1)

    def _scaled(self, features: Tensor) -> Tensor:
        return (features - self.feature_moments[0]) / self.feature_moments[1]

    def _rows(self, tokens: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, tokens.contiguous()).clamp_max(len(self.ids) - 1)
        return torch.where(self.ids[places] == tokens, places, len(self.ids))


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, HEADS)
        self.attend, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, past: Tensor | None, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs for x [B, n, width], and all keys and values so far as [B, 2, heads, places, size]."""
        projected = self.attend(_normalise(x)).unflatten(2, (3, self.heads, -1)).permute(0, 2, 3, 1, 4)
        keys_values = projected[:, 1:] if past is None else torch.cat([past, projected[:, 1:]], 3)
        attended = F.scaled_dot_product_attention(projected[:, 0], keys_values[:, 0], keys_values[:, 1], visible)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(_normalise(x)))), keys_values


def _normalise(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])
