"""Series of runs as curves: means over prompts and seeds, against the budget or the prefix's length."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from soto_env.evaluation.measurements import LIKELIHOODS, PREFIXES, Foresight, Likelihoods
from soto_env.evaluation.study_folder import LabelledRun, Labels, by_series, series_name
from soto_env.evaluation.summary import estimate

ACCURACY, SCORE, CORRELATION, GAIN = "accuracy", "score", "rank correlation", "share of the gain"


@dataclass(frozen=True)
class Mean:
    """A mean with its 95% interval. A prompt's seeds are averaged first, and then the prompts are resampled."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Point:
    """One point of a curve.

    Attributes:
        place: Where it lies, as `budget` and `spent`, `seconds` a prompt or `length`, and what it was measured on.
        means: What was measured, by name.
    """

    place: dict[str, float]
    means: dict[str, Mean]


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
    return [
        _curve(series, [_scaling_point(list(seeds)) for _, seeds in groupby(series, lambda run: run.budget)])
        for series in by_series(runs)
    ]


def foresight_curves(runs: Sequence[LabelledRun]) -> list[Curve]:
    """Return a curve for each series whose prefixes were measured, with a point for each length."""
    curves = []
    for series in by_series([run for run in runs if (run.run.folder / PREFIXES).exists()]):
        by_length = defaultdict(list)
        for stored in (Foresight.read(run.run.folder / PREFIXES) for run in series):
            for index, correlations in stored.correlation.items():
                for length, correlation, gain in zip(stored.lengths, correlations, stored.gain[index], strict=True):
                    by_length[length].append((index, {CORRELATION: correlation, GAIN: gain}))
        if points := [Point({"length": length}, _means(rows)) for length, rows in sorted(by_length.items())]:
            curves.append(_curve(series, points))
    return curves


def task_figures(run: LabelledRun) -> dict[int, dict[str, float]]:
    """Return what is known of each task, by its index: the verdict as 0 or 1, its score, and the other verifiers'."""
    path = run.run.folder / LIKELIHOODS
    likelihoods = Likelihoods.read(path).scores if path.exists() else {}
    figures = {}
    for result in run.results:
        others = result.extra_scores | {"likelihood": likelihoods.get(result.index)}
        known = {ACCURACY: result.correct, SCORE: result.score} | {f"by {name}": x for name, x in others.items()}
        figures[result.index] = {name: float(value) for name, value in known.items() if value is not None}
    return figures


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
    return Point(place, _means(row for run in seeds for row in task_figures(run).items()))


def _means(rows: Iterable[tuple[int, Mapping[str, float]]]) -> dict[str, Mean]:
    values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index, figures in rows:
        for name, value in figures.items():
            values[name][index].append(value)
    means = {}
    for name, by_prompt in values.items():
        mean, interval = estimate([fmean(seeds) for seeds in by_prompt.values()])
        assert mean is not None and interval is not None
        means[name] = Mean(mean, *interval)
    return means
