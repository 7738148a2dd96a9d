"""The enforced budget, the simulator's own record of a search, and stopping early."""

import copy
import math
from dataclasses import replace
from itertools import count

import pytest
import torch
from toy_world import PROMPTS, ToyVerifier, toy_world

from soto_agents import Beam, BestOfN, Direct, SearchAgent, make_agent
from soto_agents.base import Trace
from soto_env import Simulator, SotoError
from soto_env.search import BudgetExceeded, Stop, budgets, run_search, running

UNTRAINED = ["best-of-n", "beam", "lookahead", "halving", "smc", "mcts", "revise"]


def rescore(simulator, answer):
    tasks = simulator.prepare([answer.task])
    return ToyVerifier().score(simulator.draw(tasks, [answer.seed], [answer.tokens]), tasks).item()


def sample_afresh(times):
    def solve(simulator, tasks, budget, seed):
        for turn in range(times):
            other = simulator.variant(temperature=1 + turn)
            other.score(other.complete(other.start(tasks, turn)))

    return solve


def test_every_start_of_a_task_is_charged_to_one_account():
    answers = run_search(sample_afresh(4), Simulator(toy_world()), PROMPTS[:2], 4)
    assert [(answer.spent, len(answer.trace)) for answer in answers] == [(4, 4)] * 2
    assert all(answer.score == max(node.score for node in answer.trace) for answer in answers)


def test_work_past_the_budget_is_refused_before_it_is_done():
    world = toy_world()
    simulator = Simulator(world)
    with pytest.raises(BudgetExceeded, match="of a budget of 4 on 'a red car'"):
        run_search(sample_afresh(31), simulator, PROMPTS[:1], 4)
    assert (world.calls["decoded"], world.calls["logits"]) == (4, 4 * 8)
    assert (simulator.ledger.flops, simulator.ledger.search) == (4 * simulator.costs.unit, None)


def test_an_agents_own_network_counts_and_its_word_on_spending_does_not():
    def solve(simulator, tasks, budget, seed):
        simulator.ledger.charge(simulator.start(tasks).accounts, 2 * simulator.costs.unit)
        return [replace(answer, spent=0.0) for answer in Direct().search(simulator, tasks, budget, seed)]

    assert run_search(solve, Simulator(toy_world()), PROMPTS[:1], 3)[0].spent == 3
    with pytest.raises(BudgetExceeded):
        run_search(solve, Simulator(toy_world()), PROMPTS[:1], 2.9)


def test_nested_searches_have_their_own_accounts_within_the_outer_one():
    inner = []

    def portfolio(simulator, tasks, budget, seed):
        inner.extend(agent.search(simulator, tasks, budget / 2, seed)[0] for agent in (BestOfN(), Beam()))

    (answer,) = run_search(portfolio, Simulator(toy_world()), PROMPTS[:1], 20)
    assert answer.spent == pytest.approx(sum(part.spent for part in inner))
    assert len(answer.trace) == sum(len(part.trace) for part in inner)
    assert answer.score == max(part.score for part in inner)


@pytest.mark.parametrize("other", [lambda given: Simulator(given.world), copy.deepcopy])
def test_an_agent_cannot_move_its_work_to_another_simulator(other):
    simulator = Simulator(toy_world())
    for solve in BestOfN().search, sample_afresh(31):
        with pytest.raises(SotoError, match="simulator or env of its own"):
            run_search(lambda given, *rest, solve=solve: solve(other(given), *rest), simulator, PROMPTS[:1], 4)
    assert BestOfN().search(other(simulator), PROMPTS[:1], 4)[0].spent == 4


@pytest.mark.parametrize("flops", [-1e15, math.nan])
def test_a_charge_cannot_add_to_the_budget(flops):
    simulator = Simulator(toy_world())
    with pytest.raises(SotoError, match="0 or more FLOPs"):
        run_search(lambda s, tasks, *_: s.ledger.charge(s.start(tasks).accounts, flops), simulator, PROMPTS[:1], 4)


def test_answers_in_another_order_are_refused():
    with pytest.raises(SotoError, match="in the order of their tasks"):
        run_search(lambda *given: Direct().search(*given)[::-1], Simulator(toy_world()), PROMPTS[:2], 1)


class Questioning(ToyVerifier):
    """Its cost grows steeply with the prompt's length."""

    def task_flops(self, task):
        return self.flops * len(task.prompt) ** 2


@pytest.mark.parametrize("name", UNTRAINED)
def test_a_budget_counts_what_each_task_costs_the_verifier(name):
    def search(prompts):
        simulator = Simulator(toy_world(), Questioning())
        return make_agent(name).search(simulator, prompts, 12), simulator

    prompts = ["a", "a long prompt with many questions", "b"]
    for prompt, together in zip(prompts, search(prompts)[0], strict=True):
        (alone,), simulator = search([prompt])
        assert (together.task.prompt, together.tokens, together.spent) == (prompt, alone.tokens, alone.spent)
        each, costs = Questioning().task_flops(alone.task), simulator.costs
        unit = costs.unit - costs.verify + each
        assert simulator.ledger.flops >= simulator.ledger.verifier_images * each
        assert 11 * unit < simulator.ledger.flops <= 12 * unit * 1.05


def test_an_agent_cannot_work_outside_its_accounts():
    simulator = Simulator(toy_world())
    outside = simulator.start(PROMPTS[:1])
    for solve, message in [
        (lambda *_: simulator.start(PROMPTS[1:2]), "not among the tasks"),
        (lambda *_: simulator.score(outside), "state from outside"),
        (lambda *_: None, "scored no finished image"),
        (lambda *_: [], "one Answer for each"),
    ]:
        with pytest.raises(SotoError, match=message):
            run_search(solve, simulator, PROMPTS[:1], 4)


