from pathlib import Path

import pytest
import torch
from PIL import Image
from toy_world import ToyDetokenizer, toy_world

from soto_agents import Direct
from soto_env import Simulator, Task
from soto_env.reporting import explore


def test_explore_draws_a_row_for_each_seed_and_the_sample_that_direct_gives(soto):
    status, out, _ = soto("explore", "a red car", "--world", "toy", "--seeds", "2", "--count", "6", "--seed", "3")
    (answer,) = Direct().search(Simulator("toy"), ["a red car"], 1, 3)
    assert (status, out.splitlines()[0]) == (0, f"Tokens: {' '.join(map(str, answer.tokens))}")
    assert [Image.open(f"runs/explore/{name}.png").size for name in ("first-tokens", "prefixes")] == [
        (967, 443),
        (750, 443),
    ]


def test_explore_encodes_an_image(soto, monkeypatch):
    Image.new("RGB", (40, 30), "white").save("white.png")
    args = ("explore", "--world", "toy", "--image", "white.png", "--seeds", "1", "--count", "1")
    assert "cannot encode images" in soto(*args)[2]
    monkeypatch.setattr(ToyDetokenizer, "encode", lambda _, x: (22 * x[:, 0, 0]).to(torch.long), raising=False)
    assert soto(*args)[1].startswith("Tokens: 22 22 22 22 22 22 22 22\n")


def test_first_tokens_are_distinct_and_prefixes_double():
    simulator = Simulator(toy_world())
    for task in (None, Task("a red car")):
        assert sorted(explore.first_tokens(simulator, task, 32, 0)) == list(range(23))
    assert explore.doubling_prefixes(simulator, [5, 6, 7]) == {
        "1 token": [5],
        "2 tokens": [5, 6],
        "3 tokens": [5, 6, 7],
    }


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "has no prompts"),
        (["a dragon"], "cannot draw"),
        (["--tokens", "23"], "tokens go from 0 to 22"),
        (["--tokens", *"123456789"], "1 to 8 tokens"),
        (["--tokens", "1", "--image", "a.png"], "not both"),
        (["--image", "a.png"], "Cannot read the image"),
        (["--seeds", "0"], "go from 1 to 32"),
        (["--tokens", "1", "--seed", "-1"], "-1"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(soto, args, message):
    status, _, err = soto("explore", "--world", "toy", *args)
    assert (status, Path("runs").exists()) == (2, False)
    assert message in err
