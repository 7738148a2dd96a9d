"""The scoring rules, on detections that are written out."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from soto_env import SotoError, Task, geneval
from soto_env.protocols import Explains
from soto_env.tasks import Clause, Record
from soto_env.verifiers.grounded.colors import crop
from soto_env.verifiers.grounded.detectors import Proposals
from soto_env.verifiers.grounded.rules import COLORS
from soto_env.verifiers.grounded.verifier import Grounded

RELATIONS = ("left of", "right of", "above", "below")


def thing(name, cell, color="red", confidence=1.0):
    """An object in a cell of a 3 x 3 grid, numbered row by row, or in a box."""
    x, y = (cell % 3, cell // 3) if isinstance(cell, int) else (0, 0)
    box = (x / 3, y / 3, (x + 1) / 3, (y + 1) / 3) if isinstance(cell, int) else cell
    return geneval.Detection(name, confidence, box, color)


class Scripted:
    """Sees the given objects in each row."""

    flops, threshold = 1.0, 0.5

    def __init__(self, scenes):
        self.scenes = scenes

    def check(self, names):
        pass

    def detect(self, images, names):
        rows, width = len(names), max(map(len, names))
        logits, boxes, colors = (
            torch.full((rows, width, 12), -30.0),
            torch.zeros(rows, 12, 4),
            torch.zeros(rows, 10, 12),
        )
        for row, scene in enumerate(self.scenes):
            logits[row, len(names[row]) :] = 5  # Padding may hold anything.
            for index, found in enumerate(scene):
                boxes[row, index] = torch.tensor(found.box)
                colors[row, COLORS.index(found.color), index] = 1
                for slot in (slot for slot, name in enumerate(names[row]) if name == found.name):
                    logits[row, slot, index] = torch.tensor(found.confidence).logit(1e-7)
        return Proposals(logits, boxes, colors)


def scores(records, scenes, **options):
    tasks = [Task("", record) for record in records]
    return Grounded(Scripted(scenes), **options).score(torch.zeros(len(tasks), 3, 1, 1), tasks).tolist()


def score(record, *scene, **options):
    return pytest.approx(scores([record], [scene], **options)[0], abs=1e-5)


def asking(*include, exclude=()):
    return Record("test", include, exclude)


CAT = asking(Clause("cat"))
TWO_CLOCKS = asking(Clause("clock", 2), exclude=(Clause("clock", 3),))
DOG_LEFT_OF_CAT = asking(Clause("cat"), Clause("dog", position=("left of", 0)))


@pytest.mark.parametrize(("count", "expected"), list(enumerate([0, 1 / 2, 1, 2 / 3, 2 / 4, 2 / 5])))
def test_too_few_and_too_many_both_cost(count, expected):
    assert score(TWO_CLOCKS, *(thing("clock", cell) for cell in range(count))) == expected


def test_surplus_that_the_record_allows_costs_less():
    assert score(CAT, thing("cat", 0), thing("cat", 1)) == 1 / 1.25


def test_an_extra_box_costs_as_far_as_it_rivals_the_best():
    clocks = thing("clock", 0, confidence=0.4), thing("clock", 1, confidence=0.4)
    assert score(TWO_CLOCKS, *clocks, thing("clock", 2, confidence=0.4)) == 0.8 / (2 + 0.4)
    assert score(TWO_CLOCKS, *clocks, thing("clock", 2, confidence=0.04)) == 0.8 / (2 + 0.004)


def test_a_class_that_is_only_excluded_is_a_term_of_its_own():
    record = asking(Clause("cat"), exclude=(Clause("dog", 2),))
    assert score(record, thing("cat", 0), thing("dog", 1)) == 1
    assert score(record, thing("cat", 0), thing("dog", 1), thing("dog", 2)) == (1 + 1 / 2) / 2


def test_a_faint_object_earns_a_little_and_the_threshold_earns_half():
    assert score(CAT, thing("cat", 0, confidence=0.05)) == 0.05
    assert score(CAT, thing("cat", 0, confidence=0.05), threshold=0.05) == 0.5


def test_duplicates_parts_and_groups_are_not_objects():
    clocks = thing("clock", 0, confidence=0.9), thing("clock", 2, confidence=0.9)
    duplicate, part = thing("clock", (0.02, 0, 0.35, 0.33), confidence=0.8), (0.1, 0.1, 0.2, 0.2)
    group = thing("clock", (0, 0, 1, 0.4))
    assert score(TWO_CLOCKS, group, duplicate, thing("clock", part, confidence=0.7), *clocks) == 0.9


def test_a_hidden_box_hides_nothing():
    chain = [thing("clock", (x, 0, x + 0.4, 1), confidence=c) for x, c in ((0, 0.9), (0.1, 0.8), (0.2, 0.7))]
    assert score(TWO_CLOCKS, *chain) == (0.9 + 0.7) / 2


def test_colours_belong_to_their_objects():
    record = asking(Clause("cat", color="red"), Clause("dog", color="blue"))
    assert score(record, thing("cat", 0, "red"), thing("dog", 1, "blue")) == 1
    assert score(record, thing("cat", 0, "red"), thing("dog", 1, "red")) == 3 / 4
    assert score(record, thing("cat", 0, "blue"), thing("dog", 1, "red")) == 2 / 4
    assert score(record, thing("cat", 0, "red"), thing("cow", 1, "blue")) == 2 / 4


def test_a_position_is_graded_by_its_angle_and_needs_both_objects():
    def with_dog_at(cell):
        return scores([DOG_LEFT_OF_CAT], [[thing("cat", 1), thing("dog", cell)]])[0]

    assert [with_dog_at(cell) for cell in (0, 3, 7, 2)] == pytest.approx([1, 1, 2 / 3, 2 / 3])
    assert with_dog_at(6) == pytest.approx((2 + (2 * 0.8 / 5**0.5) ** 2) / 3)
    assert score(DOG_LEFT_OF_CAT, thing("dog", 0)) == 1 / 3


NAMES, PALETTE = ("cat", "dog"), ("red", "blue")
sides = st.tuples(st.floats(0, 0.7), st.floats(0.05, 0.3)).map(lambda side: (side[0], side[0] + side[1]))
boxes = st.tuples(sides, sides).map(lambda xy: (xy[0][0], xy[1][0], xy[0][1], xy[1][1]))
things = st.builds(thing, st.sampled_from(NAMES), boxes, st.sampled_from(PALETTE), st.floats(0.01, 0.99))
clauses = st.builds(Clause, st.sampled_from(NAMES), st.integers(1, 3), st.sampled_from((None, *PALETTE)))
records = st.sampled_from([TWO_CLOCKS, DOG_LEFT_OF_CAT]) | st.lists(clauses, min_size=1, max_size=3).map(
    lambda include: asking(*include, exclude=(Clause("dog", 2),))
)


@given(boxes, boxes)
def test_a_position_earns_everything_just_when_geneval_accepts_it(dog, cat):
    asked = [asking(Clause("cat"), Clause("dog", position=(relation, 0))) for relation in RELATIONS]
    earned = scores(asked, [[thing("cat", cat), thing("dog", dog)]] * 4)
    assert {r for r, value in zip(RELATIONS, earned, strict=True) if value > 1 - 1e-5} == geneval.relations(dog, cat)


@given(st.lists(st.tuples(records, st.lists(things, max_size=6)), min_size=2, max_size=4))
def test_scores_lie_between_0_and_1_whatever_the_neighbours(rows):
    together = scores(*zip(*rows, strict=True))
    assert together == [score(record, *scene) for record, scene in rows]
    assert all(0 <= value <= 1 for value in together)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, "needs a GenEval record, and 'a cat' has none"),
        (asking(Clause("cat", color="teal")), "got 'teal'"),
        (asking(Clause("cat", 17)), "counts up to 16"),
    ],
)
def test_check_refuses_what_cannot_be_scored(record, message):
    with pytest.raises(SotoError, match=message):
        Grounded(Scripted([])).check(Task("a cat", record))


def test_feedback_names_each_clause_with_its_score_and_box():
    asked = Record("", (Clause("cat", 2), Clause("dog", 1, "blue", ("left of", 0)), Clause("car")), (Clause("bus"),))
    scenes = [[thing("cat", 2), thing("cat", 5), thing("dog", 3, "red"), thing("bus", 8)], [thing("cat", 0)]]
    verifier, images = Grounded(Scripted(scenes)), torch.zeros(2, 3, 1, 1)
    tasks = [Task("", asked), Task("", asking(Clause("cat")))]
    explained, (first, second) = verifier.explain(images, tasks)
    assert isinstance(verifier, Explains) and torch.equal(explained, verifier.score(images, tasks))
    assert [part.label for part in first] == ["2 cat", "1 blue dog left of the cat", "1 car", "no bus"]
    assert [part.score for part in first] == pytest.approx([1, 2 / 3, 0, 0.5], abs=1e-5)
    thirds = [part.box and [round(3 * side) for side in part.box] for part in first + second]
    assert thirds == [[2, 0, 3, 2], [0, 1, 1, 2], None, [2, 2, 3, 3], [0, 0, 1, 1]]


def test_where_no_record_is_required_a_plain_prompt_scores_0():
    verifier = Grounded(Scripted([[thing("cat", 0)]]), required=False)
    tasks = [Task("a sunset"), Task("a cat", asking(Clause("cat")))]
    verifier.check(tasks[0])
    assert verifier.score(torch.zeros(2, 3, 1, 1), tasks).tolist() == pytest.approx([0, 1], abs=1e-5)
    assert list(map(len, verifier.explain(torch.zeros(2, 3, 1, 1), tasks)[1])) == [0, 1]


def test_a_crop_is_the_pixels_of_its_box():
    images = torch.arange(2 * 32.0).view(2, 1, 4, 8)
    crops = crop(images, torch.tensor([[0.25, 0.5, 0.5, 1], [0.75, 0, 1, 0.5]]), 2)
    torch.testing.assert_close(crops, torch.stack([images[0, :, 2:, 2:4], images[1, :, :2, 6:]]))
