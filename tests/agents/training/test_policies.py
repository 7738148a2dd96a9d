import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from toy_world import PROMPTS, ToyWorld, toy_world

from soto_agents import make_agent
from soto_agents.policies.grounding import ground
from soto_agents.policies.search import SearchPolicy
from soto_agents.policies.tokens import TokenPolicy
from soto_agents.policy_files import PolicyInfo, WorldStamp, save_policy
from soto_env import Simulator, SotoError, Task

STORED = Path(__file__).parent / "policy-v1"
WORLD = WorldStamp.of(Simulator(toy_world()), PROMPTS[0])


def scrambled(kind):
    """A network in which no weight is zero."""
    network, generator = kind(WORLD), torch.Generator().manual_seed(0)
    if kind is TokenPolicy:
        ground(network, Simulator(toy_world()), [*map(Task, PROMPTS)], 8)
    for weight in network.parameters():
        weight.data = torch.randn(weight.shape, generator=generator) / 5
    return network


def observe(env_id, actions, **keywords):
    envs = gym.make_vec(env_id, len(actions[0]), world=toy_world(), **keywords)
    envs.reset(seed=0)
    *_, (seen, *_) = map(envs.step, actions)
    return {name: torch.tensor(values).float() for name, values in seen.items()}


@pytest.fixture(scope="module")
def tokens():
    # Row 1 stops and starts again, so the rows' lengths differ.
    return scrambled(TokenPolicy), observe("SoTo/Tokens-v0", [[1, 1], [2, 10], [3, 0]], stop_action=True)


@pytest.fixture(scope="module")
def search():
    return scrambled(SearchPolicy), observe("SoTo/Search-v0", [[0], [0], [7], [14], [1], [15]], frontier_size=6)


@given(order=st.permutations(range(10)), count=st.integers(1, 10))
def test_a_candidates_logit_ignores_the_others_their_order_and_the_score(tokens, order, count):
    (network, seen), kept = tokens, order[:count]
    changed = {name: values[:, kept] for name, values in seen.items() if name.startswith("candidate")}
    changed |= {"action_mask": seen["action_mask"][:, [*kept, 10]], "score": seen["score"] + 1}
    torch.testing.assert_close(network(seen | changed)[:, :-1], network(seen)[:, [*kept, 10]])


def test_logits_depend_on_the_prefix_and_the_prompt_but_not_on_other_rows(tokens):
    network, seen = tokens
    alone = {name: values[1:] for name, values in seen.items()}
    torch.testing.assert_close(network(alone), network(seen)[1:])
    logits = network(seen)[0, :10].log_softmax(0)
    for changed in ({"tokens": (seen["tokens"] + 1) % 23}, {"prompt_embedding": seen["prompt_embedding"].roll(1, 1)}):
        assert not network(seen | changed)[0, :10].log_softmax(0).allclose(logits, atol=1e-3)


@given(order=st.permutations(range(6)))
def test_the_search_policy_ignores_the_order_of_slots(search, order):
    network, seen = search
    changed = {name: values[:, order] for name, values in seen.items() if name.startswith(("node", "parent"))}
    columns = [*(6 * kind + slot for kind in range(3) for slot in order), 18, 19, 20]
    torch.testing.assert_close(network(seen | changed), network(seen)[:, columns])


def test_the_stated_flops_are_those_that_torch_counts(tokens, search):
    for (network, seen), sizes in ((tokens, (4, 10)), (search, (0, 6))):
        with FlopCounterMode(display=False) as counter:
            network({name: values[:1] for name, values in seen.items()}, critic=False)
        assert network.flops(*sizes) == counter.get_total_flops()


