"""Series of runs as curves: means over prompts and seeds, against the budget or the prefix's length."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from soto_env.evaluation.intervals import Estimate, estimate_mean, estimate_rate
from soto_env.evaluation.measurements import LIKELIHOODS, PREFIXES, Foresight, Likelihoods
from soto_env.evaluation.run_folder import Result, key_name
from soto_env.evaluation.study_folder import LabelledRun, Labels, by_budget, by_series, series_name
from soto_env.randomness import prompt_key

ACCURACY, LENIENT, JUDGE_SCORE, SCORE = "accuracy", "lenient accuracy", "judge score", "score"
CORRELATION, GAIN = "rank correlation", "share of the gain"
RATES = (ACCURACY, LENIENT)
JUDGED = (*RATES, JUDGE_SCORE)

Figures = tuple[Result, dict[str, float]]
"""A result, and what was measured on it by name."""


@dataclass(frozen=True)
class Point:
    """One point of a curve.

    Attributes:
        place: Where it lies, as `budget` and `spent`, `seconds` a prompt or `length`, and what it was measured on.
        means: What was measured, by name.
    """

    place: dict[str, float]
    means: dict[str, Estimate]


@dataclass(frozen=True)
class Curve:
    """A series. `verifier` is equal for curves whose scores can be compared."""

    labels: Labels
    verifier: str
    points: list[Point]

    @property
    def name(self) -> str:
        return series_name(self.labels)


def scaling_curves(runs: Sequence[LabelledRun]) -> list[Curve]:
    """Return a curve for each series, with a point for each budget."""
    return [_curve(series, [_scaling_point(seeds) for seeds in by_budget(series)]) for series in by_series(runs)]


def foresight_curves(runs: Sequence[LabelledRun]) -> list[Curve]:
    """Return a curve for each series whose prefixes were measured, with a point for each length."""
    curves = []
    for series in by_series([run for run in runs if (run.run.folder / PREFIXES).exists()]):
        by_length = defaultdict(list)
        for run in series:
            stored = Foresight.read(run.run.folder / PREFIXES)
            for result in run.results:
                name = key_name(result.key)
                measures = stored.correlation.get(name, ()), stored.gain.get(name, ())
                for length, correlation, gain in zip(stored.lengths, *measures, strict=False):
                    by_length[length].append((result, {CORRELATION: correlation, GAIN: gain}))
        if points := [Point({"length": length}, _means(rows)) for length, rows in sorted(by_length.items())]:
            curves.append(_curve(series, points))
    return curves


def task_figures(run: LabelledRun) -> Iterator[Figures]:
    """Yield what is known of each result: the verdicts as 0 or 1, its score, and the other verifiers' scores."""
    path = run.run.folder / LIKELIHOODS
    likelihoods = Likelihoods.read(path) if path.exists() else Likelihoods(scores={})
    likelihood = "likelihood" if likelihoods.format_version > 1 else "likelihood under its own sampler"
    for result in run.results:
        others = {likelihood: likelihoods.scores.get(key_name(result.key))} | result.extra_scores
        known = {ACCURACY: result.correct, LENIENT: result.lenient, JUDGE_SCORE: result.judge_score}
        figures = known | {SCORE: result.score} | {f"by {name}": score for name, score in others.items()}
        yield result, {name: float(value) for name, value in figures.items() if value is not None}


def measured(curves: Sequence[Curve]) -> list[str]:
    """Name what any of the curves has measured."""
    return list(dict.fromkeys(name for curve in curves for point in curve.points for name in point.means))


def _curve(series: Sequence[LabelledRun], points: list[Point]) -> Curve:
    return Curve(series[0].labels, json.dumps(series[0].run.manifest.resolved["verifier"]), points)


def _scaling_point(seeds: Sequence[LabelledRun]) -> Point:
    results = [result for run in seeds for result in run.results]
    place = {
        "budget": seeds[0].budget,
        "spent": fmean(result.spent for result in results),
        "seconds": fmean(result.seconds for result in results),
        "prompts": len({result.index for result in results}),
        "seeds": len(seeds),
    }
    return Point(place, _means(row for run in seeds for row in task_figures(run)))


def _means(rows: Iterable[Figures]) -> dict[str, Estimate]:
    """Pool seeds and samples. The intervals allow for their sharing prompts."""
    columns: dict[str, tuple[list[float], list[int]]] = defaultdict(lambda: ([], []))
    for result, figures in rows:
        prompt = prompt_key(result.prompt)
        for name, value in figures.items():
            columns[name][0].append(value)
            columns[name][1].append(prompt)
    return {name: (estimate_rate if name in RATES else estimate_mean)(*column) for name, column in columns.items()}
