"""Fits a value network to recorded nodes."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Generator, Tensor, nn

from soto_agents.policy_files import WorldStamp
from soto_agents.recordings import Nodes
from soto_agents.value.network import ValueNetwork, ValueShape
from soto_env.errors import SotoError
from soto_env.models.checkpoint import empty_weights
from soto_env.settings import Settings

HELD_OUT = 0.05  # Of the distinct prompts.
MIN_COUNT = 4  # A rarer pair's profile would only name the prompts that it came from.
SHRINKAGE = 8  # A profile is as if its pair had also been seen with this many average prompts.
CUTS = 3  # Prefixes of each node that a step trains on, besides the whole.
CHUNK = 1024


class Fitting(Settings):
    """The optimiser's settings."""

    steps: PositiveInt = 4000
    batch: PositiveInt = 256
    rate: PositiveFloat = 4e-3


def fit(
    nodes: Nodes, world: WorldStamp, shape: ValueShape, fitting: Fitting, seed: int, device: torch.device
) -> tuple[ValueNetwork, float | None]:
    """Return a new network, and the share of the variance of scores that it explains on held-out prompts."""
    shape.check(world)
    if not (nodes.lengths == world.max_length).any():
        raise SotoError(f"The recordings hold no complete sequence of {world.max_length} tokens, so no final score.")
    generator = Generator().manual_seed(seed)
    distinct, groups = nodes.prompts.unique(dim=0, return_inverse=True)
    held = (torch.randperm(len(distinct), generator=generator) < int(HELD_OUT * len(distinct)))[groups][nodes.owners]
    rows, held_rows = (~held).nonzero()[:, 0], held.nonzero()[:, 0]
    network = _initial(nodes, rows, world, shape, generator).to(device)
    nodes = Nodes(*(value.to(device) for value in vars(nodes).values()))
    features = nodes.features.new_zeros(world.vocab_size, world.token_features).index_copy(0, nodes.ids, nodes.features)
    positions = torch.arange(world.max_length, device=device)

    def errors(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Squared errors of the final score from a few prefixes [B, ...], zero if unknown, and of the own score [B]."""
        prompts, tokens, lengths = nodes.prompts[nodes.owners[rows]], nodes.tokens[rows], nodes.lengths[rows]
        sums = network.terms(prompts, positions[None], tokens, features[tokens]).cumsum(1)
        targets = (nodes.scores[rows] - network.scale[0]) / network.scale[1]
        # Short prefixes are drawn more often, since that is where a search decides most.
        cuts = (torch.rand(len(rows), CUTS, generator=generator).to(device).square() * lengths[:, None]).long()
        sums = sums[torch.arange(len(rows), device=device)[:, None], torch.cat([cuts, lengths[:, None] - 1], 1)]
        final, own = (network(prompts, sums) - targets[:, None, None]).square().unbind(-1)
        return final * (lengths == world.max_length)[:, None], own[:, -1]

    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    with torch.enable_grad():
        for step in range(fitting.steps):
            optimizer.param_groups[0]["lr"] = fitting.rate * min((step + 1) / 50, 1 - step / fitting.steps)
            final, own = errors(rows[torch.randint(len(rows), (fitting.batch,), generator=generator)].to(device))
            optimizer.zero_grad()
            (final.mean() + own.mean()).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
    network.requires_grad_(False)

    held_rows = held_rows.to(device)
    if len(held_rows) < 2 or not (variance := nodes.scores[held_rows].var(correction=0) / network.scale[1] ** 2):
        return network, None
    return network, float(1 - torch.cat([errors(part)[1] for part in held_rows.split(CHUNK)]).mean() / variance)


def _initial(nodes: Nodes, rows: Tensor, world: WorldStamp, shape: ValueShape, generator: Generator) -> ValueNetwork:
    """Return an untrained network, with the profiles and the scale of these rows."""
    positions = torch.arange(world.max_length)
    present = positions < nodes.lengths[rows, None]
    owners = nodes.owners[rows, None].expand_as(present)[present]
    keys, counts = (pairs := (positions * world.vocab_size + nodes.tokens[rows])[present]).unique(return_counts=True)
    frequent = counts.topk(max(min(shape.words, int((counts >= MIN_COUNT).sum())), 1)).indices.sort().values
    with empty_weights():
        network = ValueNetwork(shape.model_copy(update={"words": len(frequent)}), world)
    network.to_empty(device="cpu").requires_grad_(False)
    network.keys = keys[frequent]

    parts = nodes.prompts.unflatten(1, (shape.parts, -1))
    centred = parts.sum(1) - parts.sum(1)[nodes.owners[rows]].mean(0)
    words = network.lookup(pairs)
    sums = torch.zeros_like(network.profiles)
    for part, part_owners in zip(words.split(CHUNK), owners.split(CHUNK), strict=True):
        sums.index_add_(0, part, centred[part_owners])
    profiles = F.pad(sums[:-1] / (counts[frequent, None] + SHRINKAGE), (0, 0, 0, 1))
    sample = torch.randint(len(words), (CHUNK,), generator=generator)
    spread = (parts[owners[sample]] @ profiles[words[sample], :, None]).std()
    network.profiles = profiles / spread.clamp(min=1e-6)
    network.scale = torch.stack([nodes.scores[rows].mean(), nodes.scores[rows].std(correction=0).clamp(min=1e-6)])

    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.normal_(0, layer.in_features**-0.5, generator=generator)
            if layer.bias is not None:
                layer.bias.zero_()
    network.features.weight.mul_(2)
    network.positions.weight.normal_(generator=generator)
    network.words.weight.zero_()
    network.relevance.fill_(1)
    network.part.weight.normal_(0, 0.1, generator=generator)
    # Each gate opens at its own strength of match.
    network.gate.weight.fill_(2)
    network.gate.bias.uniform_(-6, -1, generator=generator)
    return network.requires_grad_()
