import runpy
from pathlib import Path

import pytest
from toy_world import toy_world

from soto_agents import Beam, BestOfN
from soto_env import Simulator

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPT = "a photo of a red car and a blue dog"


def run(name, **keywords):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**keywords)


def test_stepping_prints_each_step(capsys):
    assert 0.8 < run("step_the_env", world=toy_world()) <= 1
    assert capsys.readouterr().out.count(" tokens: score") == 4


def test_the_baselines_beat_plain_sampling():
    scores = run("run_the_baselines", world=toy_world())
    assert min(scores, key=scores.get) == "direct"


def test_stock_maskable_ppo_trains():
    assert 0.5 < run("train_with_sb3", world=toy_world(), steps=256) < 1


@pytest.mark.parametrize("budget", [1, 20])
def test_the_new_agent_keeps_to_its_budget(budget):
    answer = run("write_an_agent", world=toy_world(), budget=budget)
    assert 0.7 * budget < answer.spent <= budget and len(answer.tokens) == 8


def test_the_new_verifier_steers_the_search():
    plain, searched = run("add_a_verifier", world=toy_world())
    assert searched > plain


def test_scripted_searches_equal_the_built_in_agents(world):
    budget = 30.5
    scripted = run("script_a_search", world=world, prompt=PROMPT, budget=budget, seed=3)
    simulator = Simulator(world, **dict(Simulator(world).settings))  # Keywords win over each agent's tuned settings.
    for name, agent in {"best-of-n": BestOfN(), "beam": Beam(width=2, children=3)}.items():
        (expected,), answer = agent.search(simulator, [PROMPT], budget, seed=3), scripted[name]
        assert (answer.tokens, answer.seed, answer.actions) == (expected.tokens, expected.seed, expected.actions)
        assert (answer.score, answer.spent) == pytest.approx((expected.score, expected.spent), abs=1e-4)
        assert sorted(node.tokens for node in answer.trace) == sorted(node.tokens for node in expected.trace)
