"""What the `learned` agent asks of a critic, and what the critics that `soto train` fits have in common.

Shapes: B prefixes, K candidates, T tasks, prompts of M vectors with E numbers each, and predictions of D numbers.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Generator, Tensor, nn

from soto_agents.recordings import Nodes
from soto_env.errors import SotoError
from soto_env.search import Simulator
from soto_env.search.state import Proposal
from soto_env.settings import Settings
from soto_env.tasks import Task

SAMPLE = 4096  # The most nodes that set a critic's scales, or that measure its error.
CHUNK_VALUES = 2**24  # The most numbers that describe candidates at once.

Size = Annotated[int, Field(ge=1, le=16_384)]
Memory = list[Tensor]
"""What a critic keeps from one step to the next. Each tensor has a row for each prefix, and is forked with it."""


class Critic(nn.Module):
    """Predicts the final score that each candidate leads to, in standard deviations of the score.

    Attributes:
        horizon: How many of a sequence's first tokens it values, if not all. The prior fills in the others.
    """

    horizon: int | None = None

    @abstractmethod
    def start(self, simulator: Simulator, tasks: Sequence[Task]) -> Memory:
        """Read the task of each empty prefix."""

    @abstractmethod
    def values(
        self, simulator: Simulator, memory: Memory, proposal: Proposal, previous: int, length: int
    ) -> tuple[Tensor, Memory]:
        """Return the values [B, K] of candidates for stems of `length` tokens, and the memory of those stems.

        `previous` is the `length` of the call before, or -1.
        """

    @abstractmethod
    def flops(self, previous: int, length: int, candidates: int) -> float:
        """Return one row's cost of `values`, which in the first call includes `start`."""


class CriticShape(Settings):
    """The size of a critic.

    Attributes:
        width: Of a token's vector, or the channels of the first convolution over a diffusion sample.
        hidden: The width of the MLP that gives the prediction.
        depth: The token critic's layers of that width, after its first.
        words: The most tokens that get vectors of their own. Rarer ones are known only by their features.
        horizon: How many of a sequence's first tokens it reads and chooses, by default all.
        parts: For recordings of version 1, the equal parts that a prompt's pooled embedding is cut into.
    """

    width: Size = 32
    hidden: Size = 128
    depth: Annotated[int, Field(ge=1, le=64)] = 2
    words: Annotated[int, Field(ge=1, le=10_000_000)] = 8192
    horizon: PositiveInt | None = None
    parts: Size = 1


class Layout(CriticShape):
    """A critic's shape, with the sizes that follow from its recordings.

    Attributes:
        text: (M, E), the most vectors that it reads of a prompt, and their size.
        pooled: Whether those are the parts of the pooled embedding, and not the text encoder's vectors.
        embedding: D, if it predicts a dual encoder's image embedding, or 0 if it predicts the score.
        sample: (C, H, W) of the diffusion samples that it reads, if it does not read tokens.
    """

    text: tuple[Size, Size]
    pooled: bool = False
    embedding: NonNegativeInt = 0
    sample: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None


