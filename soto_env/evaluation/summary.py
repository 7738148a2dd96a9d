"""Means over a run's results, with their intervals."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from soto_env.evaluation.intervals import Estimate, Interval, estimate_mean, estimate_rate
from soto_env.randomness import prompt_key

if TYPE_CHECKING:
    from soto_env.evaluation.run_folder import Result


@dataclass(frozen=True)
class Means:
    """Figures for a group of results, with 95% intervals. A mean of no results is None.

    Attributes:
        prompts: How many tasks have a result.
        images: How many results there are: one for each sample of each task.
        judged: How many of those have a verdict.
        accuracy: The share of the verdicts that are correct.
        lenient_accuracy: That share under GenEval's own rules, if the judge is stricter than they are.
        judge_score: The mean grade, if the judge gives grades.
        spent: The mean cost of a search, in units of budget.
        seconds: The search time, summed over results and so over workers.
        extra_scores: The mean under each extra verifier.
    """

    prompts: int
    images: int
    score: float | None
    score_interval: Interval | None
    judged: int
    accuracy: float | None
    accuracy_interval: Interval | None
    lenient_accuracy: float | None
    lenient_accuracy_interval: Interval | None
    judge_score: float | None
    judge_score_interval: Interval | None
    spent: float | None
    seconds: float
    extra_scores: dict[str, float]


@dataclass(frozen=True)
class Summary(Means):
    """Figures for a whole run.

    Attributes:
        overall: GenEval's overall score: the mean of the tags' accuracies, whatever their sizes.
        lenient_overall: The same for `lenient_accuracy`.
        rescored: How many answers did not have the score that their agent claimed.
        by_tag: The figures for each tag, in order of first appearance.
    """

    overall: float | None
    overall_interval: Interval | None
    lenient_overall: float | None
    lenient_overall_interval: Interval | None
    rescored: int
    by_tag: dict[str, Means]


@dataclass(frozen=True, slots=True)
class _Row:
    """A result without its text and tokens, so that those of a long run take little memory."""

    index: int
    sample: int
    tag: str | None
    score: float
    claimed_score: float | None
    correct: bool | None
    lenient: bool | None
    judge_score: float | None
    spent: float
    seconds: float
    extra_scores: dict[str, float] | None
    prompt: int

    @classmethod
    def of(cls, result: "Result") -> "_Row":
        fields = {name: getattr(result, name) for name in cls.__slots__}
        fields.update(extra_scores=result.extra_scores or None, prompt=prompt_key(result.prompt))
        return cls(**fields)


def summarize(results: Iterable["Result"]) -> Summary:
    """Summarize results. Their order makes no difference."""
    rows = sorted(map(_Row.of, results), key=lambda row: (row.index, row.sample))
    tagged, groups = [row for row in rows if row.tag is not None], defaultdict(list)
    for row in tagged:
        groups[row.tag].append(row)
    return Summary(
        **vars(_means(rows)),
        **_figure("overall", estimate_rate, tagged, "correct", by_tag=True),
        **_figure("lenient_overall", estimate_rate, tagged, "lenient", by_tag=True),
        rescored=sum(row.claimed_score is not None for row in rows),
        by_tag={str(tag): _means(group) for tag, group in groups.items()},
    )


def _means(rows: Sequence[_Row]) -> Means:
    extras = [row.extra_scores for row in rows if row.extra_scores]
    return Means(
        prompts=len({row.index for row in rows}),
        images=len(rows),
        judged=sum(row.correct is not None for row in rows),
        **_figure("score", estimate_mean, rows, "score"),
        **_figure("accuracy", estimate_rate, rows, "correct"),
        **_figure("lenient_accuracy", estimate_rate, rows, "lenient"),
        **_figure("judge_score", estimate_mean, rows, "judge_score"),
        spent=fmean(row.spent for row in rows) if rows else None,
        seconds=sum(row.seconds for row in rows),
        extra_scores={name: fmean(scores[name] for scores in extras) for name in extras[0]} if extras else {},
    )


def _figure(
    name: str, estimator: Callable[..., Estimate], rows: Sequence[_Row], field: str, by_tag: bool = False
) -> dict[str, Any]:
    """Return a field's mean under `name`, and its interval. `by_tag` gives each tag the same weight."""
    if not (rows := [row for row in rows if getattr(row, field) is not None]):
        return {name: None, f"{name}_interval": None}
    sizes = Counter(row.tag for row in rows)
    weights = [1 / sizes[row.tag] for row in rows] if by_tag else None
    estimate = estimator([getattr(row, field) for row in rows], [row.prompt for row in rows], weights)
    return {name: estimate.value, f"{name}_interval": estimate.interval}
