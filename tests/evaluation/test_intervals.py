"""Intervals and p-values, against scipy's and against their promised coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from soto_env.evaluation.intervals import estimate_mean, estimate_rate, holm, paired_means, paired_rates


@pytest.mark.parametrize(("right", "count"), [(7, 7), (0, 7), (1, 1), (3, 10), (200, 400)])
def test_independent_verdicts_get_wilsons_interval(right, count):
    found = estimate_rate([True] * right + [False] * (count - right), range(count))
    assert found.value == right / count
    assert found.interval == pytest.approx(tuple(stats.binomtest(right, count).proportion_ci(method="wilson")))


def test_seven_of_seven_is_not_certain():
    assert estimate_rate([1] * 7, range(7)).interval == pytest.approx((0.6457, 1), abs=1e-4)


def test_scores_get_students_interval():
    scores = [0.1, 0.5, 0.4, 0.9]
    assert estimate_mean(scores, "abcd").interval == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval())
    assert estimate_mean(scores, "aaaa").interval is None


@given(st.lists(st.booleans(), min_size=2, max_size=30), st.integers(2, 5))
def test_copies_of_a_result_add_no_certainty(verdicts, copies):
    prompts = list(range(len(verdicts)))
    for estimate in (estimate_rate, estimate_mean):
        once, copied = estimate(verdicts, prompts), estimate(verdicts * copies, prompts * copies)
        assert copied.interval == pytest.approx(once.interval)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5), st.integers(1, 9)), min_size=1, max_size=30))
def test_a_rates_interval_has_width_and_holds_the_rate(rows):
    found = estimate_rate(*zip(*rows, strict=True))
    low, high = found.interval
    assert 0 <= low <= found.value <= high <= 1
    assert high - low > 0.05


@pytest.mark.parametrize(("prompts", "samples", "shape"), [(8, 4, 0.3), (40, 4, 0.3), (40, 4, 50), (100, 3, 1)])
def test_intervals_cover_the_truth_when_prompts_differ_in_difficulty(prompts, samples, shape):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(prompts), samples)
    trials = [rng.random(len(labels)) < rng.beta(4 * shape, shape, prompts)[labels] for _ in range(1000)]
    intervals = np.array([estimate_rate(verdicts, labels).interval for verdicts in trials])
    assert 0.93 <= np.mean((intervals[:, 0] <= 0.8) & (intervals[:, 1] >= 0.8)) <= 0.99


def test_paired_verdicts_get_mcnemars_exact_test_and_bonett_and_prices_interval():
    found, p = paired_rates([1] * 7 + [-1] + [0] * 13, [1] * 21)
    margin = 1.959964 * np.sqrt((10 / 23 - (6 / 23) ** 2) / 23)
    assert (found.value, p) == pytest.approx((6 / 21, 18 / 256))
    assert found.interval == pytest.approx((6 / 23 - margin, 6 / 23 + margin))


def test_runs_that_agree_everywhere_are_not_proven_equal():
    found, p = paired_rates([0] * 10, [1] * 10)
    assert (found.value, p) == (0, 1)
    assert found.interval == pytest.approx((-0.231, 0.231), abs=1e-3)


def test_means_of_samples_get_the_sign_flip_test():
    differences = [0.25, 0.5, 1, 0.75, -0.25, 0.25, 0, 0.5]
    exact = stats.permutation_test([differences], np.sum, permutation_type="samples").pvalue
    assert paired_rates(differences, [1] * 8)[1] == pytest.approx(exact, abs=0.003)


def test_paired_scores_get_the_t_test():
    differences = [0.1, 0.3, -0.05, 0.2, 0.15]
    (found, p), expected = paired_means(differences, [1] * 5), stats.ttest_1samp(differences, 0)
    assert (p, *found.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    assert (paired_means([0, 0], [1, 1])[1], paired_means([0.5], [1])[1]) == (1, 1)


def test_holms_adjustment_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
