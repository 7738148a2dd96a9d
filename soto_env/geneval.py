"""GenEval's records and its rules for judging detections (Ghosh et al., 2023), for any detector."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from soto_env.errors import SotoError
from soto_env.protocols import Verdict
from soto_env.tasks import Clause, Record, Relation

Box = tuple[float, float, float, float]
Color = Literal["red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white"]

COLORS: tuple[str, ...] = get_args(Color)
MIN_CONFIDENCE = 0.3
MIN_COUNTING_CONFIDENCE = 0.9
MAX_PER_CLASS = 16
POSITION_MARGIN = 0.1  # The share of two boxes' summed sizes that does not count as an offset between them.


@dataclass(frozen=True)
class Detection:
    """An object found in an image. `box` is (x0, y0, x1, y1) in pixels, with y growing downward."""

    name: str
    confidence: float
    box: Box
    color: str | None = None


def relations(box_a: Box, box_b: Box) -> set[Relation]:
    """Return where A lies as seen from B: nothing if they nearly coincide, and two relations on a diagonal."""
    offset, clearance = [], []
    for low, high in ((0, 2), (1, 3)):
        shift = (box_a[low] + box_a[high] - box_b[low] - box_b[high]) / 2
        margin = POSITION_MARGIN * (box_a[high] - box_a[low] + box_b[high] - box_b[low])
        offset.append(shift)
        clearance.append(math.copysign(max(abs(shift) - margin, 0), shift))
    if all(abs(value) < 1e-3 for value in clearance):
        return set()
    # GenEval divides by the length of the whole offset, so (x, y) is shorter than a unit vector.
    x, y = (value / math.hypot(*offset) for value in clearance)
    strengths: dict[Relation, float] = {"left of": -x, "right of": x, "above": -y, "below": y}
    return {relation for relation, strength in strengths.items() if strength > 0.5}


def evaluate(record: Record, detections: Iterable[Detection]) -> Verdict:
    """Judge one image from all its detections, in any order. GenEval's confidence thresholds are applied here."""
    threshold = MIN_COUNTING_CONFIDENCE if record.tag == "counting" else MIN_CONFIDENCE
    ranked = sorted((found for found in detections if found.confidence > threshold), key=lambda d: -d.confidence)

    def best(name: str) -> list[Detection]:
        return [found for found in ranked if found.name == name][:MAX_PER_CLASS]

    reasons = []
    matches: list[list[Detection]] = []  # One entry for each include clause, empty if it failed.
    for clause in record.include:
        objects = best(clause.name)[: clause.count]
        reason = _object_fault(clause, objects) or _position_fault(clause, objects, record, matches)
        matches.append([] if reason else objects)
        if reason:
            reasons.append(reason)
    for clause in record.exclude:
        if (count := len(best(clause.name))) >= clause.count:
            reasons.append(f"{clause.name}: expected fewer than {clause.count}, found {count}")
    return Verdict(not reasons, "; ".join(reasons))


def _object_fault(clause: Clause, objects: Sequence[Detection]) -> str | None:
    if len(objects) < clause.count:
        return f"{clause.name}: expected at least {clause.count}, found {len(objects)}"
    if clause.color and any(found.color != clause.color for found in objects):
        colors = ", ".join(found.color or "no known colour" for found in objects)
        return f"{clause.name}: expected {clause.color}, found {colors}"
    return None


def _position_fault(
    clause: Clause, objects: Sequence[Detection], record: Record, matches: Sequence[Sequence[Detection]]
) -> str | None:
    if clause.position is None:
        return None
    relation, index = clause.position
    expected = f"{clause.name}: expected {relation} the {record.include[index].name}"
    if not matches[index]:
        return f"{expected}, which is missing or wrong"
    for subject in objects:
        for target in matches[index]:
            if relation not in (actual := relations(subject.box, target.box)):
                return f"{expected}, found {' and '.join(sorted(actual)) or 'too close to'} it"
    return None


_Word = Annotated[str, StringConstraints(strict=True, strip_whitespace=True, to_lower=True, min_length=1)]


class _ExcludeJson(BaseModel, extra="forbid", defer_build=True):
    """GenEval only counts what it excludes, so a colour or position here would be silently ignored."""

    name: _Word = Field(alias="class")
    count: int = Field(strict=True, ge=1)


class _IncludeJson(_ExcludeJson):
    color: Color | None = None
    position: tuple[Relation, Annotated[int, Field(strict=True, ge=0)]] | None = None


class _RecordJson(BaseModel, extra="forbid", defer_build=True):
    tag: _Word
    include: list[_IncludeJson] = Field(min_length=1)
    exclude: list[_ExcludeJson] = []
    prompt: str = ""


def record_from_json(data: dict[str, Any]) -> Record:
    """Read a parsed line of GenEval's `evaluation_metadata.jsonl`. Its `prompt` is allowed but not kept."""
    try:
        parsed = _RecordJson.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        problem = "Input should be a JSON object" if first["type"] == "model_type" else first["msg"]
        raise SotoError(f"Bad GenEval record at {place}: {problem}.") from None
    for index, clause in enumerate(parsed.include):
        if clause.position and clause.position[1] >= index:
            raise SotoError(f"Bad GenEval record at include.{index}.position: It must point at an earlier clause.")
    return Record(
        parsed.tag,
        tuple(Clause(**dict(clause)) for clause in parsed.include),
        tuple(Clause(**dict(clause)) for clause in parsed.exclude),
    )


def record_to_json(record: Record) -> dict[str, Any]:
    """Return the record in GenEval's format, less the `prompt`."""
    data = {"tag": record.tag, "include": [_clause_to_json(clause) for clause in record.include]}
    if record.exclude:
        data["exclude"] = [_clause_to_json(clause) for clause in record.exclude]
    return data


def _clause_to_json(clause: Clause) -> dict[str, Any]:
    data = {"class": clause.name, "count": clause.count}
    if clause.color:
        data["color"] = clause.color
    if clause.position:
        data["position"] = list(clause.position)
    return data
