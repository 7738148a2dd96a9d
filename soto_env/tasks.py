"""What a search is asked to draw."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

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
class Task:
    """A prompt, with an optional GenEval record, reference image, and `tag` to group its result under."""

    prompt: str
    record: Record | None = None
    reference: Path | None = None
    tag: str | None = None
