from collections import Counter
from itertools import product

import gymnasium as gym
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_world import PROMPTS, ToyVerifier, ToyWorld, toy_world

from soto_agents import Beam, BestOfN, Direct, Halving, Lookahead, make_agent
from soto_agents.cli.options import RunOptions
from soto_agents.registry import AGENTS
from soto_agents.training import parse_training
from soto_env import Simulator, SotoError
from soto_env.protocols import Quality


@pytest.fixture(scope="module")
def agent_for(tmp_path_factory):
    """Make any agent for any world. A toy world's critic is fitted on the spot."""
    folders = {}

    def make(name, world, prior="conditional", **settings):
        if name == "learned":
            settings["transfer"] = True  # Some tests change the prior or the verifier.
        if name != "learned" or not isinstance(world, ToyWorld):
            return make_agent(name, **settings)
        if (key := (type(world), world.sizes, prior)) not in folders:
            folders[key] = folder = tmp_path_factory.mktemp("value")
            BestOfN(record=str(folder / "nodes")).search(Simulator(type(world)(world.config), prior=prior), PROMPTS, 8)
            config = {"method": "value", "recordings": [str(folder / "nodes")], "fitting": {"steps": 2}}
            parse_training(config | {"network": {"width": 1, "hidden": 1}}).run(folder / "policy")
        return make_agent(str(folders[key] / "policy"), **settings)

    return make


def replay(answer):
    if not answer.actions:  # It was not built left to right.
        simulator = Simulator(**answer.settings)
        state = simulator.from_tokens(simulator.start([answer.task], answer.seed), [answer.tokens])
        return answer.tokens, simulator.score(state).item()
    env = gym.make("SoTo/Tokens-v0", prompts=[answer.task], **answer.settings)
    env.reset(seed=answer.seed)
    steps = [env.step(action) for action in answer.actions]
    observation, _, terminated, _, info = steps[-1]
    assert terminated
    assert not any(step[4]["masked_action"] for step in steps)
    return tuple(observation["tokens"][: observation["length"][0]]), info["score"]


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("keywords", [{"branch_at": "first"}, {"branch_at": "last", "top_k": 2}, {"prior": "uniform"}])
def test_answers_replay_through_step(agent_for, world, prompts, name, keywords):
    simulator = Simulator(world, **keywords)
    for answer in agent_for(name, world, simulator.settings.prior).search(simulator, prompts[:2], budget=14, seed=4):
        assert len(answer.tokens) == world.detokenizer.max_length
        assert answer.actions or name in ("smc", "revise")
        assert replay(answer) == (answer.tokens, pytest.approx(answer.score, abs=1e-4))


@pytest.mark.parametrize("name", AGENTS)
def test_an_answer_does_not_depend_on_its_batch_or_on_the_cache(agent_for, world, prompts, name):
    simulator = Simulator(world, top_p=0.5)
    together = agent_for(name, world).search(simulator, prompts, budget=12)[1]
    for env in (simulator, Simulator(world, top_p=0.5, cache_mb=0, micro_batch=3)):
        (alone,) = agent_for(name, world).search(env, prompts[1:2], budget=12)
        assert (alone.tokens, alone.spent, alone.seed) == (together.tokens, together.spent, together.seed)


@pytest.mark.parametrize("agent", [Beam(width=27, children=3), Beam(), Lookahead()])
def test_a_wide_enough_beam_is_exhaustive_search(agent):
    simulator = Simulator(toy_world(vocab_size=3, max_length=4), schedule="single", coverage=1)
    (answer,) = agent.search(simulator, PROMPTS[:1], budget=1000)
    sequences = list(product(range(3), repeat=4))
    tasks = [answer.task] * len(sequences)
    scores = ToyVerifier().score(simulator.draw(tasks, [0] * len(tasks), sequences), tasks)
    assert (answer.tokens, answer.score) == (sequences[scores.argmax()], pytest.approx(scores.max().item()))
    assert sorted(node.tokens for node in answer.trace if node.length == 4) == sequences


