import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soto_env.errors import SotoError
from soto_env.geneval import Detection, evaluate, record_from_json, record_to_json, relations
from soto_env.tasks import Clause, Record

MIRROR = {"left of": "right of", "right of": "left of", "above": "below", "below": "above"}
CAT = {"class": "cat", "count": 1}


def square(x, y):
    return (x, y, x + 10, y + 10)


def found(name, x=0, y=0, confidence=1.0, color=None):
    return Detection(name, confidence, square(x, y), color)


# Two squares of side 10 have a margin of 2 on each axis.
@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (0, 0, set()),
        (2, -2, set()),
        (4, 0, set()),  # (4 - 2) / 4 is not above 0.5.
        (4.1, 0, {"right of"}),
        (-10, 0, {"left of"}),
        (0, -10, {"above"}),
        (10, 10, {"right of", "below"}),  # 8 / 14.1
        (6, 6, set()),  # 4 / 8.5: the divisor is the whole offset.
        (10, 20, {"below"}),  # 8 / 22.4 and 18 / 22.4
    ],
)
def test_relations(x, y, expected):
    assert relations(square(x, y), square(0, 0)) == expected


def test_margin_uses_both_boxes_and_each_axis():
    assert relations(square(20, 0), (-45, 0, 55, 10)) == set()  # (20 - 11) / 20
    assert relations(square(20, 0), (0, -45, 10, 55)) == {"right of"}  # (20 - 2) / 20


boxes = st.tuples(*[st.integers(0, 99)] * 4).map(lambda v: (v[0], v[1], v[0] + v[2], v[1] + v[3]))


@settings(derandomize=True, deadline=None)
@given(boxes, boxes)
def test_swapping_boxes_mirrors_relations(a, b):
    assert relations(b, a) == {MIRROR[relation] for relation in relations(a, b)}


def test_surplus_objects_cost_nothing_and_weak_ones_do_not_count():
    record = Record("single_object", (Clause("cat"),))
    assert evaluate(record, [found("cat", confidence=0.31), found("cat"), found("dog")]).correct
    verdict = evaluate(record, [found("cat", confidence=0.3)])
    assert (verdict.correct, verdict.reason) == (False, "cat: expected at least 1, found 0")


@pytest.mark.parametrize(
    ("confidences", "reason"),
    [
        ([1, 0.95], ""),
        ([1, 0.95, 0.9], ""),
        ([1, 0.9], "cat: expected at least 2, found 1"),
        ([1, 1, 0.91], "cat: expected fewer than 3, found 3"),
        ([1] * 20, "cat: expected fewer than 3, found 16"),
    ],
)
def test_counting_is_exact_and_needs_high_confidence(confidences, reason):
    record = Record("counting", (Clause("cat", 2),), (Clause("cat", 3),))
    verdict = evaluate(record, [found("cat", confidence=value) for value in confidences])
    assert (verdict.correct, verdict.reason) == (not reason, reason)


def test_colour_is_read_from_the_most_confident_only():
    record = Record("colors", (Clause("car", color="red"),))
    red = found("car", confidence=0.8, color="red")
    assert evaluate(record, [found("car", confidence=0.7, color="blue"), red]).correct
    assert evaluate(record, [red, found("car", color="blue")]).reason == "car: expected red, found blue"
    assert not evaluate(record, [found("car")]).correct


def test_every_pair_must_hold_and_the_target_must_pass():
    record = Record("position", (Clause("dog", color="red"), Clause("cat", 2, position=("left of", 0))))
    dog, cats = found("dog", 40, color="red"), [found("cat", 0), found("cat", 20)]
    assert evaluate(record, [dog, *cats]).correct
    assert evaluate(record, [dog, cats[0], found("cat", 60)]).reason == (
        "cat: expected left of the dog, found right of it"
    )
    assert evaluate(record, [found("dog", 40, color="blue"), *cats]).reason == (
        "dog: expected red, found blue; cat: expected left of the dog, which is missing or wrong"
    )


def test_json_round_trip():
    data = {
        "tag": "mixed",
        "include": [CAT, {"class": "dog", "count": 2, "color": "red", "position": ["above", 0]}],
        "exclude": [{"class": "dog", "count": 3}],
    }
    record = record_from_json(data | {"prompt": "two red dogs above a cat"})
    assert record == Record("mixed", (Clause("cat"), Clause("dog", 2, "red", ("above", 0))), (Clause("dog", 3),))
    assert json.loads(json.dumps(record_to_json(record))) == record_to_json(record) == data


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"tag": 3}, "tag"),
        ({"includes": []}, "includes"),
        ({"include": []}, "include"),
        ({"include": ["cat"]}, "include.0: Input should be a JSON object"),
        ({"include": [{"class": "cat"}]}, "include.0.count"),
        ({"include": [CAT | {"count": 0}]}, "include.0.count"),
        ({"include": [CAT | {"count": True}]}, "include.0.count"),
        ({"include": [CAT | {"colour": "red"}]}, "include.0.colour"),
        ({"include": [CAT | {"position": ["above", 0]}]}, "include.0.position"),
        ({"include": [CAT, CAT | {"position": ["above", -1]}]}, "include.1.position"),
        ({"include": [CAT, CAT | {"position": ["near", 0]}]}, "include.1.position"),
        ({"exclude": [CAT | {"color": "red"}]}, "exclude.0.color"),
    ],
)
def test_bad_json_names_the_place(change, place):
    with pytest.raises(SotoError, match=f"record at {place}"):
        record_from_json({"tag": "single_object", "include": [CAT]} | change)
