"""The policy network for `SoTo/Search-v0`."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from soto_agents.policies.network import Inputs, PolicyNetwork, silent, squash
from soto_agents.policy_files import WorldStamp
from soto_env.models.flops import linear_flops
from soto_env.settings import Settings

FLAGS = ("node_finished", "node_scored", "node_previewed", "parent_scored")
MEASURES = 14  # What `_describe` derives for each node.


class SearchShape(Settings):
    """The size of a search policy: the `width` of a node's vector."""

    width: Annotated[int, Field(ge=1, le=4096)] = 32


class SearchPolicy(PolicyNetwork):
    """Scores each node's three actions from that node and a summary of all, so it ignores their order and number."""

    def __init__(self, world: WorldStamp, shape: SearchShape | None = None) -> None:
        super().__init__()
        width = (shape or SearchShape()).width
        self.node = nn.Linear(len(FLAGS) + MEASURES + world.token_features, width)
        self.prompt = silent(world.prompt_features, 4)
        self.summary = nn.Sequential(nn.Linear(2 * width + 8, width), nn.SiLU())
        self.mix, self.context = nn.Linear(width, width), nn.Linear(width, width)
        self.node_logits, self.other_logits = silent(width, 3), silent(width, 2)
        self.critic = nn.Sequential(nn.Linear(width, width), nn.SiLU(), silent(width, 1))

    def forward(self, seen: Inputs, critic: bool = True) -> Tensor:
        used = seen["node_mask"][..., None]
        nodes = F.silu(self.node(_describe(seen)))
        pooled = [(nodes * used).sum(1) / used.sum(1), nodes.masked_fill(used == 0, -torch.inf).amax(1)]
        left = [squash(seen["budget_left"]) / 2, squash(seen["steps_left"]) / 4]
        whole = [squash(seen["score"]), seen["answered"], *left, self.prompt(seen["prompt_embedding"])]
        summary = self.summary(torch.cat([*pooled, *whole], 1))
        hidden = nodes + F.silu(self.mix(nodes) + self.context(summary)[:, None])
        # An untrained policy should see whole searches, so restarting and stopping start out rare.
        others = self.other_logits(summary) - summary.new_tensor([1.0, 4.0])
        columns = [self.node_logits(hidden).mT.flatten(1), others]
        return torch.cat([*columns, self.critic(summary)] if critic else columns, 1)

    def flops(self, length: int, choices: int) -> float:
        once = linear_flops(self.prompt, self.summary, self.context, self.other_logits)
        return once + choices * linear_flops(self.node, self.mix, self.node_logits)


def _describe(seen: Inputs) -> Tensor:
    """Return each node's inputs [B, F, ...]. Scores also appear as gaps to the best, which no offset changes."""
    lengths, ages = seen["node_lengths"], seen["node_ages"]
    scored, previewed, inherited = (seen[name] for name in FLAGS[1:])

    def gap(scores: Tensor, known: Tensor, rivals: Tensor) -> Tensor:
        best = torch.where(rivals > 0, scores[:, None], -torch.inf).amax(2)
        return torch.where(known > 0, (10 * (scores - best)).tanh(), 0)

    peers = lengths[:, None] == lengths[..., None]
    scores, previews, parents = seen["node_scores"], seen["node_previews"], seen["parent_scores"]
    measures = [
        squash(lengths),
        (lengths == 0).float(),
        squash(lengths.amax(1, keepdim=True) - lengths),
        squash(seen["node_logprobs"] / lengths.clamp_min(1)),
        squash(seen["node_children"]),
        1 / (1 + ages),
        squash((peers * scored[:, None]).sum(2)),
        *map(squash, (scores, previews, parents)),
        gap(scores, scored, scored[:, None]),
        gap(scores, scored, scored[:, None] * peers),
        gap(previews, previewed, previewed[:, None] * peers),
        gap(parents, inherited, inherited[:, None]),
    ]
    return torch.cat([torch.stack([*(seen[name] for name in FLAGS), *measures], 2), seen["node_features"]], 2)
