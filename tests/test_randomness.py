from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from soto_env.randomness import draw_distinct, mix, normal, prompt_key

KEYS = mix(torch.tensor([7]), torch.arange(40_000))


def test_mix_is_splitmix64():
    outputs = [value % 2**64 for value in mix(torch.tensor([0]), torch.arange(3)).tolist()]
    assert outputs == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_draws_follow_sampling_without_replacement():
    probs = torch.tensor([0.3, 0.05, 0.2, 0.0, 0.1, 0.25, 0.1])
    tokens, real = draw_distinct(probs.expand(len(KEYS), -1), KEYS, 3)
    assert real.all()
    counts = torch.bincount(tokens @ torch.tensor([49, 7, 1]), minlength=343).view(7, 7, 7)
    expected = torch.zeros(7, 7, 7)
    for a, b, c in permutations(range(7), 3):
        expected[a, b, c] = len(KEYS) * probs[a] * probs[b] / (1 - probs[a]) * probs[c] / (1 - probs[a] - probs[b])
    possible = expected > 0
    assert not counts[~possible].any()
    chi_square = ((counts - expected) ** 2 / expected)[possible].sum()
    assert chi_square < 172  # The 99.9th percentile for 119 degrees of freedom.


@given(st.lists(st.sampled_from([0.0, 1e-20, 0.1, 1.0]), min_size=1, max_size=40).filter(any), st.data())
def test_draws_are_distinct_possible_and_independent_of_count_and_batch(weights, data):
    probs = (torch.tensor(weights) / sum(weights)).expand(5, -1)
    count = data.draw(st.integers(1, len(weights)))
    everything, _ = draw_distinct(probs, KEYS[:5], len(weights))
    tokens, real = draw_distinct(probs[3:], KEYS[3:5], count)
    drawn = tokens[0][real[0]].tolist()
    assert len(set(drawn)) == len(drawn) == min(count, sum(weight > 0 for weight in weights))
    assert all(weights[token] > 0 for token in drawn)
    assert drawn == everything[3, : len(drawn)].tolist()


def test_noise_is_standard_normal_and_differs_by_key():
    noise = normal(KEYS[:2], (4, 10_000)).flatten(1)
    assert [noise.mean(), noise.std(), (noise**4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.03)
    assert abs(torch.corrcoef(noise)[0, 1]) < 0.02
    assert normal(KEYS[:2], (0,)).shape == (2, 0)


def test_case_spacing_and_full_stop_do_not_change_a_prompts_key():
    assert prompt_key(" A red  car.") == prompt_key("a red car") != prompt_key("a red cat")
