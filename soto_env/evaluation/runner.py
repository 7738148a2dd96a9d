"""Run an agent on tasks, and have the world's judge mark the answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from soto_env.protocols import Verdict
from soto_env.search import Agent, Answer, Simulator
from soto_env.search.decoding import to_pixels
from soto_env.tasks import Task


@dataclass(frozen=True)
class Result:
    """An answer with its image [3, H, W].

    Attributes:
        tag: The GenEval tag of the task's record, if it has one.
        verdict: None if the world has no judge or the task no record.
    """

    answer: Answer
    image: Tensor
    tag: str | None
    verdict: Verdict | None


def evaluate(
    agent: Agent, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int = 0
) -> Iterator[Result]:
    """Check all tasks and load the models now, and return an iterator that searches the tasks in batches, in order."""
    prepared = simulator.prepare(tasks)
    judge, _ = simulator.world.judge, simulator.costs
    size = max(int(simulator.world.config.max_rows / budget), 1)

    @torch.no_grad()
    def run(batch: slice) -> list[Result]:
        answers, ready = agent.search(simulator, tasks[batch], budget, seed), prepared[batch]
        images = draw_answers(simulator, answers)
        verdicts: dict[int, Verdict] = {}
        rows = [row for row, task in enumerate(ready) if task.record]
        if judge is not None:
            for start in range(0, len(rows), simulator.micro_batch):
                part = rows[start : start + simulator.micro_batch]
                verdicts.update(zip(part, judge.judge(images[part], [ready[row] for row in part]), strict=True))
        tags = [task.record.tag if task.record else None for task in ready]
        return [Result(answers[row], images[row], tags[row], verdicts.get(row)) for row in range(len(ready))]

    return (result for start in range(0, len(tasks), size) for result in run(slice(start, start + size)))


def draw_answers(simulator: Simulator, answers: Sequence[Answer]) -> Tensor:
    """Return the images [B, 3, H, W] that the answers were scored on."""
    tasks = simulator.prepare(answer.task for answer in answers)
    return simulator.draw(tasks, [answer.seed for answer in answers], [answer.tokens for answer in answers])


def save_image(image: Tensor, path: Path) -> None:
    """Write an image [3, H, W] in [0, 1]."""
    Image.fromarray(to_pixels(image[None])[0].cpu().numpy()).save(path)
