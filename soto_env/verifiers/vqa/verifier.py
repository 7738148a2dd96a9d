"""VQAScore (Lin et al., 2024) for a plain prompt, and Soft-TIFA (Kamath et al., 2025) for a task with questions.

The wording of both is that of GenEval 2's evaluation script.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from soto_env.protocols import Feedback
from soto_env.tasks import Question, Task
from soto_env.verifiers.inputs import takes_images
from soto_env.verifiers.spec import VerifierOptions
from soto_env.verifiers.vqa.model import Answerer

Mean = Literal["geometric", "arithmetic"]
TYPICAL_TASK = Task("a photo of a red car left of a blue dog")


class Vqa:
    """Scores from 0 to 1: the `mean`, over a task's questions, of the probability of the right answer.

    Attributes:
        flops: The cost of one image for a plain prompt of ten words. `task_flops` gives that of any task.
    """

    def __init__(self, answerer: Answerer, mean: Mean = "geometric") -> None:
        self.answerer = answerer
        self._mean = mean
        self.flops = self.task_flops(TYPICAL_TASK)

    def task_flops(self, task: Task) -> float:
        return self.answerer.flops(_asked(task))

    @takes_images
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        return self._average(self.answerer.logprobs(images, [_asked(task) for task in tasks]))

    @takes_images
    def explain(self, images: Tensor, tasks: Sequence[Task]) -> tuple[Tensor, list[tuple[Feedback, ...]]]:
        """Give the probability of each question's right answer."""
        logprobs = self.answerer.logprobs(images, [_asked(task) for task in tasks])
        chances = iter(torch.cat(logprobs).exp().tolist())
        labels = ([f"{q.text} {q.answer}" for q in task.questions] or [task.prompt] for task in tasks)
        return self._average(logprobs), [tuple(Feedback(label, next(chances)) for label in row) for row in labels]

    def _average(self, logprobs: Sequence[Tensor]) -> Tensor:
        if self._mean == "geometric":
            return torch.stack([row.mean() for row in logprobs]).exp()
        return torch.stack([row.exp().mean() for row in logprobs])


def _asked(task: Task) -> list[Question]:
    if task.questions:
        return [Question(f"{question.text} Answer in one word.", question.answer) for question in task.questions]
    return [Question(f'Does this image show "{task.prompt}"? Answer the question with Yes or No.')]


class Options(VerifierOptions):
    """The options of `vqa`.

    Attributes:
        model: The repository or folder of a transformers image-text model with a chat template.
        size: The side that images are resized to before the model's own processing. It fixes the cost of an image.
        mean: How the probabilities of a task's answers are averaged.
    """

    model: str = "Qwen/Qwen3-VL-2B-Instruct"
    size: int = Field(384, ge=16, le=2048)
    mean: Mean = "geometric"

    def load(self, device: torch.device, dtype: torch.dtype) -> Vqa:
        return Vqa(Answerer.load(self.model, self.size, device, dtype), self.mean)
