from dataclasses import replace
from itertools import pairwise

import pytest
import tiny_diffusion
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from toy_world import PROMPTS, ToyVerifier, phase, toy_world

from soto_agents import BestOfN, make_agent
from soto_agents.policy_files import load_network, read_policy_info
from soto_agents.recorder import shrink
from soto_agents.recordings import read_recordings
from soto_agents.training import parse_training
from soto_agents.value.critic import Layout
from soto_agents.value.fitting import build_critic
from soto_agents.value.matching import Matcher
from soto_env import Simulator, SotoError, load_world

UNSEEN = ["a pink bus", "three owls", "a grey boat", "an old tree"]
DEAR = {"quality": {"steps": 4000, "guidance": 1}}  # A toy decode then costs more than a critic, as real ones do.


class LinearEncoder:
    """A dual encoder that sees the means of an image's quarters."""

    flops = 1e8

    def embed_images(self, images):
        return F.adaptive_avg_pool2d(images - 0.5, 2).flatten(1)

    def embed_tasks(self, tasks):
        return torch.stack([(torch.arange(12) ** 2 * phase(task.prompt)).sin() for task in tasks])

    def score_embeddings(self, embeddings, tasks):
        return (embeddings * self.embed_tasks(tasks)).sum(1)

    def score(self, images, tasks):
        return self.score_embeddings(self.embed_images(images), tasks)


class Opaque:
    """The same scores, with the embeddings hidden."""

    flops, score = LinearEncoder.flops, LinearEncoder().score


def train(folder, simulator, samples, steps):
    """Fit a critic to plain samples of `PROMPTS`, and return its folder."""
    BestOfN(samples=samples, record=str(folder / "nodes")).search(simulator, PROMPTS, 10_000, seed=9)
    config = {
        "method": "value",
        "recordings": [str(folder / "nodes")],
        "network": {"width": 8, "hidden": 32, "depth": 1},
    }
    parse_training(config | {"fitting": {"steps": steps, "batch": 48, "rate": 0.01}}).run(folder / "policy")
    return folder / "policy"


def load(folder):
    info = read_policy_info(folder)
    return load_network(folder, lambda: build_critic(Layout.parse(info.network), info.world), "cpu")


def mean_score(agent, simulator, prompts, budget):
    return sum(answer.score for answer in agent.search(simulator, prompts, budget)) / len(prompts)


@pytest.fixture(scope="module")
def diffusion(tmp_path_factory):
    return load_world(tiny_diffusion.write_world(tmp_path_factory.mktemp("world"), steps=4, micro_batch=256), "cpu")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, diffusion):
    """For each kind of critic and verifier, a simulator and a critic's folder."""
    simulators = {
        "tokens, score": Simulator(toy_world(micro_batch=512), **DEAR),
        "tokens, embedding": Simulator(toy_world(micro_batch=512), LinearEncoder()),
        "diffusion, score": Simulator(diffusion, Opaque()),
        "diffusion, embedding": Simulator(diffusion, LinearEncoder()),
    }
    sizes = dict.fromkeys(simulators, (100, 120)) | {
        "tokens, score": (600, 400),
        "tokens, embedding": (400, 300),
        "diffusion, score": (100, 250),
    }
    return {
        kind: (sim, train(tmp_path_factory.mktemp("critic"), sim, *sizes[kind])) for kind, sim in simulators.items()
    }


