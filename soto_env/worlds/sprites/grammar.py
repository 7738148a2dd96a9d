"""The prompts that the bundled world understands, and what they mean as GenEval records.

    prompt = ["a photo of"] phrase {("and" | "," | relation) phrase}
    phrase = [article | number] [colour] class

A relation links the phrase before it to the phrase after it. A number above one asks for exactly that many.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import permutations, product

from soto_env.errors import SotoError, suggest
from soto_env.geneval import Box, relations
from soto_env.tasks import Clause, Record, Relation
from soto_env.worlds.sprites.vocabulary import CELL_SIZE, CELLS, CLASSES, COLORS, GRID, MAX_OBJECTS, RELATIONS

MAX_PROMPT_LENGTH = 400

_OTHER_WORLDS = (
    "For any text, use --prior uniform --verifier clip, or a world such as ddpm-cifar, flexar-113m or janus-pro-7b."
)
_EXAMPLE = "'a photo of a red car left of a blue dog and two cups'"

_IRREGULAR_PLURALS = {
    "bench": "benches", "bus": "buses", "computer mouse": "computer mice", "knife": "knives", "person": "people",
    "sandwich": "sandwiches", "scissors": "pairs of scissors", "sheep": "sheep", "skis": "pairs of skis",
    "toothbrush": "toothbrushes", "wine glass": "wine glasses",
}  # fmt: skip
_PLURALS = {name: _IRREGULAR_PLURALS.get(name, f"{name}s") for name in CLASSES}
_SINGULAR_NOUNS = {name: name for name in CLASSES} | {f"pair of {name}": name for name in ("scissors", "skis")}
# GenEval forms plurals by rule, so it has "benchs", "knifes" and "sheeps".
_NAIVE_PLURALS = {name + ("es" if name.endswith("s") else "s"): name for name in CLASSES}
_NOUNS = _SINGULAR_NOUNS | _NAIVE_PLURALS | {plural: name for name, plural in _PLURALS.items()}

_NUMERALS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_COUNTS = {"a": 1, "an": 1, "the": 1} | {word: count for count, word in enumerate(_NUMERALS)}
_RELATION_WORDS: dict[str, Relation] = {
    "left of": "left of", "to the left of": "left of", "on the left of": "left of",
    "right of": "right of", "to the right of": "right of", "on the right of": "right of",
    "above": "above", "over": "above", "on top of": "above",
    "below": "below", "under": "below", "underneath": "below", "beneath": "below",
}  # fmt: skip


def _any_of(terms: Iterable[str]) -> str:
    """Longest first, so that "tv remote" wins over "tv"."""
    return "|".join(sorted(terms, key=len, reverse=True))


# These patterns read text in which every word and comma is followed by one space.
_OPENING = re.compile(r"(?:(?:a|an|the) )?(?:photo|photograph|picture|image) of ")
_PHRASE = re.compile(
    rf"(?:(?:the (?!the ))?(?P<count>{_any_of(_COUNTS)}|[0-9]+) )?"
    rf"(?:(?P<color>{_any_of(COLORS)}) )?(?P<noun>{_any_of(_NOUNS)}) (?P<comma>, )?"
)
_TWO_COLORS = re.compile(rf"(?:\S+ )??((?:{_any_of(COLORS)}) (?:and )?(?:{_any_of(COLORS)})) ")
_LINK = re.compile(rf"(?:and |(?P<relation>{_any_of(_RELATION_WORDS)}) )?")
_TERM = re.compile(
    rf"(?<!\S)(?:{_OPENING.pattern}|(?:{_any_of([*_NOUNS, *_COUNTS, *COLORS, *_RELATION_WORDS])}|[0-9]+|and|,) )"
)
_PAUSES = re.compile(r"[,.;:!?\u2013\u2014\u3001\u3002]|(?<!\S)-(?!\S)")  # Each is read as a comma.
# Quotes, brackets, inverted marks, and the hyphen of "hot-dog" are read as spaces.
_DECORATIONS = re.compile(r"""["'()\[\]\u2018\u2019\u201c\u201d\u00ab\u00bb\u00a1\u00bf]|(?<=[a-z])-(?=[a-z])""")
_NOUN_ENDINGS = frozenset(noun.split()[-1] for noun in _NOUNS)