def test_a_wide_enough_beam_finds_the_best_episode(world, prompts):
    simulator = Simulator(
        world, schedule=[1, 2, world.detokenizer.max_length], num_candidates=3, coverage=1, temperature=1
    )
    episodes = torch.tensor(list(product(range(3), repeat=3)))
    state = simulator.start(prompts[:1] * len(episodes))
    for actions in episodes.T:
        state = simulator.advance(state, actions)
    (answer,) = Beam(width=9, children=3).search(simulator, prompts[:1], budget=1e6)
    assert len(answer.trace) == 3 + 9 + 27
    assert answer.score == pytest.approx(simulator.score(state).max().item(), abs=1e-4)


@given(
    st.sampled_from(list(AGENTS)),
    st.floats(1, 90),
    st.sampled_from(["geometric", "single", [3, 5]]),
    st.sampled_from(["first", "last"]),
    st.sampled_from(["conditional", "uniform"]),
    st.sampled_from([2, 23]),
)
def test_no_agent_overspends_and_all_work_is_charged(agent_for, name, budget, schedule, branch_at, prior, vocab_size):
    world = toy_world(vocab_size)
    simulator = Simulator(world, schedule=schedule, branch_at=branch_at, prior=prior)
    (answer,) = agent_for(name, world).search(simulator, PROMPTS[:1], budget)
    assert 0 < answer.spent <= budget
    assert answer.spent == simulator.costs.in_units(simulator.ledger.flops)
    assert world.calls["logits"] == simulator.ledger.prior_tokens
    assert world.calls["decoded"] <= simulator.ledger.verifier_images == len(answer.trace)


@pytest.mark.parametrize("name", ["best-of-n", "beam", "lookahead", "halving", "smc", "mcts", "revise"])
def test_searches_use_their_budget_and_beat_plain_sampling(name):
    simulator = Simulator(toy_world())
    answers, samples = make_agent(name).search(simulator, PROMPTS), Direct().search(simulator, PROMPTS)
    assert all(63 < answer.spent <= 64 for answer in answers)
    assert sum(answer.score for answer in answers) > sum(sample.score for sample in samples) + 0.2


@pytest.mark.parametrize("name", AGENTS)
def test_a_budget_of_one_buys_the_plain_sample(agent_for, world, prompts, name):
    simulator = Simulator(world, **dict(Simulator(world).settings))  # Keywords win over each agent's tuned settings.
    (answer,), (sample,) = (agent.search(simulator, prompts[:1], 1) for agent in (agent_for(name, world), Direct()))
    assert (answer.tokens, answer.spent) == (sample.tokens, 1)


@pytest.mark.parametrize("budget", [0.9, -1, float("nan"), float("inf")])
def test_a_budget_that_buys_no_answer_is_refused(budget):
    with pytest.raises(SotoError, match="budget must be from 1"):
        Direct().search(Simulator(toy_world()), PROMPTS, budget)


def test_best_of_n_gives_each_sample_a_seed_and_is_the_same_in_chunks():
    (answer,) = BestOfN(samples=7).search(Simulator(toy_world()), PROMPTS[:1], seed=9)
    (chunked,) = BestOfN(samples=7).search(Simulator(toy_world(max_rows=3)), PROMPTS[:1], seed=9)
    assert answer.trace == chunked.trace
    assert (len({node.seed for node in answer.trace}), answer.trace[0].seed) == (7, 9)
    assert [node.score for node in answer.trace if node.kept] == [max(node.score for node in answer.trace)]


def run_config(name, world):
    config = RunOptions(config=name).resolve()
    (answer,) = make_agent(config.agent, **config.settings).search(
        Simulator(world, **config.env), PROMPTS[:1], config.budget
    )
    return answer