def test_neither_a_preview_nor_a_lookahead_becomes_the_answer():
    def solve(simulator, tasks, budget, seed):
        roots = simulator.start(tasks, seed)
        simulator.score(simulator.extend(roots, 8))
        sample = simulator.complete(roots)
        simulator.score(sample, {"steps": 1})
        simulator.variant(quality={"steps": 1}).score(sample)
        simulator.score(sample)

    (answer,) = run_search(solve, Simulator(toy_world()), PROMPTS[:1], 4)
    assert [(node.length, node.finished) for node in answer.trace] == [(0, False), (8, False), (8, False), (8, True)]


def test_a_repeated_task_is_searched_once():
    world = toy_world()
    first, _, again = BestOfN().search(Simulator(world), [*PROMPTS[:2], PROMPTS[0]], 4)
    assert (first, first.spent, world.calls["decoded"]) == (again, 4, 8)


def test_an_agent_that_keeps_its_own_trace_chooses_its_answer():
    class Worst(SearchAgent):
        def solve(self, simulator, tasks, budget, seed):
            state, trace = simulator.complete(simulator.expand(simulator.start(tasks, seed))), Trace(tasks)
            scores, owners = simulator.score(state), torch.zeros_like(state.lengths)
            worst = scores.argmin()[None]
            nodes = trace.add(state, state.lengths, scores, owners, owners - 1, worst)
            return trace.answers(simulator, state[worst], nodes[worst])

    (answer,) = Worst().search(Simulator(toy_world()), PROMPTS[:1], 10)
    assert [node.score for node in answer.trace if node.kept] == [answer.score]
    assert answer.score == min(node.score for node in answer.trace)


@pytest.mark.parametrize("budget", [1, 2, 3, 16])
def test_a_budget_of_n_buys_n_samples(world, prompts, budget):
    (answer,) = BestOfN().search(Simulator(world), prompts[:1], budget)
    assert (len(answer.trace), answer.spent) == (budget, budget)


@pytest.mark.parametrize("name", UNTRAINED)
def test_any_agent_stops_after_one_sample_that_is_good_enough(name):
    simulator = Simulator(toy_world())
    (answer,) = run_search(make_agent(name).search, simulator, PROMPTS[:1], 64, stop=Stop(until=0))
    assert (answer.spent, answer.stopped, simulator.ledger.verifier_images) == (1, "until", 1)


@pytest.mark.parametrize("name", UNTRAINED)
def test_a_score_out_of_reach_uses_the_budget(name):
    (answer,) = run_search(make_agent(name).search, Simulator(toy_world()), PROMPTS[:1], 32, stop=Stop(until=2))
    assert 29 < answer.spent <= 32
    assert (answer.score, answer.stopped) == (max(node.score for node in answer.trace if node.finished), None)


@pytest.mark.parametrize("name", UNTRAINED)
def test_a_task_stops_at_its_score_whatever_its_batch_does(name):
    def search(prompts):
        return run_search(make_agent(name).search, Simulator(toy_world()), prompts, 32, stop=Stop(until=0.78))

    together = search(PROMPTS)
    assert any(answer.stopped for answer in together)
    for answer, prompt in zip(together, PROMPTS, strict=True):
        (alone,) = search([prompt])
        assert (alone.tokens, alone.spent, alone.trace) == (answer.tokens, answer.spent, answer.trace)
        assert (answer.stopped == "until") == (answer.score >= 0.78)


def test_mcts_stops_at_its_score_although_it_searches_on_previews():
    agent = make_agent("mcts", preview={"steps": 1})
    answers = run_search(agent.search, Simulator(toy_world()), PROMPTS, 200, stop=Stop(until=0.78))
    assert any(answer.spent > 1 for answer in answers)
    assert all(answer.stopped == "until" and answer.spent < 100 for answer in answers)


def test_best_of_n_draws_few_samples_past_the_first_good_one():
    simulator = Simulator(toy_world())
    for answer in run_search(BestOfN().search, simulator, PROMPTS, 500, stop=Stop(until=0.78)):
        needed = 1 + next(index for index, node in enumerate(answer.trace) if node.score >= 0.78)
        assert needed <= answer.spent <= 1.25 * needed


@pytest.mark.parametrize("name", UNTRAINED)
@pytest.mark.parametrize("seconds", [1, 6, 14])
def test_a_search_that_runs_out_of_time_has_a_finished_answer(monkeypatch, name, seconds):
    class Clock:
        monotonic = count().__next__  # A second passes at each look.

    for module in (budgets, running):
        monkeypatch.setattr(module, "time", Clock)
    simulator = Simulator(toy_world(), micro_batch=4)
    for answer in run_search(make_agent(name).search, simulator, PROMPTS[:2], 200, stop=Stop(seconds=seconds)):
        assert (len(answer.tokens), answer.stopped) == (8, "seconds")
        assert 1 <= answer.spent < 150
        assert answer.score == pytest.approx(rescore(simulator, answer))


@pytest.mark.parametrize("name", ["best-of-n", "beam"])
def test_ctrl_c_keeps_what_was_scored(name):
    class Impatient(ToyVerifier):
        calls = 0

        def score(self, images, tasks):
            self.calls += 1
            if self.calls == 3:
                raise KeyboardInterrupt
            return super().score(images, tasks)

    def search(**stop):
        simulator = Simulator(toy_world(), Impatient(), micro_batch=4)
        return run_search(make_agent(name).search, simulator, PROMPTS[:1], 64, stop=Stop(**stop))

    (answer,) = search(interrupt=True)
    best = max(answer.trace[:8], key=lambda node: node.score)
    assert (len(answer.tokens), answer.tokens[: best.length], answer.stopped) == (8, best.tokens, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        search()
