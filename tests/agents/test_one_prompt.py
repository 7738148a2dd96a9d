"""`soto_agents.search`, stopping early, keeping several images, and the notebook's view."""

import base64
import io
import json
import re
from itertools import count
from pathlib import Path

import gymnasium as gym
import pytest
from PIL import Image
from toy_world import PROMPTS, ToyVerifier, toy_world

import soto_agents
from soto_agents import Beam, BestOfN, SearchAgent
from soto_env import Simulator, SotoError

AGENTS = ["best-of-n", "beam", "halving"]


class Mine(SearchAgent):
    def solve(self, simulator, tasks, budget, seed):
        for turn in range(int(budget)):
            simulator.score(simulator.complete(simulator.start(tasks, seed + turn)))


def search(**settings):
    return soto_agents.search(PROMPTS[0], **{"world": toy_world()} | settings)


def test_one_line_gives_the_agents_answer_and_its_image():
    answer = search(agent="beam", budget=20, seed=3, width=2, top_k=5, verifier=ToyVerifier())
    (expected,) = Beam(width=2).search(Simulator(toy_world(), top_k=5), PROMPTS[:1], 20, 3)
    assert (answer.tokens, answer.spent, answer.trace) == (expected.tokens, expected.spent, expected.trace)
    assert isinstance(answer.image, Image.Image)
    assert answer.image.tobytes() == expected.image.tobytes()


def test_the_image_is_the_one_that_was_scored():
    answer = soto_agents.search("a photo of a red car", budget=2, quality={"steps": 1})
    env = gym.make("SoTo/Tokens-v0", prompts=[answer.task], render_mode="rgb_array", **answer.settings)
    env.reset(seed=answer.seed)
    for action in answer.actions:
        env.step(action)
    assert abs(env.render().astype(int) - answer.image).max() <= 1


@pytest.mark.parametrize("agent", [*AGENTS, Mine()], ids=str)
def test_until_stops_any_agent_at_the_score(agent):
    easy, never = search(agent=agent, until=-1), search(agent=agent, until=2)
    assert (easy.spent, easy.stopped, len(easy.tokens)) == (1, "until", 8)
    assert (never.spent > 32, never.stopped) == (True, None)


@pytest.mark.parametrize("agent", [*AGENTS, Mine()], ids=str)
def test_seconds_stop_any_agent_with_a_finished_image(agent, monkeypatch):
    monkeypatch.setattr("time.monotonic", count().__next__)  # A second passes at each look at the clock.
    answer = search(agent=agent, seconds=9, budget=500, micro_batch=2)
    assert (answer.stopped, len(answer.tokens), answer.spent < 250) == ("seconds", 8, True)


@pytest.mark.parametrize("agent", ["direct", *AGENTS, Mine()], ids=str)
def test_keep_returns_different_images_best_first_within_the_budget(agent):
    answer = search(agent=agent, keep=4, budget=40)
    kept = [answer, *answer.others]
    assert len({each.image.tobytes() for each in kept}) == len({each.seed for each in kept}) == 4
    assert [each.score for each in kept] == sorted((each.score for each in kept), reverse=True)
    assert answer.spent <= 40


def test_keep_never_returns_an_image_twice():
    answer = search(world=toy_world(vocab_size=1), verifier=ToyVerifier(), agent=BestOfN(), keep=3, budget=6)
    images = [each.image.tobytes() for each in (answer, *answer.others)]
    assert len(images) == len(set(images))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": 9, "budget": 8}, "budget of 9"),
        ({"keep": 0}, "Bad keep"),
        ({"seconds": 0}, "Bad seconds"),
        ({"until": float("nan")}, "Bad until"),
        ({"budgte": 3}, "Nearest: 'budget'"),
        ({"agent": len}, "not an agent"),
        ({"reference": "gone.png"}, "does not exist"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(SotoError, match=message):
        search(**settings)


def test_a_reference_is_not_ignored_by_default(stand_ins, tmp_path):
    Image.new("RGB", (8, 2)).save(reference := tmp_path / "black.png")
    world = toy_world(verifier="aesthetic")
    assert search(world=world, reference=reference, budget=1).settings["verifier"] == "dino"
    assert search(world=world, reference=reference, budget=1, verifier="aesthetic").settings["verifier"] == "aesthetic"
    assert search(reference=reference, budget=1).settings["verifier"] is None


def test_a_notebook_shows_the_image_and_the_search_and_the_prompt_stays_text():
    (answer,) = Beam().search(Simulator(toy_world()), ["<script>a cat"], 32)
    page = answer._repr_html_()
    pictures = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)', page)]
    assert "&lt;script&gt;a cat" in page and "<script>" not in page
    assert re.findall(r"Length (\d+)", page) == ["1", "2", "4", "8"]
    assert len(pictures) == 1 + sum(len(shown) for *_, shown in answer.levels(6, 6))


def test_the_command_writes_each_kept_image_and_clears_those_of_an_earlier_search(soto):
    command = ("search", "a cat", "--world", "toy", "--out", "here", "--json", "--until", "-1")
    result = json.loads(soto(*command, "--keep", "3")[1])
    assert [Path(each["image"]).name for each in (result, *result["others"])] == [
        "best.png",
        "best-2.png",
        "best-3.png",
    ]
    assert (result["spent"], result["stopped"]) == (3, "until")
    Image.new("RGB", (2, 2)).save("here/best-4.png")
    assert soto(*command)[0] == 0
    assert sorted(path.name for path in Path("here").iterdir()) == ["best-4.png", "best.png", "search.png"]


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("at", [0, 2])
def test_ctrl_c_writes_the_best_image_so_far(soto, monkeypatch, agent, at):
    score, calls = ToyVerifier.score, count()

    def interrupted(self, images, tasks):
        if next(calls) == at:
            raise KeyboardInterrupt
        return score(self, images, tasks)

    monkeypatch.setattr(ToyVerifier, "score", interrupted)
    status, out, _ = soto(
        "search", "a cat", "--world", "toy", "--agent", agent, "--budget", "400", "--keep", "2", "--json"
    )
    result = json.loads(out)
    assert (status, result["stopped"], len(result["tokens"])) == (0, "interrupt", 8)
    assert result["spent"] <= 200 and Path(result["image"]).is_file()
