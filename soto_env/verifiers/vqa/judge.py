"""GenEval 2's judge (Kamath et al., 2025): Soft-TIFA with the geometric mean."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.protocols import Verdict
from soto_env.settings import Settings
from soto_env.tasks import Task
from soto_env.verifiers.vqa.model import Answerer
from soto_env.verifiers.vqa.verifier import Vqa

BATCH = 4  # The search's models are still in memory.


class QuestionJudgeOptions(Settings):
    """A repository or folder, and its precision. The defaults are GenEval 2's."""

    model: str = "Qwen/Qwen3-VL-8B-Instruct"
    precision: Literal["float32", "float16", "bfloat16"] = "bfloat16"


class QuestionJudge:
    """A verdict's score is Soft-TIFA. It is correct if every right answer has a probability above one half."""

    def __init__(self, options: QuestionJudgeOptions, device: torch.device) -> None:
        self.label = f"Soft-TIFA under {options.model}"
        self._vqa = Vqa(Answerer.load(options.model, None, device, getattr(torch, options.precision)))

    def check(self, task: Task) -> None:
        if not task.questions:
            raise SotoError(f"The judge needs questions, and {task.prompt!r:.60} has none.")

    def judge(self, images: Tensor, tasks: Sequence[Task]) -> list[Verdict]:
        for task in tasks:
            self.check(task)
        verdicts = []
        for start in range(0, len(tasks), BATCH):
            scores, feedback = self._vqa.explain(images[start : start + BATCH], tasks[start : start + BATCH])
            for score, parts in zip(scores.tolist(), feedback, strict=True):
                doubts = [f"{part.label}: {part.score:.2f}" for part in parts if part.score <= 0.5]
                verdicts.append(Verdict(not doubts, "; ".join(doubts), score=score))
        return verdicts