class FittedCritic(Critic):
    """A critic whose value is the inner product of a prediction with the task's goal.

    Under a dual encoder the prediction is the finished image's embedding, and the goal is the prompt's. One image then
    teaches D numbers, and the critic serves prompts that it has never seen. Otherwise the prediction is the score.

    Attributes:
        center: The mean of what it predicts.
        scales: The standard deviations of what it predicts, of the scores, and of the prompts' vectors.
        text_center: The mean of the prompts' vectors.
    """

    center: Tensor
    scales: Tensor
    text_center: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, self.horizon, self.hidden = layout, layout.horizon, layout.hidden
        self.register_buffer("center", torch.zeros(layout.embedding or 1))
        self.register_buffer("scales", torch.ones(3))
        self.register_buffer("text_center", torch.zeros(layout.text[1]))

    @abstractmethod
    def loss(self, nodes: Nodes, rows: Tensor, end: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return the loss on some nodes, and the values [B] of those nodes. Nodes of `end` tokens are finished."""

    def calibrate(self, nodes: Nodes, rows: Tensor) -> None:
        """Take the means and scales from these nodes, which are in random order."""
        rows = rows[:SAMPLE]
        labels = self._labels(nodes, rows)
        text, mask = self._recorded_text(nodes, nodes.owners[rows[:1024]])
        self.center, self.text_center = labels.mean(0), text[mask].mean(0)
        scores = ((labels - self.center) * self._recorded_goals(nodes, rows)).sum(1)
        deviations = (labels - self.center, scores, text[mask] - self.text_center)
        self.scales = torch.stack([part.square().mean().sqrt() for part in deviations]).clamp_min(1e-3)

    def targets(self, nodes: Nodes, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the right predictions [B, D] for nodes, and the goals [B, D] that turn those into values."""
        goals = self._recorded_goals(nodes, rows) * self.scales[0] / self.scales[1]
        return (self._labels(nodes, rows) - self.center) / self.scales[0], goals

    def goals(self, simulator: Simulator, tasks: Sequence[Task]) -> Tensor:
        """Return the tasks' goals [T, D]."""
        goals = simulator.embed_tasks(tasks) if self.layout.embedding else self.scales.new_ones(len(tasks), 1)
        if goals is None or goals.shape[1] != len(self.center):
            raise SotoError(f"This critic needs a dual encoder with embeddings of {len(self.center)} numbers.")
        return goals * self.scales[0] / self.scales[1]

    def read(self, simulator: Simulator, tasks: Sequence[Task]) -> tuple[Tensor, Tensor]:
        """Return the standardised vectors [T, M, E] of the tasks' prompts, and a mask [T, M] of the real ones."""
        prompts = [task.prompt for task in tasks]
        if self.layout.pooled:
            return self._standardise(*self._cut(simulator.embed_prompts(prompts)))
        text, mask = simulator.encode_prompts(prompts)
        if text.shape[2] != self.layout.text[1]:
            raise SotoError(f"This critic reads text vectors of {self.layout.text[1]} numbers, not {text.shape[2]}.")
        return self._standardise(text, mask)

    def read_recorded(self, nodes: Nodes, owners: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `read` gives for recorded tasks."""
        return self._standardise(*self._recorded_text(nodes, owners))

    def _standardise(self, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Also pad or cut to M vectors, so that a prompt's cost does not depend on its batch."""
        missing = self.layout.text[0] - text.shape[1]
        return F.pad((text - self.text_center) / self.scales[2], (0, 0, 0, missing)), F.pad(mask, (0, missing))

    def _recorded_text(self, nodes: Nodes, owners: Tensor) -> tuple[Tensor, Tensor]:
        if nodes.text is None or nodes.text_lengths is None:
            return self._cut(nodes.prompts[owners])
        places = torch.arange(nodes.text.shape[1], device=owners.device)
        return nodes.text[owners].float(), places < nodes.text_lengths[owners, None]

    def _cut(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        parts = pooled.unflatten(1, self.layout.text)
        return parts, torch.ones_like(parts[..., 0], dtype=torch.bool)

    def _labels(self, nodes: Nodes, rows: Tensor) -> Tensor:
        return nodes.scores[rows, None] if nodes.embeddings is None else nodes.embeddings[rows].float()

    def _recorded_goals(self, nodes: Nodes, rows: Tensor) -> Tensor:
        return nodes.scores.new_ones(len(rows), 1) if nodes.goals is None else nodes.goals[nodes.owners[rows]]


def chunks(proposal: Proposal, size: int) -> list[slice]:
    """Split a proposal's rows, so that `size` numbers for each of a chunk's candidates take little memory."""
    count = max(CHUNK_VALUES // (proposal.tokens.shape[1] * size), 1)
    return [slice(start, start + count) for start in range(0, len(proposal), count)]
