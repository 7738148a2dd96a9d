import hashlib
from types import SimpleNamespace

import pytest
import torch

from soto_env import SotoError, Task, load_world
from soto_env.prompts.sets import load_tasks
from soto_env.tasks import Clause, Record
from soto_env.verifiers.similarity import DualEncoderOptions

WORDS = ["car", "dog", "red", "blue"]


def task(name, color=None, count=1):
    return Task("anything", Record("tag", (Clause(name, count, color),)))


@pytest.fixture
def judge(monkeypatch):
    """The world's judge on a stand-in encoder: an image is its four pixels, which stand for WORDS."""

    def text(captions):
        return torch.tensor([[float(word in caption.split()) for word in WORDS] + [0.1] for caption in captions])

    encoder = SimpleNamespace(text=text, image=lambda images: torch.nn.functional.pad(images[:, 0].flatten(1), (0, 1)))
    monkeypatch.setattr(DualEncoderOptions, "encoder", lambda *_: encoder)
    return load_world("ddpm-cifar", "cpu").load_judge()


def test_the_judge_checks_the_class_and_then_the_colour(judge):
    red_car = torch.tensor([[1.0, 0], [1, 0]]).expand(4, 3, 2, 2)
    verdicts = judge.judge(red_car, [task("car"), task("car", "red"), task("car", "blue"), task("dog", "red")])
    assert [verdict.reason for verdict in verdicts] == [
        "",
        "",
        "car: expected blue, found red",
        "expected dog, found car",
    ]
    assert [verdict.correct for verdict in verdicts] == [True, True, False, False]


@pytest.mark.parametrize(
    ("asked", "message"),
    [(task("kite"), "got 'kite'"), (task("car", "pink"), "got 'pink'"), (task("car", count=2), "one object")],
)
def test_the_judge_refuses_what_it_cannot_check(judge, asked, message):
    with pytest.raises(SotoError, match=message):
        judge.check(asked)


def test_the_sets_are_disjoint_judgeable_and_frozen(judge):
    train, test = load_tasks("cifar-train"), load_tasks("cifar-test")
    for one in [*train, *test]:
        judge.check(one)
    assert len({one.prompt for one in [*train, *test]}) == len(train) + len(test) == 200 + 96
    pairs = [{one.record.include for one in tasks if one.record.tag == "color"} for tasks in (train, test)]
    assert not pairs[0] & pairs[1]
    assert {one.record.tag for one in test} == {"class", "color", "free"}
    described = [(one.prompt, one.record.include[0].name, one.record.include[0].color) for one in [*train, *test]]
    assert hashlib.sha256(repr(described).encode()).hexdigest()[:12] == "06672e9acfd8"
