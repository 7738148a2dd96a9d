from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_world import PROMPTS, ToyVerifier, ToyWorld, toy_world

from soto_env import Simulator, SotoError
from soto_env.protocols import Quality
from soto_env.search.candidates import filtered_probs
from soto_env.search.config import schedule_lengths


def play(simulator, prompt, seed, actions):
    state = simulator.start([prompt], seed)
    for action in actions:
        state = simulator.advance(state, [action])
    return state


def children(simulator, state):
    parents, actions = simulator.propose(state).mask.nonzero(as_tuple=True)
    return simulator.advance(state[parents], actions)


@pytest.mark.parametrize(
    ("schedule", "max_length", "lengths"),
    [
        ("geometric", 256, (1, 2, 4, 8, 16, 32, 64, 128, 256)),
        ("geometric", 12, (1, 2, 4, 8, 12)),
        ("geometric", 1, (1,)),
        ("linear", 256, (32, 64, 96, 128, 160, 192, 224, 256)),
        ("single", 3, (1, 2, 3)),
        ((2, 5), 16, (2, 5)),
    ],
)
def test_schedules(schedule, max_length, lengths):
    assert schedule_lengths(schedule, max_length) == lengths


def test_top_k_comes_before_top_p():
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    assert filtered_probs(logits, 1, 3, 0)[0].tolist() == pytest.approx([0, 4 / 9, 2 / 9, 3 / 9])
    assert filtered_probs(logits, 1, 3, 0.75)[0].tolist() == pytest.approx([0, 4 / 7, 0, 3 / 7])
    assert filtered_probs(logits, 0.5, 0, 0)[0].tolist() == pytest.approx([1 / 30, 16 / 30, 4 / 30, 9 / 30])


@pytest.mark.parametrize(("branch_at", "position"), [("first", 0), ("last", 3)])
def test_siblings_part_at_the_chosen_token(branch_at, position):
    simulator = Simulator(toy_world(), schedule=[4, 8], branch_at=branch_at, num_candidates=5)
    root = simulator.start(PROMPTS[:1])
    siblings = children(simulator, root)
    assert siblings.lengths.tolist() == [4] * 5
    assert (siblings.tokens[:, :position] == siblings.tokens[0, :position]).all()
    assert siblings.tokens[:, position].tolist() == simulator.propose(root).tokens[0].tolist()
    assert len(siblings.tokens[:, position].unique()) == 5


def test_action_zero_is_the_same_sample_under_any_schedule(world, prompts):
    samples = []
    for keywords in ({"schedule": "single"}, {"schedule": "geometric", "branch_at": "last", "num_candidates": 3}):
        simulator = Simulator(world, **keywords)
        samples.append(play(simulator, prompts[0], 3, [0] * len(simulator.schedule)))
    assert samples[0].done.all()
    assert samples[0].tokens.equal(samples[1].tokens)


def test_logprobs_are_the_priors():
    world = toy_world()
    state = play(Simulator(world), PROMPTS[0], 0, [1, 2, 3])
    cache, total = world.prior.start(PROMPTS[:1], 1), 0
    for token in state.tokens[0, :4]:
        total += world.prior.logits(cache).log_softmax(-1)[0, token]
        cache = world.prior.extend(cache, token[None])
    assert state.logprobs.item() == pytest.approx(total.item())


@given(st.sampled_from(["first", "last"]), st.sampled_from(["conditional", "uniform"]), st.data())
def test_any_mix_of_step_fork_and_join_equals_a_fresh_replay(branch_at, prior, data):
    keywords = {"branch_at": branch_at, "prior": prior, "num_candidates": 4, "top_k": 3, "stop_action": True}
    simulator, fresh = Simulator(toy_world(), **keywords), Simulator(toy_world(), cache_mb=0, **keywords)
    state = simulator.start(PROMPTS[:2], [1, 2])
    for seed in range(5):
        rows = data.draw(st.lists(st.integers(0, len(state) - 1), min_size=1, max_size=4))
        actions = [data.draw(st.integers(0, 4)) for _ in rows]
        state = simulator.join([simulator.advance(state[rows], actions), simulator.start(PROMPTS[2:3], seed)])
        scores = simulator.score(state)
    for row, task in enumerate(state.tasks):
        alone = play(fresh, task, int(state.seeds[row]), [a for a in state.actions[row].tolist() if a >= 0])
        assert alone.tokens.equal(state[row].tokens)
        assert alone.done.equal(state[row].done)
        assert fresh.score(alone).item() == pytest.approx(scores[row].item())


def test_only_survivors_are_fed_to_the_prior():
    world = toy_world()
    simulator = Simulator(world, schedule="single")
    pool = children(simulator, simulator.start(PROMPTS[:1]))
    simulator.score(pool)
    assert (len(pool), world.calls["fed"]) == (10, 0)
    children(simulator, pool[[4, 7]])
    assert world.calls["fed"] == 2
    assert world.calls["logits"] == simulator.ledger.prior_tokens == 3


