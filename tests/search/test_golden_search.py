"""Sampling and expansion against the reference's numbers."""

from dataclasses import replace

import torch
from safetensors.torch import load_file
from toy_world import FLEXAR, flexar_toy_world

from soto_env import Simulator
from soto_env.search.candidates import filtered_probs

GOLDEN = load_file(FLEXAR / "expected.safetensors")
PROMPTS = ["even", "odd"]


def test_filtered_probs():
    probs = filtered_probs(GOLDEN["logits_cfg"][:, :4].flatten(0, 1), temperature=2, top_k=20, top_p=0.8)
    assert (probs > 0).equal(GOLDEN["filtered_probs"].flatten(0, 1) > 0)
    torch.testing.assert_close(probs, GOLDEN["filtered_probs"].flatten(0, 1), atol=1e-4, rtol=0)


def test_branching_at_the_last_token():
    world = flexar_toy_world()
    simulator = Simulator(world, schedule=[4, 8], branch_at="last", temperature=0, num_candidates=3)
    state = simulator.start(PROMPTS)
    cache = state.cache
    for column in GOLDEN["tokens"].T[:3]:
        cache = world.prior.extend(cache, column)
    tokens = torch.nn.functional.pad(GOLDEN["tokens"][:, :4], (0, 12))
    state = replace(state, tokens=tokens, lengths=state.lengths + 4, cache=cache)
    children = simulator.advance(state[[0, 0, 0, 1, 1, 1]], [0, 1, 2] * 2)
    assert children.tokens[:, :8].equal(GOLDEN["branch_tokens"])
    torch.testing.assert_close(children.logprobs, GOLDEN["branch_logprob"], atol=1e-4, rtol=0)


def test_lookahead_is_greedy_whatever_the_sampling_settings():
    simulator = Simulator(flexar_toy_world(), temperature=2, top_k=5)
    greedy = simulator.extend(simulator.start(PROMPTS), 99)
    assert greedy.tokens.equal(GOLDEN["greedy_tokens"])
    torch.testing.assert_close(greedy.logprobs, GOLDEN["greedy_logprob"], atol=1e-4, rtol=0)
