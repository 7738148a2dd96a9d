"""Questions about an image, in the format of GenEval 2 (Kamath et al., 2025)."""

from collections.abc import Sequence
from typing import Any

from soto_env.errors import SotoError
from soto_env.tasks import Question

KEY = "vqa_list"


def questions_from_json(pairs: Any) -> tuple[Question, ...]:
    """Read a task's `vqa_list`: pairs of a question and its right answer."""
    if not isinstance(pairs, list) or not pairs:
        raise SotoError(f'"{KEY}" must be a list such as [["Is the car red?", "Yes"]], got {pairs!r:.60}.')
    questions = []
    for pair in pairs:
        match pair:
            case [str(text), str() | int() as answer] if text.strip() and str(answer).strip():
                word = ("Yes" if answer else "No") if isinstance(answer, bool) else str(answer)
                questions.append(Question(text.strip(), word.strip()))
            case _:
                raise SotoError(f'Each entry of "{KEY}" must be a question and its answer, got {pair!r:.60}.')
    return tuple(questions)


def questions_to_json(questions: Sequence[Question]) -> list[list[str]]:
    """Return a task's `vqa_list`."""
    return [[question.text, question.answer] for question in questions]
