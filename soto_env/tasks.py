"""What a search is asked to draw."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from soto_env.errors import ModelError, SotoError

T = TypeVar("T")
Relation = Literal["left of", "right of", "above", "below"]


@dataclass(frozen=True)
class Clause:
    """At least `count` objects of class `name`.

    Attributes:
        color: The colour that they must all have.
        position: Their relation to the objects of an earlier clause, and that clause's index in `Record.include`.
    """

    name: str
    count: int = 1
    color: str | None = None
    position: tuple[Relation, int] | None = None


@dataclass(frozen=True)
class Record:
    """A GenEval record: an image is right when all `include` clauses hold and no `exclude` clause does."""

    tag: str
    include: tuple[Clause, ...]
    exclude: tuple[Clause, ...] = ()


@dataclass(frozen=True)
class Question:
    """A question about an image, with the word that answers it if the image is right."""

    text: str
    answer: str = "Yes"


@dataclass(frozen=True)
class Task:
    """A prompt, with an optional GenEval record, reference image, `tag` to group its result under, and questions.

    Attributes:
        origin: Where it was read, such as "prompts.txt, line 3", for error messages. Comparisons ignore it.
    """

    prompt: str
    record: Record | None = None
    reference: Path | None = None
    tag: str | None = None
    questions: tuple[Question, ...] = ()
    origin: str | None = field(default=None, compare=False, repr=False, kw_only=True)


def check_each(tasks: Iterable[Task], check: Callable[[Task], T]) -> list[T]:
    """Return what `check` gives for each task. If it refuses one that came from a file, the error names the place."""
    results = []
    for task in tasks:
        try:
            results.append(check(task))
        except SotoError as error:
            if task.origin is None or isinstance(error, ModelError):
                raise
            raise SotoError(f"{task.origin}: {error}") from error
    return results
