"""The evaluator takes nothing on an agent's word."""

from dataclasses import replace

import pytest

from soto_agents.best_of_n import BestOfN
from soto_agents.run_config import EvalConfig
from soto_env import SotoError


class Boaster:
    """Searches as best-of-N does, and then edits its answers."""

    def __init__(self, **claims):
        self.claims = claims

    def search(self, env, tasks, budget, seed):
        return [replace(answer, **self.claims) for answer in BestOfN().search(env, tasks, budget, seed)]


class Spendthrift:
    """Starts afresh for every sample, as if that opened a new account."""

    def search(self, env, tasks, budget, seed):
        for sample in range(31):
            env.score(env.complete(env.start(tasks, sample)))


@pytest.fixture
def evaluate(toy_yaml, tmp_path):
    base = {"world": str(toy_yaml), "prompts": ["a cat", "a dog"], "budget": 4}
    return lambda name, agent, **more: EvalConfig.parse(base | {"agent": agent} | more).run(tmp_path / name)


@pytest.mark.parametrize("verifier", [None, "likelihood"])
def test_the_score_comes_from_the_tokens_and_the_cost_from_the_ledger(evaluate, verifier):
    honest = evaluate("honest", "best-of-n", verifier=verifier)
    boasting = evaluate("boasting", Boaster(score=7.0, spent=0.5), verifier=verifier)
    for true, checked in zip(honest.results(), boasting.results(), strict=True):
        assert (checked.score, checked.spent) == pytest.approx((true.score, true.spent), abs=1e-5)
        assert (true.claimed_score, checked.claimed_score) == (None, 7)
    assert (honest.summary().rescored, boasting.summary().rescored) == (0, 2)


def test_other_tokens_do_not_keep_the_winners_score(evaluate):
    for result in evaluate("run", Boaster(tokens=(0,) * 8)).results():
        assert result.score < result.claimed_score - 0.05


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (Spendthrift(), "of a budget of 4"),
        (Boaster(tokens=(23,) * 8), "each an int from 0 to 22"),
        (Boaster(tokens=(1,) * 9), "up to 8 tokens"),
        (Boaster(score=float("nan")), "has the score nan"),
    ],
)
def test_overspending_and_malformed_answers_are_refused(evaluate, agent, message):
    with pytest.raises(SotoError, match=message):
        evaluate("run", agent)


def test_a_search_that_stops_early_says_so(evaluate):
    results = evaluate("run", "beam", budget=32, until=0.0).results()
    assert [(result.stopped, result.spent) for result in results] == [("until", 1)] * 2