KINDS = [f"{world}, {label}" for world in ("tokens", "diffusion") for label in ("score", "embedding")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_critic_beats_four_times_the_budget_and_under_a_dual_encoder_on_unseen_prompts(trained, kind):
    (simulator, folder), prompts = trained[kind], UNSEEN if "embedding" in kind else PROMPTS
    assert mean_score(make_agent(str(folder)), simulator, prompts, 4) > mean_score(BestOfN(), simulator, prompts, 16)


@pytest.mark.parametrize("kind", KINDS)
def test_the_stated_flops_are_those_that_torch_counts(trained, kind):
    simulator, folder = trained[kind]
    simulator, critic = simulator.variant(schedule=[1, 3, 4], num_candidates=7), load(folder)
    state, memory, previous = simulator.start(PROMPTS[:1]), None, -1
    for length in (0, 1, 3):
        proposal = simulator.propose(state)
        with FlopCounterMode(display=False) as counter:
            memory = memory or critic.start(simulator, state.tasks)
            _, memory = critic.values(simulator, memory, proposal, previous, length)
        assert critic.flops(previous, length, 7) == counter.get_total_flops()
        state, previous = simulator.advance(state, [0]), length


@settings(max_examples=8)
@given(kind=st.sampled_from(KINDS), budget=st.floats(4, 12))
def test_the_agent_spends_nearly_all_of_its_budget_and_no_more(trained, kind, budget):
    simulator, folder = trained[kind]
    (answer,) = make_agent(str(folder), width=8).search(simulator, PROMPTS[:1], budget)
    assert budget - (1 if "embedding" in kind else 0.3) < answer.spent <= budget


def test_reading_tokens_step_by_step_gives_the_values_that_training_saw(trained):
    simulator, folder = trained["tokens, embedding"]
    critic, (_, nodes) = load(folder), read_recordings([folder.parent / "nodes"])
    critic.own = critic.final  # `loss` returns the value by that output.
    simulator = simulator.variant(schedule=[2, 3, 7, 8])
    state = simulator.start([PROMPTS[nodes.owners[0]]])
    memory = critic.start(simulator, state.tasks)
    for previous, length in pairwise((-1, 0, 2, 3, 7)):
        values, memory = critic.values(simulator, memory, simulator.propose(state), previous, length)
        state = simulator.advance(state, [1])
    nodes.tokens[0] = state.tokens[0]
    nodes = replace(nodes, ids=torch.arange(23), features=simulator.token_features(torch.arange(23)))
    assert values[0, 1].item() == pytest.approx(critic.loss(nodes, torch.tensor([0]), 8, None)[1].item(), abs=0.01)


def test_a_token_matches_the_word_that_it_was_drawn_for():
    generator = torch.Generator().manual_seed(0)
    vectors, words = torch.randn(40, 64, generator=generator), torch.randint(40, (500, 3), generator=generator)
    matcher, text, mask = Matcher(40, 64), vectors[words], torch.ones(500, 3, dtype=torch.bool)
    matcher.count(text, mask, torch.arange(500).repeat_interleave(3), words.flatten())
    gates = matcher(matcher.words(text, mask), torch.arange(40).expand(500, -1))[..., 0]
    assert ((gates > 0.5) == (torch.arange(40)[:, None] == words[:, None])).float().mean() > 0.99


def test_past_its_horizon_a_critic_leaves_the_tokens_to_the_prior(trained, tmp_path):
    simulator, folder = trained["tokens, score"]
    config = {"method": "value", "recordings": [str(folder.parent / "nodes")], "fitting": {"steps": 2}}
    parse_training(config | {"network": {"width": 8, "hidden": 32, "horizon": 3}}).run(tmp_path / "short")
    (answer,) = make_agent(str(tmp_path / "short")).search(simulator, PROMPTS[:1], 6)
    assert any(answer.actions[:3]) and answer.actions[3:] == (0,) * 5 and 5.8 < answer.spent <= 6


def test_a_diffusion_critic_never_picks_one_noise_twice(trained):
    simulator, folder = trained["diffusion, embedding"]
    for answer in make_agent(str(folder)).search(simulator, UNSEEN, 3):
        assert all(len(set(node.tokens)) == len(node.tokens) for node in answer.trace)


def test_shrinking_keeps_unit_noise():
    noise = shrink(torch.randn(4, 3, 128, 96, generator=torch.Generator().manual_seed(0)))
    assert noise.shape == (4, 3, 32, 24) and noise.std().item() == pytest.approx(1, abs=0.03)


def test_another_verifier_or_prior_is_refused_unless_transfer_is_set(trained):
    simulator, folder = trained["tokens, score"]
    others = {
        'verifier of the world, not "ToyVerifier"': Simulator(simulator.world, ToyVerifier(), **DEAR),
        "prior 'conditional', not 'unconditional'": simulator.variant(prior="unconditional"),
    }
    for message, other in others.items():
        with pytest.raises(SotoError, match=f"{message}.*transfer=true"):
            make_agent(str(folder)).search(other, PROMPTS, 4)
        assert len(make_agent(str(folder), transfer=True).search(other, PROMPTS, 4)) == len(PROMPTS)
