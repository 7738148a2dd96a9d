"""From images to scores, and from scores to an order of candidates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.protocols import AnyVerifier, ChecksTasks, Embeds, Ensemble, Explains, Feedback, PrefixVerifier, Selection
from soto_env.tasks import Task

PRICE_STEP = 1.05  # Tasks that cost nearly the same get one price, so that they are searched in one batch.


@dataclass(frozen=True)
class Scores:
    """What the verifier makes of B prefixes.

    Attributes:
        total: [B], the weighted sum of the members' scores. Its scale is fixed, so it serves as the reward.
        members: [B, M], each member's own score. A plain verifier is one member.
        pixels: uint8 [B, H, W, 3], if asked for.
        feedback: If asked for, how well each image meets each part of its task, from the members that can say.
        embeddings: [B, D], the images' embeddings, if the verifier is one dual encoder.
    """

    total: Tensor
    members: Tensor
    pixels: Tensor | None = None
    feedback: list[tuple[Feedback, ...]] | None = None
    embeddings: Tensor | None = None

    @classmethod
    def gather(cls, parts: Sequence["Scores"], rows: Tensor) -> "Scores":
        """Concatenate the scores of micro-batches, and select `rows` of the whole."""

        def column(values: list[Any]) -> Any:
            if values[0] is None or isinstance(values[0], Tensor):
                return None if values[0] is None else torch.cat(values)[rows]
            joined = [*chain.from_iterable(values)]
            return [joined[row] for row in rows.tolist()]

        return cls(*(column([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class Scorer:
    """The only caller of the verifier, which it treats as an ensemble of one or more members."""

    def __init__(self, verifier: AnyVerifier, device: torch.device) -> None:
        weighted = verifier.members if isinstance(verifier, Ensemble) else [(verifier, 1.0)]
        self.selection: Selection = verifier.selection if isinstance(verifier, Ensemble) else "sum"
        self.members = [member for member, _ in weighted]
        self.weights = torch.tensor([float(weight) for _, weight in weighted], device=device)
        self.flops = sum(member.flops for member in self.members)
        self._varying: list[Any] = [member for member in self.members if hasattr(member, "task_flops")]
        self.needs_images = not all(isinstance(member, PrefixVerifier) for member in self.members)
        (first, weight), *others = weighted
        self.encoder = first if isinstance(first, Embeds) and weight > 0 and not others else None

    def check(self, tasks: Sequence[Task]) -> None:
        """Raise `SotoError` if a member cannot score one of the tasks."""
        for member in self.members:
            if isinstance(member, ChecksTasks):
                for task in tasks:
                    member.check(task)

    def surcharge(self, tasks: Sequence[Task]) -> float:
        """Return what scoring these tasks takes beyond `flops` each, as for many questions."""
        return sum(member.task_flops(task) - member.flops for member in self._varying for task in tasks)

    def price(self, task: Task) -> float:
        """Return the FLOPs of scoring one image of a task. If they depend on the task, they are rounded up."""
        flops = self.flops + self.surcharge([task])
        if self._varying and flops > 0:
            flops = PRICE_STEP ** math.ceil(math.log(flops, PRICE_STEP))
        return float(round(flops))

    def scores(
        self, images: Tensor | None, tasks: Sequence[Task], logprobs: Tensor, lengths: Tensor, feedback: bool = False
    ) -> Scores:
        """Return all that one pass of the verifier tells about a micro-batch."""
        if self.encoder is not None and images is not None and not feedback:
            embeddings = self.encoder.embed_images(images)
            members = self.encoder.score_embeddings(embeddings, tasks).to(self.weights)[:, None]
            return Scores(self.total(members, tasks), members, embeddings=embeddings)
        members, told = self.explain(images, tasks, logprobs, lengths, feedback)
        return Scores(self.total(members, tasks), members, feedback=told if feedback else None)

    def __call__(self, images: Tensor | None, tasks: Sequence[Task], logprobs: Tensor, lengths: Tensor) -> Tensor:
        """Return each member's scores for one micro-batch, as [B, M]."""
        return self.explain(images, tasks, logprobs, lengths, wanted=False)[0]

    def explain(
        self, images: Tensor | None, tasks: Sequence[Task], logprobs: Tensor, lengths: Tensor, wanted: bool = True
    ) -> tuple[Tensor, list[tuple[Feedback, ...]]]:
        """Return those scores and, if `wanted`, each row's feedback from the members that give any."""
        columns = []
        feedback: list[tuple[Feedback, ...]] = [()] * len(tasks)
        for member in self.members:
            if isinstance(member, PrefixVerifier):
                scores = member.score_prefixes(logprobs, lengths)
            elif wanted and isinstance(member, Explains):
                assert images is not None
                scores, parts = member.explain(images, tasks)
                if len(parts) != len(tasks):
                    name = type(member).__name__
                    raise SotoError(f"The verifier {name} must explain {len(tasks)} images, got {len(parts)}.")
                feedback = [(*earlier, *own) for earlier, own in zip(feedback, parts, strict=True)]
            else:
                assert images is not None
                scores = member.score(images, tasks)
            if not isinstance(scores, Tensor) or scores.shape != (len(tasks),):
                got = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
                raise SotoError(
                    f"The verifier {type(member).__name__} must return a tensor of shape [{len(tasks)}], got {got}."
                )
            columns.append(scores.to(self.weights))
        return torch.stack(columns, 1), feedback

    def total(self, members: Tensor, tasks: Sequence[Task]) -> Tensor:
        """Check the members' scores [B, M] and return their weighted sums [B]."""
        for row, column in (~members.isfinite()).nonzero()[:1].tolist():
            name = type(self.members[column]).__name__
            raise SotoError(f"The verifier {name} returned {members[row, column].item()} for {tasks[row].prompt!r}.")
        return (members * self.weights).sum(1)

    def merits(self, members: Tensor, groups: Tensor) -> Tensor:
        """Return the numbers [B] by which rows compare within their group: the score, unless `selection` differs."""
        if self.selection != "sum":
            members = members.clone()
            for group in groups.unique():
                rows = groups == group
                members[rows] = (_ranks if self.selection == "rank" else _min_max)(members[rows])
        return (members * self.weights).sum(1)

    def order(self, members: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Sort rows by group and then best first, keeping their order at ties.

        Return the rows [B] in that order, and the place of each within its group, from 0.
        """
        by_merit = self.merits(members, groups).argsort(descending=True, stable=True)
        sorted_groups, by_group = groups[by_merit].sort(stable=True)
        places = torch.arange(len(groups), device=groups.device) - torch.searchsorted(sorted_groups, sorted_groups)
        return by_merit[by_group], places


def _ranks(scores: Tensor) -> Tensor:
    """Rank each column of [n, M] upwards. Ties share their mean rank, so a member with nothing to say has no vote."""
    columns = scores.T.contiguous()
    rising = columns.sort().values
    return (torch.searchsorted(rising, columns) + torch.searchsorted(rising, columns, right=True)).T / 2


def _min_max(scores: Tensor) -> Tensor:
    """Scale each column of [n, M] to [0, 1], or to 0 if it is flat."""
    low, high = scores.aminmax(dim=0)
    return torch.where(high - low > 1e-8, (scores - low) / (high - low), 0)
