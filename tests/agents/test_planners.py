"""SMC, MCTS and revise against exact answers on tiny trees, and what all agents do with unlikely siblings."""

from itertools import product

import numpy as np
import pytest
import torch
from toy_world import PROMPTS, ToyPrior, ToyVerifier, ToyWorld, toy_world

from soto_agents import MCTS, SMC, Beam, BestOfN, Halving, Lookahead, Revise, make_agent
from soto_agents.credit import Credit
from soto_env import Simulator
from soto_env.protocols import Feedback


class Noiseless(ToyVerifier):
    """Scores three tokens' images as if the decoder added no noise."""

    def score(self, images, tasks):
        return super().score((images.mean((1, 2), keepdim=True) * 6).round() / 6, tasks)


def every_sequence(simulator, length):
    sequences = list(product(range(3), repeat=length))
    return sequences, simulator.from_tokens(simulator.start(PROMPTS[:1] * len(sequences)), sequences)


@pytest.mark.parametrize("schedule", [[1, 2, 3], [2, 3]])
def test_smc_converges_to_the_tilted_distribution(schedule):
    simulator = Simulator(toy_world(3, 3, micro_batch=8000), Noiseless(), schedule=schedule, cache_mb=0)
    _, leaves = every_sequence(simulator, 3)
    exact = (leaves.logprobs + 12 * simulator.score(leaves)).softmax(0)

    def distance(count):
        state, weights = SMC(strength=12).sample(simulator, simulator.prepare(PROMPTS[:1]), count, seed=0)
        found = (state.tokens @ torch.tensor([9, 3, 1])).bincount(weights[0], minlength=27)
        return (found - exact).abs().sum() / 2

    assert (leaves.logprobs.exp() - exact).abs().sum() / 2 > 0.3
    assert distance(8000) < min(0.03, distance(100) / 3)


@pytest.mark.parametrize("agent", [MCTS(), MCTS(exploration=0, widening=0.2), MCTS(preview={"steps": 1})])
def test_mcts_scores_each_leaf_once_and_finds_the_optimum(agent):
    simulator = Simulator(toy_world(3, 4), Noiseless(), schedule="single", coverage=1)
    sequences, leaves = every_sequence(simulator, 4)
    (answer,) = agent.search(simulator, PROMPTS[:1], budget=83)
    assert sorted(node.tokens for node in answer.trace[:81]) == sequences
    assert answer.score == pytest.approx(simulator.score(leaves).max().item())


def test_mcts_spends_its_rollouts_below_the_best_prefixes():
    simulator, prompts = Simulator(toy_world()), [f"p{index}" for index in range(12)]
    searched, sampled = (
        np.mean([a.score for a in agent.search(simulator, prompts, 48)]) for agent in (MCTS(), BestOfN())
    )
    assert searched > sampled + 0.02


def test_credit_goes_to_the_token_that_a_part_depends_on():
    random = np.random.default_rng(0)
    sequences = random.integers(4, size=(24, 3)) + np.array([0, 4, 8])
    parts = np.stack([sequences[:, 0] == 2, sequences[:, 2] != 9], 1).astype(float)
    credit = Credit(sequences.tolist(), parts, 0, random)
    values = [credit.of(token // 4, token) for token in range(12)]
    assert (np.argmax(values), np.argmin(values)) == (2, 9)
    assert max(map(abs, values[4:8])) < 0.1


class Columns(ToyVerifier):
    """Wants the toy's token j to be j modulo 4, and says which are."""

    def parts(self, images):
        return ((images.mean((1, 2)) * 4).floor() == torch.arange(images.shape[-1]) % 4).float()

    def score(self, images, tasks):
        return self.parts(images).mean(1)


class ExplainedColumns(Columns):
    def explain(self, images, tasks):
        rows = self.parts(images).tolist()
        return self.score(images, tasks), [tuple(Feedback(str(j), x) for j, x in enumerate(row)) for row in rows]


def test_revise_beats_sampling_by_the_score_alone_and_gains_from_feedback():
    def mean_score(agent, verifier):
        simulator = Simulator(toy_world(4, 12), verifier, schedule=[12], prior="uniform")
        return np.mean([answer.score for answer in agent.search(simulator, [f"prompt {i}" for i in range(8)], 24)])

    blind = mean_score(Revise(), Columns())
    assert mean_score(BestOfN(), Columns()) + 0.05 < blind < mean_score(Revise(), ExplainedColumns()) - 0.05


def test_revise_keeps_good_tokens_that_the_prior_would_never_offer_again():
    simulator = Simulator(toy_world(5000, 6), ExplainedColumns(), schedule=[6], prior="uniform")
    for answer in Revise().search(simulator, PROMPTS, 40):
        first = next(index for index, node in enumerate(answer.trace) if node.tokens == answer.tokens)
        earlier = {pair for node in answer.trace[:first] for pair in enumerate(node.tokens)}
        assert answer.score > 0.8
        assert len(earlier & set(enumerate(answer.tokens))) >= 3


def test_revise_leaves_a_flawless_draft_alone():
    class Pleased(ToyVerifier):
        def explain(self, images, tasks):
            return self.score(images, tasks), [(Feedback("all", 1.0),)] * len(tasks)

    (answer,) = Revise().search(Simulator(toy_world(), Pleased()), PROMPTS[:1], 16)
    assert {node.length for node in answer.trace} == {8}


class SureWorld(ToyWorld):
    """Its prior is all but sure that every token after the first is 0."""

    def load_prior(self):
        class Sure(ToyPrior):
            def logits(self, cache):
                return super().logits(cache) + 15 * (cache[:, 1:] > 0) * (torch.arange(self.vocab_size) == 0)

        return Sure(*self.sizes, self.calls)


@pytest.mark.parametrize("agent", [Beam(), Lookahead(), Halving(), MCTS(), Revise()])
def test_no_search_takes_a_sibling_that_the_prior_rules_out(agent):
    answers = agent.search(Simulator(toy_world(kind=SureWorld)), PROMPTS, 48)
    assert all(not any(answer.tokens[1:]) and answer.spent > 47 for answer in answers)


def test_full_coverage_offers_those_siblings():
    answers = Beam().search(Simulator(toy_world(kind=SureWorld), coverage=1), PROMPTS, 48)
    assert all(any(answer.tokens[1:]) for answer in answers)


def test_coverage_masks_candidates_once_the_earlier_ones_hold_that_much():
    simulator = Simulator(toy_world(), num_candidates=23, coverage=0.6)
    proposal = simulator.propose(simulator.start(PROMPTS))
    for probs, mask in zip(proposal.logprobs.exp(), proposal.mask, strict=True):
        assert probs[mask][:-1].sum() < 0.6 <= probs[mask].sum()


@pytest.mark.parametrize("name", ["beam", "lookahead", "halving", "smc", "mcts", "revise"])
@pytest.mark.parametrize("budget", [2, 3, 6, 11])
def test_a_small_budget_is_used(name, budget):
    (answer,) = make_agent(name).search(Simulator(toy_world()), PROMPTS[:1], budget)
    assert budget - 1 < answer.spent <= budget
    assert len(answer.trace) >= budget
