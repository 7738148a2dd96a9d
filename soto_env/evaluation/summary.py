"""Means over a run's results, with bootstrap intervals."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from soto_env.evaluation.run_folder import Result

RESAMPLES = 2000
Interval = tuple[float, float]


@dataclass(frozen=True)
class Means:
    """Figures for a group of tasks. Intervals hold 95% of the means of resampled prompts.

    Attributes:
        prompts: How many tasks there are. With none, the means are None.
        judged: How many have a verdict.
        accuracy: The share of those that are correct.
        spent: The mean cost, in units of budget.
        seconds: The search time, summed over tasks and so over workers.
        extra_scores: The mean under each extra verifier.
    """

    prompts: int
    score: float | None
    score_interval: Interval | None
    judged: int
    accuracy: float | None
    accuracy_interval: Interval | None
    spent: float | None
    seconds: float
    extra_scores: dict[str, float]


@dataclass(frozen=True)
class Summary(Means):
    """Figures for a whole run.

    Attributes:
        overall: GenEval's overall score: the mean of the tags' accuracies, whatever their sizes.
        by_tag: The figures for each tag, in order of first appearance.
    """

    overall: float | None
    overall_interval: Interval | None
    by_tag: dict[str, Means]


def summarize(results: Iterable["Result"]) -> Summary:
    """Summarize results. Their order makes no difference."""
    # Without their text and tokens, the results of a long run take little memory.
    rows = [_Row(r.index, r.tag, r.score, r.correct, r.spent, r.seconds, r.extra_scores or None) for r in results]
    rows.sort(key=lambda row: row.index)
    groups = defaultdict(list)
    for row in rows:
        if row.tag is not None:
            groups[row.tag].append(row)
    overall, interval = estimate(*map(_marks, groups.values()))
    by_tag = {tag: _means(group) for tag, group in groups.items()}
    return Summary(**vars(_means(rows)), overall=overall, overall_interval=interval, by_tag=by_tag)


def estimate(*groups: Sequence[float]) -> tuple[float | None, Interval | None]:
    """Return the mean of the groups' means, and its 95% percentile interval from resampling within each group."""
    samples = [np.asarray(group, dtype=float) for group in groups if len(group)]
    if not samples:
        return None, None
    rng = np.random.default_rng(0)
    means = np.mean([_resampled_means(values, rng) for values in samples], axis=0)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return fmean(map(fmean, samples)), (low, high)


@dataclass(frozen=True, slots=True)
class _Row:
    index: int
    tag: str | None
    score: float
    correct: bool | None
    spent: float
    seconds: float
    extra_scores: dict[str, float] | None


def _marks(rows: Sequence[_Row]) -> list[bool]:
    return [row.correct for row in rows if row.correct is not None]


def _means(rows: Sequence[_Row]) -> Means:
    marks = _marks(rows)
    extras = [row.extra_scores for row in rows if row.extra_scores]
    return Means(
        len(rows),
        *estimate([row.score for row in rows]),
        len(marks),
        *estimate(marks),
        spent=fmean(row.spent for row in rows) if rows else None,
        seconds=sum(row.seconds for row in rows),
        extra_scores={name: fmean(scores[name] for scores in extras) for name in extras[0]} if extras else {},
    )


def _resampled_means(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return [RESAMPLES] means, drawn a few at a time so that memory stays small."""
    blocks = np.array_split(np.arange(RESAMPLES), min(RESAMPLES, len(values) // 100 + 1))
    return np.concatenate([rng.choice(values, (len(block), len(values))).mean(1) for block in blocks])
