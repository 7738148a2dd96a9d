"""Paired differences between runs: on each prompt that two runs share, one's mean less the other's."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from soto_env.evaluation.intervals import Estimate, holm, paired_means, paired_rates
from soto_env.evaluation.run_folder import Manifest, Result
from soto_env.evaluation.run_writer import changed_model
from soto_env.evaluation.study_folder import LabelledRun, by_budget, by_series
from soto_env.randomness import prompt_key
from soto_env.reporting.series import JUDGED, RATES, SCORE, task_figures


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, under a name."""

    name: str
    runs: Sequence[LabelledRun]

    @property
    def budget(self) -> float:
        return self.runs[0].budget

    @cached_property
    def results(self) -> dict[Hashable, list[Result]]:
        """The results for each prompt."""
        results = defaultdict(list)
        for result in (result for run in self.runs for result in run.results):
            results[_subject(result)].append(result)
        return results

    @cached_property
    def figures(self) -> dict[str, dict[Hashable, float]]:
        """For each figure, each prompt's mean over its samples, seeds and repeats."""
        values: dict[str, dict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
        for result, figures in (pair for run in self.runs for pair in task_figures(run)):
            for name, value in figures.items():
                values[name][_subject(result)].append(value)
        return {name: {prompt: fmean(x) for prompt, x in by_prompt.items()} for name, by_prompt in values.items()}


@dataclass(frozen=True)
class Difference:
    """One figure of two groups, on the prompts for which both have it.

    Attributes:
        difference: `value` less `baseline_value`.
        p: The two-sided p-value of there being no difference.
        p_holm: That p-value, adjusted for all the comparisons of this figure that were made together.
    """

    prompts: int
    value: float
    baseline_value: float
    difference: Estimate
    p: float
    p_holm: float


@dataclass(frozen=True)
class Comparison:
    """A group against its baseline.

    Attributes:
        spent: The mean cost of the group's and of the baseline's searches, on the prompts that they share.
        skipped: The figures that both have, but from different judges or verifiers.
    """

    name: str
    baseline: str
    spent: tuple[float, float]
    differences: dict[str, Difference]
    skipped: tuple[str, ...]


def compare(pairs: Sequence[tuple[Group, Group]]) -> list[Comparison]:
    """Compare each group with its baseline. They must share a prompt."""
    comparisons = [_compare(group, baseline) for group, baseline in pairs]
    for name in {name for comparison in comparisons for name in comparison.differences}:
        family = [comparison.differences for comparison in comparisons if name in comparison.differences]
        for differences, p in zip(family, holm([differences[name].p for differences in family]), strict=True):
            differences[name] = replace(differences[name], p_holm=p)
    return comparisons


def pair_series(runs: Sequence[LabelledRun]) -> list[tuple[Group, Group]]:
    """Pair each series, budget by budget, with the first one that has that budget and shares prompts with it.

    If no series has more than one budget, the budgets need not be equal.
    """
    series = by_series(runs)
    groups = [Group(f"{s[0].series}, budget {s[0].budget:g}", s) for runs in series for s in by_budget(runs)]
    any_budget = len(groups) == len(series)

    def baselines(group: Group, earlier: Sequence[Group]) -> Iterator[Group]:
        return (other for other in earlier if (any_budget or other.budget == group.budget) and shared(group, other))

    pairs = ((group, next(baselines(group, groups[:place]), None)) for place, group in enumerate(groups))
    return [(group, baseline) for group, baseline in pairs if baseline]


def shared(group: Group, baseline: Group) -> list[Hashable]:
    """Return the prompts that both groups have answered."""
    return [prompt for prompt in group.results if prompt in baseline.results]


def _compare(group: Group, baseline: Group) -> Comparison:
    prompts, differences, skipped = shared(group, baseline), {}, []
    # A prompt that both lists hold twice counts twice, as it does in each run's own mean.
    weights = {p: min(len({r.index for r in side.results[p]}) for side in (group, baseline)) for p in prompts}
    for name, ours in group.figures.items():
        theirs = baseline.figures.get(name, {})
        if not (both := [prompt for prompt in prompts if prompt in ours and prompt in theirs]):
            continue
        if not _measured_alike(name, group.runs[0].run.manifest, baseline.runs[0].run.manifest):
            skipped.append(name)
            continue
        new, old, weight = np.array([(ours[p], theirs[p], weights[p]) for p in both]).T
        difference, p = (paired_rates if name in RATES else paired_means)(new - old, weight)
        means = float(np.average(new, weights=weight)), float(np.average(old, weights=weight))
        differences[name] = Difference(len(both), *means, difference, p, p)
    spent = [fmean(result.spent for p in prompts for result in side.results[p]) for side in (group, baseline)]
    return Comparison(group.name, baseline.name, (spent[0], spent[1]), differences, tuple(skipped))


def _subject(result: Result) -> Hashable:
    """Return what pairs results: the prompt, and the name and folder of any reference image."""
    return prompt_key(result.prompt), result.reference and result.reference.parts[-2:]


def _measured_alike(figure: str, *manifests: Manifest) -> bool:
    """Whether two runs took a figure with the same judge or verifier, weights included."""
    first, second = (_instrument(figure, manifest) for manifest in manifests)
    return first[0] == second[0] and not changed_model(first[1], second[1])


def _instrument(figure: str, manifest: Manifest) -> tuple[object, dict[str, str]]:
    """Return the settings and the fingerprints of whatever measured a figure."""
    name, world, extras = figure.removeprefix("by "), manifest.resolved["world"], manifest.config["extra_verifiers"]
    if figure in JUDGED:
        settings, part = manifest.judge, "judge"
    elif figure == SCORE:
        settings, part = manifest.resolved["verifier"] or world, "verifier"
    elif name in extras:
        settings, part = manifest.resolved.get("extra_verifiers", extras)[name], f"extra_verifiers.{name}"
    else:
        settings, part = world, "prior"  # The likelihood.
    return settings, {key: value for key, value in manifest.models.items() if f"{key}.".startswith(f"{part}.")}
