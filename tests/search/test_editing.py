"""States from given tokens, fresh randomness, feedback, and states that pass between variants."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_world import PROMPTS, ToyVerifier, flexar_toy_world, toy_world

from soto_env import Simulator, SotoError
from soto_env.protocols import Feedback
from soto_env.search import candidates, run_search

TOYS = [toy_world(), flexar_toy_world()]


@pytest.mark.parametrize("keywords", [{}, {"temperature": 0.7, "top_k": 5}, {"temperature": 0}, {"prior": "uniform"}])
def test_from_tokens_rebuilds_a_sampled_state_at_the_same_price(world, prompts, keywords):
    simulator = Simulator(world, **keywords)
    sampled = simulator.start(prompts, 3)
    sampled = simulator.join([sampled[0], simulator.advance(simulator.advance(sampled[1:], [1, 2]), [2, 1])])
    sampled = simulator.join([sampled[:2], simulator.complete(sampled[2])])
    built = simulator.from_tokens(simulator.start(prompts, 3), sampled.tokens, sampled.lengths)
    assert simulator.spent(built) == simulator.spent(sampled)
    assert built.done.tolist() == [False, False, True]
    torch.testing.assert_close(built.logprobs, sampled.logprobs, atol=1e-3, rtol=0)
    torch.testing.assert_close(simulator.score(built), simulator.score(sampled))
    assert simulator.complete(built).tokens.equal(simulator.complete(sampled).tokens)


def test_from_tokens_takes_one_pass_of_a_prior_that_has_one(monkeypatch):
    world = flexar_toy_world()
    simulator = Simulator(world)
    sampled = simulator.complete(simulator.start(PROMPTS))
    monkeypatch.setattr(world.prior, "extend", None)
    for bound in (2**26, 1):
        monkeypatch.setattr(candidates, "PARALLEL_LOGITS", bound)
        prefixes = simulator.from_tokens(simulator.start(PROMPTS), sampled.tokens, [0, 1, 5, 5])
        built = simulator.from_tokens(prefixes, sampled.tokens.tolist())
        torch.testing.assert_close(built.logprobs, sampled.logprobs, atol=1e-3, rtol=0)
        assert simulator.spent(built) == simulator.spent(sampled)


@given(st.lists(st.booleans(), min_size=8, max_size=8), st.integers(0, 99), st.sampled_from(TOYS))
def test_a_redraw_samples_its_positions_and_keeps_the_rest(positions, salt, world):
    simulator, mask = Simulator(world, schedule=[8]), torch.tensor([positions, positions[::-1]])
    roots = simulator.start(PROMPTS[:2])
    old = simulator.complete(roots)
    new = simulator.from_tokens(simulator.rekey(roots, salt), old.tokens, 8, redraw=mask)
    assert new.tokens[:, :8][~mask].equal(old.tokens[:, :8][~mask])
    torch.testing.assert_close(new.logprobs, simulator.from_tokens(roots, new.tokens, 8).logprobs, atol=1e-3, rtol=0)
    for row, position in mask.nonzero().tolist():
        prefix = simulator.from_tokens(simulator.rekey(roots[row], salt), new.tokens[row : row + 1, :position])
        assert simulator.propose(prefix).tokens[0, 0] == new.tokens[row, position]


def test_a_tolerance_redraws_only_the_tokens_that_do_not_fit():
    simulator = Simulator(toy_world(), top_k=4)
    roots = simulator.start(PROMPTS[:1])
    tokens = simulator.complete(simulator.rekey(roots, 1)).tokens
    assert simulator.from_tokens(roots, tokens, tolerance=9).tokens.equal(tokens)
    allowed = simulator.propose(simulator.from_tokens(roots, tokens, 7)).tokens[0].tolist()
    tokens[0, 7] = next(token for token in range(23) if token not in allowed)
    assert simulator.from_tokens(roots, tokens).logprobs.item() == -torch.inf
    repaired = simulator.from_tokens(roots, tokens, tolerance=9).tokens
    assert repaired[0].tolist() == [*tokens[0, :7].tolist(), allowed[0]]


def test_an_edited_answer_has_no_actions_but_decodes_to_its_score(world, prompts):
    def solve(simulator, tasks, budget, seed):
        simulator.score(simulator.complete(simulator.from_tokens(simulator.start(tasks, seed), [[2, 1, 0]])))

    simulator = Simulator(world)
    (answer,) = run_search(solve, simulator, prompts[:1], 1, seed=5)
    assert (answer.tokens[:3], answer.actions, answer.spent) == ((2, 1, 0), (), 1)
    tasks = simulator.prepare([answer.task])
    image = simulator.draw(tasks, [answer.seed], [answer.tokens])
    assert world.verifier().score(image, tasks).item() == pytest.approx(answer.score, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[23]],), "Tokens go from 0 to 22, got 23"),
        (([[-1]],), "got -1"),
        (([[0.5]],), "1 rows of up to 8 tokens"),
        (([[0] * 9],), "up to 8 tokens"),
        (([1],), "up to 8 tokens"),
        (([[1], [2]],), "1 rows"),
        (([[1]], [2]), "none above"),
        (([[1]], None, [[1]]), "booleans"),
    ],
)
def test_bad_tokens_are_refused(arguments, message):
    simulator = Simulator(toy_world())
    with pytest.raises(SotoError, match=message):
        simulator.from_tokens(simulator.start(PROMPTS[:1]), *arguments)


def test_tokens_must_continue_their_prefix():
    simulator = Simulator(toy_world())
    with pytest.raises(SotoError, match="must begin with"):
        simulator.from_tokens(simulator.from_tokens(simulator.start(PROMPTS[:1]), [[1, 2]]), [[1, 3, 4]])


def test_rekeyed_copies_draw_independently_under_the_same_noise():
    world = toy_world(vocab_size=3)
    simulator = Simulator(world, schedule="single")
    copies = simulator.advance(simulator.start(PROMPTS[:1]), [0])[[0] * 2000]
    wanted = simulator.propose(copies[0])
    rekeyed = simulator.rekey(copies, range(2000))
    drawn = simulator.advance(rekeyed, [0] * 2000).tokens[:, 1]
    shares = drawn.bincount()[wanted.tokens[0, :3]] / 2000
    torch.testing.assert_close(shares, wanted.logprobs[0, :3].exp(), atol=0.03, rtol=0)
    assert simulator.pixels(rekeyed[:2]).equal(simulator.pixels(copies[:2]))


def test_completing_is_playing_action_zero(world, prompts):
    simulator = Simulator(world, stop_action=True, num_candidates=3)
    begun = simulator.advance(simulator.advance(simulator.start(prompts), [1, 2, 0]), [2, 3, 1])
    played = begun = simulator.join([begun, simulator.start(prompts[:1])])
    while not played.done.all():
        played = simulator.advance(played, [0] * 4)
    completed = simulator.complete(begun)
    assert all(getattr(completed, name).equal(getattr(played, name)) for name in ("tokens", "actions", "done"))


@pytest.mark.parametrize("branch_at", ["first", "last"])
def test_a_step_costs_its_price(world, prompts, branch_at):
    simulator = Simulator(world, branch_at=branch_at, num_candidates=3, schedule=[2, 5])
    state = simulator.advance(simulator.start(prompts[:1]), [0])
    price, before = simulator.price(state.lengths, {"steps": 1}, ahead=1), simulator.ledger.flops
    simulator.score(simulator.extend(simulator.expand(state), 1), {"steps": 1})
    assert simulator.ledger.flops - before == price.total(1, 3).item()
    before = simulator.ledger.flops
    simulator.score(simulator.complete(state))
    assert simulator.ledger.flops - before == price.finish.item()


@pytest.mark.parametrize("keywords", [{"num_candidates": 3}, {"temperature": 0}, {"branch_at": "last"}])
def test_a_variant_draws_its_own_candidates(keywords):
    simulator = Simulator(toy_world(), schedule=[2, 8])
    other, state = simulator.variant(**keywords), simulator.start(PROMPTS)
    first, expected = simulator.propose(state), other.propose(other.start(PROMPTS))
    assert other.propose(other.join([state, other.start(PROMPTS)])).tokens.equal(expected.tokens.repeat(2, 1))
    assert other.propose(state).tokens.equal(expected.tokens)
    assert simulator.propose(state).tokens.equal(first.tokens)
    mixed = other.advance(simulator.advance(state, [1] * 4), [1] * 4)
    assert (mixed.actions < 0).all(), "no one setting replays both steps"


def test_a_state_cannot_continue_under_another_prior():
    simulator = Simulator(toy_world())
    with pytest.raises(SotoError, match="another prior, guidance or quality"):
        simulator.variant(guidance=3).propose(simulator.start(PROMPTS))


def test_feedback_comes_with_each_rows_score_at_no_extra_cost():
    class Explaining(ToyVerifier):
        def explain(self, images, tasks):
            scores = self.score(images, tasks)
            return scores, [(Feedback(t.prompt, score),) for t, score in zip(tasks, scores.tolist(), strict=True)]

    simulator = Simulator(toy_world(), {"members": [(ToyVerifier(), 1), (Explaining(), 1)]}, micro_batch=3)
    state = simulator.from_tokens(simulator.start(PROMPTS), [[1, 2, 3], [4], [], [5, 6]])
    before = simulator.ledger.flops
    assert simulator.evaluate(state).feedback is None
    cost, scores = simulator.ledger.flops - before, simulator.evaluate(state, feedback=True)
    assert scores.feedback == [(Feedback(*pair),) for pair in zip(PROMPTS, scores.members[:, 1].tolist(), strict=True)]
    assert simulator.ledger.flops - before == 2 * cost
    assert Simulator(toy_world()).evaluate(state, feedback=True).feedback == [()] * 4