@lru_cache(maxsize=8192)
def parse(prompt: str) -> Record:
    """Return what a prompt asks for, or raise `SotoError` if the world cannot draw it."""
    text = _normalize(prompt)
    _check_words(text)
    phrases: list[Clause] = []
    links: list[Relation | None] = []
    at = opening.end() if (opening := _OPENING.match(text)) else 0
    separated, previous = True, None
    # Without a separator, "a dog bed" would pass for a dog and a bed.
    while (phrase := _PHRASE.match(text, at)) and (separated or phrase["count"]):
        if previous and not links[-1]:
            _check_pair(previous, phrase)
        phrases.append(_clause(phrase))
        if phrase.end() == len(text):
            return compose(phrases, links)
        link = _LINK.match(text, phrase.end())
        assert link  # The pattern also matches nothing.
        links.append(_RELATION_WORDS.get(link["relation"]))
        at, separated, previous = link.end(), bool(link[0] or phrase["comma"]), phrase
    if colors := _TWO_COLORS.match(text, at):
        raise SotoError(f"An object in the sprites world has one colour, not {colors[1]!r}. {_OTHER_WORLDS}")
    place = repr(text[at:].strip()) if text[at:] else "its end, where an object is missing"
    raise SotoError(f"The sprites world cannot read the prompt at {place}. Write it like {_EXAMPLE}. {_OTHER_WORLDS}")


@lru_cache(maxsize=8192)
def is_readable(prompt: str) -> bool:
    """Whether `parse` accepts a prompt."""
    try:
        parse(prompt)
    except SotoError:
        return False
    return True


def list_parts(record: Record) -> list[str]:
    """Word each object and then each position of a record on its own, so that it can be read only one way."""
    objects = [f"{c.count} x {c.name}" + (f" ({c.color})" if c.color else "") for c in record.include]
    places = [f"{c.name} {c.position[0]} {record.include[c.position[1]].name}" for c in record.include if c.position]
    return objects + places


def compose(phrases: Sequence[Clause], links: Sequence[Relation | None]) -> Record:
    """Return the record of `phrases` in word order, where `links[i]` joins phrases i and i + 1 (None for "and")."""
    if (total := sum(phrase.count for phrase in phrases)) > MAX_OBJECTS:
        raise SotoError(f"The sprites world draws at most {MAX_OBJECTS} objects, not {total}. {_OTHER_WORLDS}")
    names = [phrase.name for phrase in phrases]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SotoError(
            f"The prompt names {repeated!r} more than once, and GenEval's rules cannot tell such objects apart. "
            f"Name each class once, as in 'two {_PLURALS[repeated]}'. {_OTHER_WORLDS}"
        )
    include: list[Clause] = []
    waiting: list[tuple[Clause, Relation]] = []
    for phrase, link in zip(phrases, [*links, None], strict=True):
        if link:
            waiting.append((phrase, link))
            continue
        # A position points at an earlier clause, so a chain of relations is stored from its end.
        include.append(phrase)
        while waiting:
            subject, relation = waiting.pop()
            include.append(replace(subject, position=(relation, len(include) - 1)))
    if not _fits_grid(tuple((clause.count, clause.position) for clause in include)):
        raise SotoError(f"No scene on the sprites world's {GRID} x {GRID} grid has all these positions. Drop one.")
    exclude = tuple(Clause(phrase.name, phrase.count + 1) for phrase in phrases if phrase.count > 1)
    return Record(_tag(include), tuple(include), exclude)


def describe(record: Record) -> str:
    """Word a record's `include` clauses as a prompt. `parse(describe(record)) == record` for every parsed record."""
    targets = [clause.position[1] for clause in record.include if clause.position]
    if len(set(targets)) < len(targets):
        raise SotoError("The sprites grammar cannot word two positions that point at the same clause.")

    def chain(clause: Clause) -> str:
        if clause.position is None:
            return noun_phrase(clause)
        relation, target = clause.position
        return f"{noun_phrase(clause)} {relation} {chain(record.include[target])}"

    chains = (chain(clause) for index, clause in enumerate(record.include) if index not in targets)
    return "a photo of " + " and ".join(chains)


def _normalize(prompt: str) -> str:
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise SotoError(
            f"The prompt has {len(prompt)} characters, and the sprites world takes at most {MAX_PROMPT_LENGTH}. "
            + _OTHER_WORLDS
        )
    text = unicodedata.normalize("NFKC", prompt).lower().replace("&", " and ")
    words: list[str] = []
    for word in _PAUSES.sub(" , ", _DECORATIONS.sub(" ", text)).split():
        # Only a comma after a noun tells anything: "apple, orange, banana" has no orange banana.
        if word != "," or (words and words[-1] in _NOUN_ENDINGS):
            words.append(word)
    if not words:
        raise SotoError(f"The prompt is empty. Try {_EXAMPLE}.")
    return " ".join(words) + " "


