"""What is done for speed changes no result."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from toy_world import PROMPTS, toy_world

from soto_agents import Beam
from soto_env import Simulator, SotoError
from soto_env.models import linear
from soto_env.models.flextok import layers, load_flextok, tokenizer
from soto_env.protocols import Quality
from soto_env.search import candidates

GOLDEN = Path(__file__).parent.parent / "golden"


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@given(st.integers(1, 70), st.sampled_from([0.0, 1e-3, 1.0, 1e3]), st.sampled_from([0.0, 5.0]))
def test_the_norm_is_layer_norm_and_leaves_its_input_alone(width, scale, offset):
    x = (random(3, 2, width) + offset) * scale
    with torch.no_grad():
        assert_close(layers.norm(x[:, 0]), F.layer_norm(x[:, 0], (width,)), atol=1e-4, rtol=1e-4)
    assert torch.equal(x, (random(3, 2, width) + offset) * scale)


@pytest.fixture(scope="module")
def onednn():
    """Use oneDNN at any size, on any CPU that has it."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    return lambda: mock.patch.multiple(linear, MIN_PRODUCTS=1, prefers_onednn=lambda: True)


@given(st.integers(0, 10), st.sampled_from([1, 16, 40]), st.booleans(), st.booleans())
def test_onednn_gives_the_products_of_a_linear_layer(onednn, rows, outputs, bias, transposed):
    x, weight = random(rows, 1, 24).expand(-1, 2, -1), random(24, outputs).T if transposed else random(outputs, 24)
    arguments = x, weight, random(outputs) if bias else None
    with torch.no_grad(), onednn():
        assert_close(linear.linear(*arguments), F.linear(*arguments))


def test_a_frozen_layer_still_has_gradients_autocast_and_a_flop_count(onednn):
    layer, x = torch.nn.Linear(8, 4), random(3, 8).requires_grad_()
    linear.freeze(layer)
    assert isinstance(layer, linear.Linear)
    with onednn():
        layer(x).sum().backward()
        assert_close(x.grad[0], layer.weight.sum(0))
        with torch.no_grad(), torch.autocast("cpu"):
            assert layer(x).dtype == torch.bfloat16
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            layer(x.detach())
    assert counter.get_total_flops() == 2 * 3 * 8 * 4


@pytest.mark.parametrize("name", ["flextok-tiny", "gridtok-tiny"])
def test_the_size_of_a_decoder_pass_changes_no_latent(name, monkeypatch):
    model = load_flextok(GOLDEN / name, codec=object())
    tokens = torch.arange(5 * model.max_length).view(5, -1)
    noise = random(2, *model.noise_shape)
    arguments = tokens, torch.tensor([3, 3, 9, 3, 9]), noise, torch.tensor([0, 1, 1, 0, 0]), Quality(2)
    whole = model.sample(*arguments)
    for values in (1, 1400):
        monkeypatch.setattr(tokenizer, "CPU_PASS_VALUES", values)
        assert_close(model.sample(*arguments), whole, atol=1e-4, rtol=1e-4)


def test_drawing_a_few_rows_at_a_time_changes_no_candidate(monkeypatch):
    simulator = Simulator(toy_world(), temperature=0.7, top_p=0.9)
    whole = simulator.propose(simulator.start([PROMPTS[0]] * 7, range(7)))
    monkeypatch.setattr(candidates, "CPU_LOGITS", 3 * simulator.world.detokenizer.vocab_size)
    split = simulator.propose(simulator.start([PROMPTS[0]] * 7, range(7)))
    assert_close((split.tokens, split.logprobs, split.mask), (whole.tokens, whole.logprobs, whole.mask))


def cramp(monkeypatch, world, part, most):
    """Make a model run out of memory on more than `most` rows, and return the sizes that it refuses."""
    model, method = (world.detokenizer, "decode") if part == "decoder" else (world.verifier(), "score")
    run, refused = getattr(model, method), []

    def cramped(batch, *arguments):
        if len(batch) > most:
            refused.append(len(batch))
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(batch, *arguments)

    monkeypatch.setattr(model, method, cramped)
    return refused


def work(simulator):
    state = simulator.advance(simulator.start([PROMPTS[0]] * 11, range(11)), [0] * 11)
    drawn = simulator.draw(state.tasks, range(20, 31), [[1, 2]] * 11)
    pictures = simulator.pixels(state), simulator.evaluate(state, pixels=True).pixels
    answers = Beam().search(simulator, PROMPTS[:2], budget=32)
    exact = [(answer.tokens, answer.spent) for answer in answers], replace(simulator.ledger, seconds=0)
    return exact, (drawn, [answer.score for answer in answers]), pictures


@pytest.mark.parametrize("part", ["decoder", "verifier"])
def test_running_out_of_memory_changes_neither_results_nor_costs(part, monkeypatch):
    world = toy_world()
    exact, close, pictures = work(Simulator(world))
    refused = cramp(monkeypatch, world, part, most=3)
    halved = work(Simulator(world))
    assert refused == [11, 5]  # The size that fits is remembered, also by the agent's own simulator.
    assert halved[0] == exact
    assert_close(halved[1], close)
    assert_close(halved[2], pictures, atol=1, rtol=0)


def test_no_memory_for_one_image_is_a_short_error(monkeypatch):
    world = toy_world()
    cramp(monkeypatch, world, "decoder", most=0)
    with pytest.raises(SotoError, match="out of memory on a single image"):
        Beam().search(Simulator(world), PROMPTS[:1], budget=8)
