"""Means and paired differences, with 95% intervals and p-values.

The prompt is the independent unit. Results that share one (samples, seeds and repeated lines) form a cluster.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, ndtri, stdtr, stdtrit

QUANTILE = 0.975
Z = float(ndtri(QUANTILE))
SIGN_FLIPS = 100_000

Interval = tuple[float, float]
Numbers = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval. The mean score of a single prompt has no interval."""

    value: float
    interval: Interval | None


def estimate_mean(values: Numbers, prompts: Sequence[Hashable], weights: Numbers | None = None) -> Estimate:
    """Return the mean with Student's t interval, from the cluster-robust standard error."""
    mean, shares, residuals = _clusters(values, prompts, weights)
    if len(shares) < 2:
        return Estimate(mean, None)
    margin = _t(len(shares)) * _standard_error(residuals)
    return Estimate(mean, (mean - margin, mean + margin))


def estimate_rate(verdicts: Numbers, prompts: Sequence[Hashable], weights: Numbers | None = None) -> Estimate:
    """Return the share of true verdicts, with Wilson's score interval at the effective sample size.

    That size is estimated from the cluster-robust variance (Korn and Graubard, 1998). It lies between the number of
    prompts, where a prompt's verdicts always agree, and the number of verdicts, where they are independent.
    """
    rate, shares, residuals = _clusters(verdicts, prompts, weights)
    size = 1 / float(shares @ shares)
    if len(shares) > 1 and (spread := rate * (1 - rate)) > 1e-12:
        # One more cluster, whose verdicts all agree, keeps a few lucky prompts from claiming a variance of zero.
        variance = float(residuals @ residuals) + spread / size / len(shares)
        each = _normalized(weights, len(verdicts))
        size = min(max(spread / variance * (Z / _t(len(shares))) ** 2, size), 1 / float(each @ each))
    centre = (rate + Z**2 / (2 * size)) / (1 + Z**2 / size)
    margin = Z * math.sqrt(rate * (1 - rate) / size + (Z / (2 * size)) ** 2) / (1 + Z**2 / size)
    return Estimate(rate, (max(min(centre - margin, rate), 0.0), min(max(centre + margin, rate), 1.0)))


def paired_means(differences: Numbers, weights: Numbers) -> tuple[Estimate, float]:
    """Return the mean of each prompt's difference in score, and the two-sided p-value of a paired t-test."""
    prompts = range(len(differences))
    estimate = estimate_mean(differences, prompts, weights)
    if len(differences) < 2 or np.ptp(differences) == 0:  # Without a variance there is no t.
        return estimate, _sign_flip_test(np.multiply(differences, weights))
    error = _standard_error(_clusters(differences, prompts, weights)[2])
    return estimate, float(2 * stdtr(len(differences) - 1, -abs(estimate.value) / error))


def paired_rates(differences: Numbers, weights: Numbers) -> tuple[Estimate, float]:
    """Return the mean of each prompt's difference in accuracy, and the two-sided p-value of a sign-flip test.

    The interval is that of Bonett and Price (2012), which adds one prompt won and one lost. With one image a prompt,
    the test is McNemar's exact test.
    """
    mean = float(np.average(differences, weights=weights))
    padded, typical = [*differences, 1, -1], float(np.mean(weights))
    centre, _, residuals = _clusters(padded, range(len(padded)), [*weights, typical, typical])
    margin = Z * math.sqrt(residuals @ residuals)
    interval = max(min(centre - margin, mean), -1.0), min(max(centre + margin, mean), 1.0)
    return Estimate(mean, interval), _sign_flip_test(np.multiply(differences, weights))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values for their number (Holm, 1979), so that a threshold bounds the chance of any false finding."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def _sign_flip_test(differences: np.ndarray) -> float:
    """Return how often random signs give a sum at least as far from zero. It is exact if all sizes are equal."""
    differences = differences.round(12)
    sizes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    if len(sizes) <= 1:
        fewer = min((differences > 0).sum(), (differences < 0).sum())
        return min(2 * float(bdtr(fewer, counts.sum(), 0.5)), 1.0)
    rng = np.random.default_rng(0)
    sums = sum(size * (2 * rng.binomial(n, 0.5, SIGN_FLIPS) - n) for size, n in zip(sizes, counts, strict=True))
    return (int((np.abs(sums) >= abs(differences.sum()) - 1e-9).sum()) + 1) / (SIGN_FLIPS + 1)


def _clusters(
    values: Numbers, prompts: Sequence[Hashable], weights: Numbers | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the weighted mean, each prompt's share of the weight, and its weighted sum of deviations."""
    numbers: dict[Hashable, int] = {}
    clusters = [numbers.setdefault(prompt, len(numbers)) for prompt in prompts]
    values, each = np.asarray(values, float), _normalized(weights, len(values))
    mean = float(np.average(values, weights=weights))
    return mean, np.bincount(clusters, each), np.bincount(clusters, each * (values - mean))


def _normalized(weights: Numbers | None, count: int) -> np.ndarray:
    weights = np.ones(count) if weights is None else np.asarray(weights, float)
    return weights / weights.sum()


def _standard_error(residuals: np.ndarray) -> float:
    return math.hypot(*residuals) * math.sqrt(len(residuals) / (len(residuals) - 1))


def _t(clusters: int) -> float:
    return float(stdtrit(clusters - 1, QUANTILE))