def test_grounding_ties_tokens_to_the_prompts_that_propose_them_without_decoding():
    world, network = toy_world(), TokenPolicy(WORLD)
    simulator = Simulator(world, schedule=[1], top_k=1)
    ground(network, simulator, [*map(Task, PROMPTS[:2])], 16)
    likeliest = simulator.propose(simulator.start(PROMPTS[:2])).tokens[:, 0]
    prompts = network.standardise(simulator.embed_prompts(PROMPTS[:2]))
    assert ((network.token_keys[likeliest] @ network.word_keys.T @ prompts.T) > 0).equal(torch.eye(2).bool())
    assert world.calls["decoded"] == 0


@pytest.mark.parametrize(("kind", "network"), [("tokens", TokenPolicy), ("search", SearchPolicy)])
def test_saved_policies_pay_for_their_networks_and_replay(tmp_path, kind, network):
    network = scrambled(network)
    save_policy(tmp_path, PolicyInfo(kind=kind, world=WORLD, network={}, env={"schedule": [1, 3, 8]}), network)
    # Decodes of this many steps cost about what the networks do.
    simulator, agent = Simulator(toy_world(), quality={"steps": 4000, "guidance": 1}), make_agent(str(tmp_path))
    answers, costs, ledger = agent.search(simulator, PROMPTS, 5, seed=2), simulator.costs, simulator.ledger
    thinking = ledger.flops - ledger.decoder_passes * 560 - ledger.verifier_images * 100
    assert 1 < min(answer.spent for answer in answers) <= max(answer.spent for answer in answers) <= 5
    if kind == "tokens":
        each = sum(network.flops(length, 10) for length in (0, 1, 3)) + costs.prior(0, 8)
        assert thinking == ledger.verifier_images * each and ledger.verifier_images == 3 * len(PROMPTS)
        with pytest.raises(SotoError, match=r"costs 1\.\d+ with its network; the budget is 1\."):
            agent.search(simulator, PROMPTS, 1)
    assert agent.search(simulator, PROMPTS[1:2], 5, seed=2)[0] == answers[1]
    env = gym.make("SoTo/Tokens-v0", prompts=PROMPTS[:1], **answers[0].settings)
    env.reset(seed=answers[0].seed)
    assert sum(env.step(action)[1] for action in answers[0].actions) == pytest.approx(answers[0].score)


def test_the_stored_policy_of_format_1_still_runs():
    answers = make_agent(str(STORED), samples=1).search(Simulator(toy_world()), PROMPTS, 1000)
    assert [list(answer.tokens) for answer in answers] == json.loads((STORED / "expected.json").read_text())


def test_a_policy_for_another_world_is_refused():
    for world, message in ((toy_world(name="other"), "'toy', not 'other'"), (toy_world(29), "vocab_size was 23")):
        with pytest.raises(SotoError, match=message):
            make_agent(str(STORED)).search(Simulator(world), PROMPTS, 1000)


def test_a_stamp_tells_retraining_from_a_change_of_precision():
    def stamp(weights):
        world = toy_world(kind=ToyWorld)
        world.detokenizer.network = torch.nn.ParameterList([weights])
        return WorldStamp.of(Simulator(world), PROMPTS[0])

    weights = torch.linspace(-1, 3, 100)
    stamp(weights).check(stamp(weights.bfloat16()), "It")
    with pytest.raises(SotoError, match="weights differ"):
        stamp(weights).check(stamp(weights.flip(0)), "It")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("policy.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 3'), "version is 3"),
        ("policy.json", lambda data: data.replace(b'"tokens"', b'"os:system"'), "unknown kind 'os:system'"),
        ("policy.json", lambda data: data.replace(b'"width": 8', b'"width": 6'), "does not match its config"),
        ("policy.json", lambda data: data[:50], "Cannot read"),
        ("policy.safetensors", lambda data: data[:-9], "not a complete safetensors file"),
    ],
)
def test_damaged_policies_are_refused(tmp_path, name, damage, message):
    folder = shutil.copytree(STORED, tmp_path / "policy")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(SotoError, match=message):
        make_agent(str(folder)).search(Simulator(toy_world()), PROMPTS, 1000)
