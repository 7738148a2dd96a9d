"""Run an agent on tasks, and have the world's judge mark the answers."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.evaluation.provenance import fingerprints
from soto_env.evaluation.run_folder import Result, image_path, pack_tree
from soto_env.evaluation.run_writer import Finished
from soto_env.geneval import record_to_json
from soto_env.prompts.sets import tag_of
from soto_env.protocols import ChecksTasks, Verdict
from soto_env.search import Agent, Answer, Simulator
from soto_env.search.decoding import to_pixels
from soto_env.search.scoring import Scorer
from soto_env.tasks import Task

MAX_BATCH = 64  # Larger batches would gain little, leave workers idle, and lose more to a crash.

Batch = Mapping[int, Task]
"""Tasks by their position in the prompt list."""


@dataclass(frozen=True)
class Loaded:
    """What an evaluator has loaded, as `Manifest` records it."""

    judge: str | None
    models: dict[str, str]


class Evaluator:
    """Searches, judges and scores batches of tasks in one process."""

    def __init__(
        self,
        agent: Agent,
        simulator: Simulator,
        budget: float,
        seed: int = 0,
        extra_verifiers: Mapping[str, Any] | None = None,
    ) -> None:
        self.agent, self.simulator, self.budget, self.seed = agent, simulator, budget, seed
        self._extra_verifiers = extra_verifiers or {}
        self._extras: dict[str, Scorer] = {}

    def load(self, tasks: Sequence[Task]) -> Loaded:
        """Check that every task can be searched, scored and judged, and load the models. Call it before `run`."""
        simulator, world = self.simulator, self.simulator.world
        prepared = simulator.prepare(tasks)
        for name, spec in self._extra_verifiers.items():
            self._extras[name] = scorer = Scorer(world.verifier(spec), simulator.device)
            if not all(hasattr(member, "score") for member in scorer.members):
                raise SotoError(f"The extra verifier {name!r} scores tokens, but must score the final image.")
            scorer.check(prepared)
        recorded = [task for task in prepared if task.record]
        judge = world.judge if recorded else None
        if isinstance(judge, ChecksTasks):
            for task in recorded:
                judge.check(task)
        _ = simulator.costs  # This loads the rest, which must not count as search time.
        parts = {
            "detokenizer": world.detokenizer,
            "prior": None if simulator.settings.prior == "uniform" else world.prior,
            "verifier": world.verifier(simulator.keywords["verifier"]),
            "judge": judge,
            "extra_verifiers": {name: scorer.members for name, scorer in self._extras.items()},
            "agent": self.agent,
        }
        label = None if judge is None else getattr(judge, "label", "the world's own")
        return Loaded(label, fingerprints(parts))

    @torch.no_grad()
    def run(self, batch: Batch) -> list[Finished]:
        """Search the tasks together."""
        simulator, started = self.simulator, time.perf_counter()
        answers = self.agent.search(simulator, list(batch.values()), self.budget, self.seed)
        seconds = (time.perf_counter() - started) / len(batch)
        indices, size = list(batch), simulator.micro_batch
        parts = (slice(start, start + size) for start in range(0, len(batch), size))
        return [finished for part in parts for finished in self._finish(indices[part], answers[part], seconds)]

    def _finish(self, indices: Sequence[int], answers: Sequence[Answer], seconds: float) -> Iterator[Finished]:
        tasks = self.simulator.prepare(answer.task for answer in answers)
        images = draw_answers(self.simulator, answers)
        verdicts = self._judge(images, tasks)
        unused = images.new_zeros(len(tasks))  # Only verifiers of tokens read log-probabilities and lengths.
        extras = {
            name: scorer.total(scorer(images, tasks, unused, unused), tasks).tolist()
            for name, scorer in self._extras.items()
        }
        for row, (index, answer, task) in enumerate(zip(indices, answers, tasks, strict=True)):
            verdict, png = verdicts.get(row), io.BytesIO()
            save_image(images[row], png)
            result = Result(
                **answer.to_json(),
                index=index,
                tag=tag_of(answer.task) or tag_of(task),
                correct=verdict.correct if verdict else None,
                reason=verdict.reason if verdict else None,
                seconds=seconds,
                image=image_path(index),
                extra_scores={name: scores[row] for name, scores in extras.items()},
                record=record_to_json(task.record) if task.record else None,
                reference=task.reference,
            )
            yield Finished(result, png.getvalue(), pack_tree(answer))

    def _judge(self, images: Tensor, tasks: Sequence[Task]) -> dict[int, Verdict]:
        rows = [row for row, task in enumerate(tasks) if task.record]
        if not rows or (judge := self.simulator.world.judge) is None:
            return {}
        return dict(zip(rows, judge.judge(images[rows], [tasks[row] for row in rows]), strict=True))


def split_batches(tasks: Batch, max_rows: int, budget: float) -> list[Batch]:
    """Split a run's tasks by its settings alone, so that no resume or worker changes how a float is rounded."""
    size, items = max(min(int(max_rows / budget), MAX_BATCH), 1), list(tasks.items())
    return [dict(items[start : start + size]) for start in range(0, len(items), size)]


def draw_answers(simulator: Simulator, answers: Sequence[Answer]) -> Tensor:
    """Return the images [B, 3, H, W] that the answers were scored on."""
    tasks = simulator.prepare(answer.task for answer in answers)
    return simulator.draw(tasks, [answer.seed for answer in answers], [answer.tokens for answer in answers])


def save_image(image: Tensor, target: Path | io.BytesIO) -> None:
    """Write an image [3, H, W] in [0, 1] as a PNG."""
    Image.fromarray(to_pixels(image[None])[0].cpu().numpy()).save(target, "png")