def test_the_ledger_by_hand():
    simulator = Simulator(toy_world())
    state = play(simulator, PROMPTS[0], 0, [0, 0, 0])
    simulator.score(state)
    simulator.score(state, Quality(1, 3.0, False))
    ledger = simulator.ledger
    assert (ledger.prior_tokens, ledger.decoder_passes, ledger.verifier_images) == (4, 2 + 2, 2)
    assert ledger.flops == (10 + 11 + 12 + 13) + (2 * 480 + 100) + (480 + 100)
    assert simulator.costs.unit == sum(range(10, 18)) + 2 * 560 + 100
    assert simulator.spent(state) == [ledger.flops / 1328]


def test_equal_prefixes_decode_once_but_are_charged_each_time():
    world = toy_world()
    simulator = Simulator(world)
    copies = play(simulator, PROMPTS[0], 0, [1])[[0] * 40]
    assert len(simulator.score(copies).unique()) == 1
    assert (world.calls["decoded"], simulator.ledger.verifier_images) == (1, 40)


def test_the_cache_and_the_micro_batches_are_bounded():
    world = toy_world()
    simulator = Simulator(world, cache_mb=5 * 192 / 2**20, micro_batch=4)  # Five images.
    pool = children(simulator, simulator.start(PROMPTS[:1]))
    simulator.score(pool)
    simulator.score(pool[5:])
    assert (world.calls["decoded"], world.calls["largest batch"]) == (10, 4)
    simulator.score(pool[4])
    assert world.calls["decoded"] == 11


def test_noise_is_shared_within_a_search_and_not_between_seeds():
    simulator = Simulator(toy_world())
    tasks = simulator.prepare(PROMPTS[:1]) * 3
    images = simulator.draw(tasks, [0, 0, 1], [(3,), (3, 9), (3,)])[..., 0]
    assert images[0].equal(images[1])
    assert not images[0].equal(images[2])


@pytest.mark.parametrize("keywords", [{"top_k": 3}, {"world": toy_world(vocab_size=3)}])
def test_candidates_that_do_not_exist_are_masked_and_repeat_the_first(keywords):
    simulator = Simulator(**{"world": toy_world()} | keywords, num_candidates=5)
    proposal = simulator.propose(simulator.start(PROMPTS))
    assert proposal.mask.tolist() == [[True, True, True, False, False]] * 4
    assert (proposal.tokens[:, 3:] == proposal.tokens[:, :1]).all()
    assert proposal.logprobs.isfinite().all()


def test_the_three_priors():
    world = toy_world()
    uniform = Simulator(world, prior="uniform")
    assert uniform.propose(uniform.start(PROMPTS)).logprobs.exp().allclose(torch.tensor(1 / 23))
    assert (world.calls["prior loads"], uniform.ledger.flops) == (0, 0)
    for prior, distinct in (("unconditional", 1), ("conditional", 4)):
        simulator = Simulator(world, prior=prior, temperature=0)
        assert len(simulator.propose(simulator.start(PROMPTS)).tokens.unique(dim=0)) == distinct


def test_a_world_without_a_prior_says_so():
    class Bare(ToyWorld):
        def load_prior(self):
            return None

    with pytest.raises(SotoError, match="only prior='uniform'"):
        Simulator(Bare()).start(PROMPTS)


@dataclass
class Mixture:
    members: list
    selection: str = "sum"


def test_a_prefix_verifier_needs_no_decode_and_an_ensemble_sums():
    world = toy_world()
    state = play(Simulator(world), PROMPTS[0], 0, [1, 1])
    likelihood = Simulator(world, "likelihood").score(state)
    assert (likelihood, world.calls["decoded"]) == (state.logprobs / 2, 0)
    both = Simulator(world, {"members": [("likelihood", 0.5), (ToyVerifier(), 2)], "selection": "rank"}).score(state)
    assert both.item() == pytest.approx((0.5 * likelihood + 2 * Simulator(world).score(state)).item())


@pytest.mark.parametrize(("selection", "expected"), [("sum", [0, 2, 1]), ("min-max", [2, 0, 1]), ("rank", [2, 1, 0])])
def test_candidates_are_compared_within_their_group(selection, expected):
    # The flat third member must not vote, and row 3 is in a group of its own.
    members = torch.tensor([[100.0, 0, 5], [0, 0.5, 5], [1, 1, 5], [-1000, 50, 0]])
    verifier = Mixture(
        [(ToyVerifier(), 1), (ToyVerifier(), 1.5 if selection == "min-max" else 2.5), (ToyVerifier(), 9)]
    )
    verifier.selection = selection
    rows, places = Simulator(toy_world(), verifier).order(members, torch.tensor([1, 1, 1, 0]))
    assert (rows.tolist(), places.tolist()) == ([3, *expected], [0, 0, 1, 2])


def test_a_verifier_can_refuse_a_task_before_the_models_load():
    class NeedsReference(ToyVerifier):
        def check(self, task):
            raise SotoError("needs a reference")

    world = toy_world()
    with pytest.raises(SotoError, match="needs a reference"):
        Simulator(world, Mixture([(NeedsReference(), 1)])).start(PROMPTS)
    assert not world.calls
