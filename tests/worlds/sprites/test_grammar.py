import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from soto_env.errors import SotoError
from soto_env.geneval import record_from_json, record_to_json
from soto_env.tasks import Clause, Record
from soto_env.worlds.sprites.grammar import compose, describe, parse
from soto_env.worlds.sprites.vocabulary import CLASSES, COLORS, RELATIONS


@pytest.mark.skipif("SOTO_GENEVAL" not in os.environ, reason="set SOTO_GENEVAL to GenEval's evaluation_metadata.jsonl")
def test_every_geneval_prompt_parses_to_its_own_record():
    lines = [json.loads(line) for line in Path(os.environ["SOTO_GENEVAL"]).read_text().splitlines()]
    assert len(lines) == 553
    for line in lines:
        record = parse(line["prompt"])
        assert record == record_from_json(line)
        assert record_to_json(record) | {"prompt": line["prompt"]} == line


@pytest.mark.parametrize(
    ("prompt", "record"),
    [
        ("a tv remote", Record("single_object", (Clause("tv remote"),))),
        ("an orange", Record("single_object", (Clause("orange"),))),
        ("an orange orange", Record("colors", (Clause("orange", color="orange"),))),
        ("a tv and a hot dog", Record("two_object", (Clause("tv"), Clause("hot dog")))),
        ("three oranges", Record("counting", (Clause("orange", 3),), (Clause("orange", 4),))),
        ("a cup above a cow", Record("position", (Clause("cow"), Clause("cup", position=("above", 0))))),
        ("a red cup and a pink cow", Record("color_attr", (Clause("cup", 1, "red"), Clause("cow", 1, "pink")))),
        (
            "two red cups under a cow",
            Record("3_objects_1_relation", (Clause("cow"), Clause("cup", 2, "red", ("below", 0))), (Clause("cup", 3),)),
        ),
    ],
)
def test_records(prompt, record):
    assert parse(prompt) == record


def test_each_relation_links_its_neighbours():
    prompt = "a photo of a red car left of a blue dog above a cup and a kite"
    include = (Clause("cup"), Clause("dog", 1, "blue", ("above", 0)), Clause("car", 1, "red", ("left of", 1)))
    assert parse(prompt) == Record("4_objects_2_relations", (*include, Clause("kite")))
    assert describe(parse(prompt)) == prompt


@pytest.mark.parametrize(
    ("prompt", "canonical"),
    [
        ("  A Photo\tof a RED   car .\n", "a red car"),
        ("an image of the cat", "a cat"),
        ("picture of one apple", "an apple"),
        ("a photo of, a red, car,", "a red car"),
        ("a cat,a dog, and a cup", "a cat and a dog and a cup"),
        ("A cat!", "a cat"),
        ("\u201cA hot-dog & a (red) cup?!\u201d", "a hot dog and a red cup"),
        ("A photo of: a cat; a dog. A cup\u2026", "a cat and a dog and a cup"),
        ("a cat - a dog \u2014 \uff12 cups", "a cat and a dog and two cups"),
        ("an orange and a white cat", "an orange and a white cat"),
        ("an orange cat and white dog", "an orange cat and a white dog"),
        ("an apple, orange, and banana", "an apple and an orange and a banana"),
        ("an orange above white cat", "an orange above a white cat"),
        ("a cat a dog", "a cat and a dog"),
        ("apple, orange, banana", "an apple and an orange and a banana"),
        ("a cat, to the left of a dog", "a cat left of a dog"),
        ("a cat on top of a dog beneath a cup", "a cat above a dog below a cup"),
        ("2 benchs and the two knifes", "two benches and two knives"),
        ("two sheeps and two persons", "two sheep and two people"),
        ("3 computer mouses", "three computer mice"),
        ("a pair of skis and two scissors", "a skis and two pairs of scissors"),
    ],
)
def test_wordings(prompt, canonical):
    assert describe(parse(prompt)) == f"a photo of {canonical}"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a photo of a unicorn", "'unicorn'.*nearest.*flexar-113m.*janus-pro-7b"),
        ("a purpel girafe", "'purpel girafe'.*'giraffe'"),
        ("a hair dryer and a keyboard", "'hair dryer' .nearest: 'hair drier'.*'keyboard'.*'computer keyboard'"),
        ("a cat|dog", r"'cat\|dog'"),
        ("", "empty"),
        (" , .", "empty"),
        ("a photo of", "object is missing"),
        ("a cat left of", "object is missing"),
        ("a dog bed", "at 'bed'"),
        ("a red blue car", "one colour, not 'red blue'"),
        ("a dog and a black and white cat", "one colour, not 'black and white'"),
        ("a white and orange cat", "one colour, not 'white and orange'"),
        ("an orange and white cat", "'an orange and white cat' is ambiguous.*fruit or a colour"),
        ("an orange-and-white cat", "ambiguous"),
        ("two orange & white cats", "ambiguous"),
        ("a black, orange, and white cat", "ambiguous"),
        ("an orange, white cat", "'an orange, white cat' is ambiguous"),
        ("a cat, orange", "ambiguous"),
        ("a red car and bus", "the bus may be red too"),
        ("-2 cats", "cannot draw '-2'"),
        ("a cat above a dog and left of a cup", "at 'left of a cup'"),
        ("red cars", "needs a count"),
        ("0 cars", "needs a count"),
        ("five cars", "at most 4 objects, not 5"),
        ("three cars and 12 dogs", "at most 4 objects, not 15"),
        ("a red car and a blue car", "'car' more than once"),
        ("a cat left of a dog left of a cup left of a cow", "No scene"),
        pytest.param("a cat " * 10_000, "60000 characters", id="huge"),
    ],
)
def test_errors(prompt, message):
    with pytest.raises(SotoError, match=message):
        parse(prompt)


def test_describe_refuses_what_the_grammar_cannot_say():
    include = (Clause("cat"), Clause("dog", position=("above", 0)), Clause("cup", position=("below", 0)))
    with pytest.raises(SotoError, match="same clause"):
        describe(Record("fork", include))


def test_every_class_has_a_plural_that_parses():
    for name in CLASSES:
        record = compose([Clause(name, 2)], [])
        assert parse(describe(record)) == record


clauses = st.builds(Clause, st.sampled_from(CLASSES), st.sampled_from([1, 1, 1, 2]), st.sampled_from([None, *COLORS]))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(clauses, st.sampled_from([None, *RELATIONS])), min_size=1, max_size=4))
def test_parse_undoes_describe(parts):
    phrases, links = zip(*parts, strict=True)
    try:
        record = compose(phrases, links[1:])
    except SotoError:
        reject()
    assert parse(describe(record)) == record
    assert record_from_json(record_to_json(record)) == record


words = st.sampled_from(["a", "the", "2", "orange", "tv", "remote", "cats", "and", ",", "above", "photo of", "²", "."])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(words, max_size=6).map(" ".join))
def test_any_text_parses_or_gets_a_plain_error(prompt):
    with suppress(SotoError):
        assert 1 <= sum(clause.count for clause in parse(prompt).include) <= 4