@pytest.mark.parametrize(("name", "ahead"), [("paper-beam", 0), ("paper-lookahead", 8)])
def test_the_papers_settings_give_the_papers_search(name, ahead):
    world = toy_world(max_length=256)
    trace = run_config(name, world).trace
    assert Counter(node.length for node in trace) == {1: 10} | {2**i: 50 for i in range(1, 9)}
    assert all(len(node.tokens) == min(node.length + ahead, 256) for node in trace)
    # One root, five beams through the other 255 positions, and the lookahead of 360 candidates.
    assert world.calls["logits"] == 1 + 5 * 255 + 360 * ahead
    for length in (2**i for i in range(1, 8)):
        level = [node for node in trace if node.length == length]
        assert [node.kept for node in sorted(level, key=lambda node: -node.score)] == [True] * 5 + [False] * 45
        assert len({(node.parent, node.tokens[: length - 1]) for node in level}) == 5
        assert all(trace[node.parent].kept for node in level)
        assert all(node.tokens[: length // 2] == trace[node.parent].tokens[: length // 2] for node in level)


def test_the_papers_other_settings():
    assert len(run_config("paper-best-of-n", toy_world()).trace) == 50
    assert len(run_config("paper-beam-grid", toy_world(max_length=16)).trace) == 10 + 7 * 50
    uniform = run_config("paper-uniform", toy_world(vocab_size=700, max_length=40))
    assert Counter(node.length for node in uniform.trace) == {1: 7} | dict.fromkeys(range(2, 33), 35)
    config = RunOptions(config="paper-unconditional").resolve()
    plan = Beam(**config.settings).plan(Simulator(toy_world(64_000, 256), **config.env), config.budget)
    assert [step.pool for step in plan] == [640] + [3200] * 31


def test_the_user_overrides_the_worlds_settings_for_an_agent():
    world = toy_world(env={"schedule": "single"}, agents={"beam": {"width": 1, "env": {"schedule": [2, 8]}}})

    def kept(agent, **keywords):
        (answer,) = agent.search(gym.make("SoTo/Tokens-v0", world=world, **keywords), PROMPTS[:1])
        return [node.length for node in answer.trace if node.kept]

    assert kept(Beam()) == [2, 8]
    assert kept(Beam(width=2), schedule=[3, 8]) == [3, 3, 8]


@pytest.mark.parametrize("name", AGENTS)
def test_a_constant_verifier_ends_cleanly(agent_for, name):
    class Constant(ToyVerifier):
        def score(self, images, tasks):
            return torch.zeros(len(images))

    answers = agent_for(name, toy_world()).search(Simulator(toy_world(), Constant()), PROMPTS, 16)
    assert [len(answer.tokens) for answer in answers] == [8] * 4


@pytest.mark.parametrize("name", ["best-of-n", "beam"])
def test_agents_select_by_rank_and_report_the_weighted_sum(name):
    class Tiny(ToyVerifier):
        def score(self, images, tasks):
            return -1e-3 * super().score(images, tasks)

    def last_scores(selection):
        verifier = {"members": [(ToyVerifier(), 1), (Tiny(), 2)], "selection": selection}
        answer = make_agent(name).search(Simulator(toy_world(), verifier), PROMPTS, 16)[1]
        assert replay(answer)[1] == pytest.approx(answer.score)
        return answer.score, [node.score for node in answer.trace if node.length == 8]

    # The second member hardly moves the sum, but outvotes the first.
    for selection, pick in (("sum", max), ("rank", min), ("min-max", min)):
        score, rivals = last_scores(selection)
        assert score == pick(rivals)


def test_halving_previews_all_but_its_finalists():
    simulator = Simulator(toy_world(vocab_size=64, quality=Quality(10, 3.0)), schedule=[1, 2, 4, 8])
    plan = Halving(taper=0.25, finalists=0.125, ratio=1).plan(simulator, 16)
    assert [step.quality for step in plan] == [Quality(2, 1.0, False)] * 3 + [None]
    assert [step.pool for step in plan] == sorted((step.pool for step in plan), reverse=True)
    (answer,) = Halving().search(simulator, PROMPTS[:1], 16)
    finalists = sum(node.length == 8 for node in answer.trace)
    assert simulator.ledger.decoder_passes == 20 * finalists + 2 * (len(answer.trace) - finalists)
    assert len(answer.trace) > 2 * len(Beam().search(simulator, PROMPTS[:1], 16)[0].trace)
