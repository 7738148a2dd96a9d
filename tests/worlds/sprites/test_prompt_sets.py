import hashlib
from collections import Counter
from itertools import permutations, product

import pytest

from soto_env.errors import SotoError
from soto_env.geneval import Detection, evaluate
from soto_env.prompts.sets import load_tasks
from soto_env.worlds.sprites.grammar import cell_box, parse
from soto_env.worlds.sprites.prompt_sets import HARD_MIX, PROMPT_SETS, meaning, prompt_set
from soto_env.worlds.sprites.vocabulary import CELLS, CLASSES, COLORS

GENEVAL_TAGS = ("single_object", "two_object", "counting", "colors", "position", "color_attr")


def tags(tasks):
    return Counter(task.record.tag for task in tasks)


def test_test_set_has_genevals_tasks_evenly_spread():
    assert tags(prompt_set("sprites-test")) == dict.fromkeys(GENEVAL_TAGS, 50)
    assert tags(prompt_set("sprites-test")[:12]) == dict.fromkeys(GENEVAL_TAGS, 2)


def test_hard_set_follows_its_mix():
    scenes = [task.record.include for task in prompt_set("sprites-hard")]
    assert len(scenes) == 200
    assert Counter((len(scene), sum(bool(clause.position) for clause in scene)) for scene in scenes) == +Counter(
        HARD_MIX
    )
    assert all(clause.color and clause.count == 1 for scene in scenes for clause in scene)


def test_some_scene_passes_each_hard_prompt():
    by_positions = {tuple(c.position for c in task.record.include): task.record for task in prompt_set("sprites-hard")}
    for record in by_positions.values():
        scenes = (
            [Detection(c.name, 1, cell_box(cell), c.color) for c, cell in zip(record.include, cells, strict=True)]
            for cells in permutations(range(CELLS), len(record.include))
        )
        assert any(evaluate(record, scene).correct for scene in scenes)


def test_train_set_is_half_of_each_kind_and_shuffled():
    easy = [task.record.tag in GENEVAL_TAGS for task in prompt_set("sprites-train")]
    assert (len(easy), sum(easy)) == (4000, 2000)
    assert 70 < sum(easy[:200]) < 130


def test_prompts_parse_to_their_records_and_no_meaning_repeats():
    tasks = [task for name in PROMPT_SETS for task in prompt_set(name)]
    assert all(parse(task.prompt) == task.record for task in tasks)
    assert len({meaning(task.record) for task in tasks}) == len(tasks)
    assert tags(tasks)["single_object"] == len(CLASSES)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("a cat and a red dog", "a red dog and a cat", True),
        ("a cat left of a dog above a cup", "a cup below a dog right of a cat", True),
        ("a cat left of a dog", "a dog left of a cat", False),
        ("a cat left of a dog", "a cat above a dog", False),
        ("a red cat and a dog", "a cat and a red dog", False),
        ("two cats", "three cats", False),
    ],
)
def test_meaning(first, second, same):
    assert (meaning(parse(first)) == meaning(parse(second))) == same


def test_novel_pairs_of_class_and_colour_are_in_no_other_set():
    pairs = {name: {(c.name, c.color) for t in prompt_set(name) for c in t.record.include} for name in PROMPT_SETS}
    novel = pairs.pop("sprites-novel")
    assert Counter(color for _, color in novel) == dict.fromkeys(COLORS, 4)
    assert not novel & set().union(*pairs.values())
    assert set(product(CLASSES, COLORS)) - pairs["sprites-train"] == novel
    assert tags(prompt_set("sprites-novel")) == tags(prompt_set("sprites-hard"))


def test_the_named_sets_never_change():
    """Published accuracies hold for these prompts only."""
    texts = {name: "\n".join(task.prompt for task in load_tasks(name)) for name in PROMPT_SETS}
    assert {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()} == {
        "sprites-train": "e1f29801f45ac484",
        "sprites-test": "5e9da9a38619e072",
        "sprites-hard": "4df1515e8028fcc5",
        "sprites-novel": "3497497fa3a144fc",
    }


def test_unknown_name():
    with pytest.raises(SotoError, match=r"'sprites-tset'.*sprites-test"):
        prompt_set("sprites-tset")
