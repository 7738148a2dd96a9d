"""The bundled world's named prompt sets, generated from its grammar. No two of their prompts mean the same."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from typing import TypeVar

from soto_env.errors import SotoError
from soto_env.tasks import Clause, Record, Task
from soto_env.worlds.sprites.grammar import compose, describe
from soto_env.worlds.sprites.vocabulary import CLASSES, COLORS, MAX_OBJECTS, RELATIONS

T = TypeVar("T")
Palette = Mapping[str, Sequence[str]]  # The classes to choose from, each with the colours that it may have.
_ALL_COLORS: Palette = dict.fromkeys(CLASSES, COLORS)

# (objects, relations): how many prompts of sprites-hard and sprites-novel, and of sprites-train, have that form.
HARD_MIX = {(3, 0): 5, (3, 1): 5, (3, 2): 20, (4, 0): 5, (4, 1): 20, (4, 2): 70, (4, 3): 75}
_TRAIN_MIX = {(3, 0): 100, (3, 1): 200, (3, 2): 300, (4, 0): 200, (4, 1): 350, (4, 2): 500, (4, 3): 350}
NOVEL_PAIRS_PER_COLOR = 4


@dataclass(frozen=True)
class _Form:
    classes: int
    relations: int = 0
    colored: bool = False
    counted: bool = False


# GenEval's tasks, each with its share of sprites-train. Only 80 single-object and 240 counting prompts exist.
_GENEVAL_FORMS = {
    _Form(1): 30,
    _Form(2): 450,
    _Form(1, counted=True): 170,
    _Form(1, colored=True): 450,
    _Form(2, relations=1): 450,
    _Form(2, colored=True): 450,
}


def prompt_set(name: str) -> tuple[Task, ...]:
    """Return the tasks of one of `PROMPT_SETS`, with their records. The first n are a fair sample of the set."""
    if name not in PROMPT_SETS:
        raise SotoError(f"Unknown prompt set {name!r}. The sets are {', '.join(PROMPT_SETS)}.")
    return PROMPT_SETS[name]()


def meaning(record: Record) -> Hashable:
    """Return a value that ignores the order of phrases, and whether A is left of B or B right of A."""
    positions = set()
    for clause in record.include:
        if clause.position:
            relation, index = clause.position
            pair = (clause.name, record.include[index].name)
            horizontal, mirrored = relation in ("left of", "right of"), relation in ("right of", "below")
            positions.add((horizontal, pair[::-1] if mirrored else pair))
    return frozenset(replace(clause, position=None) for clause in record.include), frozenset(positions)


@cache
def _test() -> tuple[Task, ...]:
    return _generate(dict.fromkeys(_GENEVAL_FORMS, 50), Random(1))


@cache
def _hard() -> tuple[Task, ...]:
    return _generate(_hard_forms(HARD_MIX), Random(2))


@cache
def _train() -> tuple[Task, ...]:
    rng = Random(3)
    sizes = _GENEVAL_FORMS | _hard_forms(_TRAIN_MIX)
    palette = {name: [color for color in COLORS if color != novel_pairs().get(name)] for name in CLASSES}
    return tuple(sorted(_generate(sizes, rng, palette, avoid=_test() + _hard()), key=lambda _: rng.random()))


@cache
def _novel() -> tuple[Task, ...]:
    return _generate(_hard_forms(HARD_MIX), Random(5), {name: [color] for name, color in novel_pairs().items()})


@cache
def novel_pairs() -> Mapping[str, str]:
    """Map some classes to the one colour that they have in sprites-novel, and in no other set."""
    rng, pairs = Random(4), dict[str, str]()
    used = {(clause.name, clause.color) for task in _test() + _hard() if task.record for clause in task.record.include}
    for color in COLORS:
        free = [name for name in CLASSES if name not in pairs and (name, color) not in used]
        pairs |= dict.fromkeys(_pick_distinct(free, NOVEL_PAIRS_PER_COLOR, rng), color)
    return pairs


PROMPT_SETS: dict[str, Callable[[], tuple[Task, ...]]] = {
    "sprites-train": _train,
    "sprites-test": _test,
    "sprites-hard": _hard,
    "sprites-novel": _novel,
}


def _hard_forms(mix: dict[tuple[int, int], int]) -> dict[_Form, int]:
    return {_Form(objects, relations, colored=True): size for (objects, relations), size in mix.items()}


def _generate(
    sizes: dict[_Form, int], rng: Random, palette: Palette = _ALL_COLORS, avoid: Sequence[Task] = ()
) -> tuple[Task, ...]:
    """Draw new prompts of each form, and spread each form evenly over the result."""
    taken = {meaning(task.record) for task in avoid if task.record}
    placed: list[tuple[float, Task]] = []
    for form, size in sizes.items():
        for index in range(size):
            record = _sample(form, palette, rng)
            while (key := meaning(record)) in taken:
                record = _sample(form, palette, rng)
            taken.add(key)
            placed.append(((index + 0.5) / size, Task(describe(record), record)))
    return tuple(task for _, task in sorted(placed, key=lambda entry: entry[0]))


def _sample(form: _Form, palette: Palette, rng: Random) -> Record:
    phrases = [
        Clause(
            name,
            count=_pick(range(2, MAX_OBJECTS + 1), rng) if form.counted else 1,
            color=_pick(palette[name], rng) if form.colored else None,
        )
        for name in _pick_distinct(list(palette), form.classes, rng)
    ]
    gaps = range(form.classes - 1)
    related = _pick_distinct(gaps, form.relations, rng)
    while True:
        with suppress(SotoError):  # Some chains do not fit the grid, such as four objects in a row.
            return compose(phrases, [_pick(RELATIONS, rng) if gap in related else None for gap in gaps])


def _pick(options: Sequence[T], rng: Random) -> T:
    """Python promises the same numbers in every version only for `random()`, not for `choice` or `shuffle`."""
    return options[int(rng.random() * len(options))]


def _pick_distinct(options: Sequence[T], count: int, rng: Random) -> list[T]:
    left = list(options)
    return [left.pop(_pick(range(len(left)), rng)) for _ in range(count)]