def _check_words(text: str) -> None:
    # Neighbouring unknown words stay together, so that "hair dryer" finds "hair drier".
    unknown = [stretch.strip() for stretch in _TERM.split(text) if stretch]
    if unknown:
        known = (*CLASSES, *COLORS, *RELATIONS)
        named = " or ".join(f"{words!r} (nearest: {suggest(words, known)})" for words in unknown[:3])
        raise SotoError(f"The sprites world cannot draw {named}. {_OTHER_WORLDS}")


def _check_pair(first: re.Match[str], second: re.Match[str]) -> None:
    """Refuse two phrases, joined by "and" or a comma, where the second may go on describing the first's object."""
    if second["count"]:
        return
    comma_only = first.end() == second.start()
    ends_prompt = second.end() == len(second.string)
    orange_before = first["noun"] == "orange" and (second["color"] or (comma_only and first["count"]))
    orange_after = second["noun"] == "orange" and not second["color"] and comma_only and ends_prompt and first["count"]
    if orange_before or orange_after:  # "an orange and white cat", "an orange, cat", "a cat, orange"
        doubt = "'orange' may be a fruit or a colour"
    elif first["color"] and not second["color"] and not comma_only:  # "a red car and bus"
        doubt = f"the {second['noun']} may be {first['color']} too, or not"
    else:
        return
    words = first.string[first.start() : second.end()].replace(" ,", ",").strip(", ")
    raise SotoError(
        f"{words!r} is ambiguous: {doubt}. Give each object its own article and at most one colour, "
        f"as in 'an orange and a white cat'. {_OTHER_WORLDS}"
    )


def _clause(phrase: re.Match[str]) -> Clause:
    number, noun = phrase["count"] or "a", phrase["noun"]
    count = _COUNTS[number] if number in _COUNTS else int(number)
    if count == 0 or (count == 1 and noun not in _SINGULAR_NOUNS):
        raise SotoError(
            f"{phrase[0].strip(', ')!r} needs a count from 1 to {MAX_OBJECTS} that fits it, "
            f"as in 'one {_NOUNS[noun]}' or 'two {_PLURALS[_NOUNS[noun]]}'."
        )
    return Clause(_NOUNS[noun], count, phrase["color"])


def noun_phrase(clause: Clause) -> str:
    """Word a clause's count, colour and class, as in "two red cars"."""
    noun = _PLURALS.get(clause.name, f"{clause.name}s") if clause.count > 1 else clause.name
    words = f"{clause.color} {noun}" if clause.color else noun
    if clause.count == 1:
        return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"
    return f"{_NUMERALS[clause.count] if clause.count < len(_NUMERALS) else clause.count} {words}"


def _tag(include: Sequence[Clause]) -> str:
    """Return GenEval's task where the prompt has the form of one, and otherwise a name for its size."""
    objects = sum(clause.count for clause in include)
    colored = sum(clause.color is not None for clause in include)
    related = sum(clause.position is not None for clause in include)
    if len(include) == 1:
        return "counting" if objects > 1 else "colors" if colored else "single_object"
    tasks = {(2, 0, 0): "two_object", (2, 2, 0): "color_attr", (2, 0, 1): "position"}
    return tasks.get((objects, colored, related), f"{objects}_objects_{related}_relation{'' if related == 1 else 's'}")


@cache
def _fits_grid(clauses: tuple[tuple[int, tuple[Relation, int] | None], ...]) -> bool:
    """Whether some choice of cells satisfies clauses given as (count, position). Few such tuples exist."""
    owners = [index for index, (count, _) in enumerate(clauses) for _ in range(count)]
    needs = [
        (a, b, position[0])
        for a, b in product(range(len(owners)), repeat=2)
        if (position := clauses[owners[a]][1]) and position[1] == owners[b]
    ]
    return any(
        all(relation in _cell_relations(cells[a], cells[b]) for a, b, relation in needs)
        for cells in permutations(range(CELLS), len(owners))
    )


@cache
def _cell_relations(cell_a: int, cell_b: int) -> set[Relation]:
    return relations(cell_box(cell_a), cell_box(cell_b))


def cell_box(cell: int) -> Box:
    """Return the box that an object in this cell has under GenEval's position rule."""
    row, column = divmod(cell, GRID)
    return column * CELL_SIZE, row * CELL_SIZE, (column + 1) * CELL_SIZE, (row + 1) * CELL_SIZE
