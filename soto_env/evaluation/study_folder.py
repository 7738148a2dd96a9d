"""The folder that a study writes, and runs gathered from any folders under labels that tell them apart.

study.json                  `StudyIndex`: the runs of the grid, with their labels.
runs/SERIES/BUDGET-SEED/    A run's folder, with the study's own measurements beside its results.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from soto_env.errors import SotoError
from soto_env.evaluation.run_folder import MANIFEST, Result, Run
from soto_env.files import user_path, write_whole
from soto_env.settings import Settings

if TYPE_CHECKING:
    import pandas

INDEX = "study.json"

Label = str | int | float
Labels = dict[str, Label]


class Stored(Settings):
    """The contents of a JSON file."""

    format_version: int = Field(default=1, ge=1, le=1)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(json.loads(path.read_bytes()))
        except ValueError as error:
            raise SotoError(f"Cannot read {path}: {error}") from error

    def write(self, path: Path) -> None:
        """Write the file whole or not at all."""
        write_whole(path, [self.model_dump_json(indent=1).encode(), b"\n"])


class IndexEntry(Settings):
    labels: Labels
    folder: Annotated[str, Field(pattern=r"^runs/\w[\w.-]*/\w[\w.-]*$")]  # A study from elsewhere names no other place.


class StudyIndex(Stored):
    title: str
    description: str
    runs: tuple[IndexEntry, ...]


@dataclass(frozen=True)
class LabelledRun:
    """A run with its finished tasks. Runs of equal `labels` form a series, and differ only in budget and seed."""

    labels: Labels
    run: Run

    @cached_property
    def results(self) -> list[Result]:
        return sorted(self.run.results(), key=lambda result: result.key)

    @property
    def series(self) -> str:
        return series_name(self.labels)

    @property
    def budget(self) -> float:
        return self.run.manifest.config["budget"]

    @property
    def seed(self) -> int:
        return self.run.manifest.config["seed"]


def series_name(labels: Labels) -> str:
    """Join labels. A number means nothing without its setting's name."""
    parts = (value if isinstance(value, str) else f"{name} {value}" for name, value in labels.items())
    return ", ".join(parts) or "all runs"


def to_label(value: Any) -> Label:
    """Return a setting's value as a label."""
    if value is None:
        return "default"
    return value if type(value) in (str, int, float) else json.dumps(value, default=str)


def study_runs(folder: Path) -> list[LabelledRun]:
    """Return the runs of a study that have begun."""
    entries = StudyIndex.read(folder / INDEX).runs
    return [
        LabelledRun(e.labels, Run.open(folder / e.folder)) for e in entries if (folder / e.folder / MANIFEST).exists()
    ]


def gather_runs(folders: Sequence[Path]) -> list[LabelledRun]:
    """Return the runs with finished tasks in some folders: of runs, of studies, or above those."""
    found: dict[Path, Path] = {}
    for folder in folders:
        below = list(_runs_and_studies(folder))
        if not below:
            raise SotoError(f"{folder} holds no run or study." if folder.is_dir() else f"{folder} is not a folder.")
        found |= {path.resolve(): path for path in below}
    runs = [Run.open(path) for path in found.values() if not (path / INDEX).exists()]
    gathered = _label_runs([run for run in runs if any(run.results())])  # An empty one must not lengthen labels.
    for study in (path for path in found.values() if (path / INDEX).exists()):
        which: Labels = {"study": str(study)} if len(found) > 1 else {}
        gathered += [LabelledRun(which | run.labels, run.run) for run in study_runs(study)]
    if not (gathered := [run for run in gathered if run.results]):
        raise SotoError(f"No task has finished yet in {', '.join(map(str, folders))}.")
    return gathered


def to_pandas(*folders: str | Path) -> "pandas.DataFrame":
    """Return the rows of `Run.to_pandas` for every run in some folders: of runs, of studies, or above those.

    The first columns tell the runs apart: `series`, a column for each of its labels, `budget`, `run_seed` and `run`.
    """
    import pandas

    frames = []
    for run in gather_runs([user_path(folder) for folder in folders]):
        results = run.run.to_pandas()
        place = {"series": run.series, "budget": run.budget, "run_seed": run.seed, "run": str(run.run.folder)}
        labels = label_columns(run.labels, [*place, *results])
        frames.append(pandas.DataFrame({"series": run.series} | labels | place, index=results.index).join(results))
    return pandas.concat(frames, ignore_index=True)


def label_columns(labels: Labels, taken: Collection[str]) -> Labels:
    """Return labels under names that differ from a table's other columns."""
    return {f"{name} label" if name in taken else name: label for name, label in labels.items()}


def _runs_and_studies(folder: Path) -> Iterator[Path]:
    if (folder / INDEX).is_file() or (folder / MANIFEST).is_file():
        yield folder
    elif folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not child.is_symlink():  # A link may lead in a circle.
                yield from _runs_and_studies(child)


def _label_runs(runs: Sequence[Run]) -> list[LabelledRun]:
    """Label runs by their agent and the settings in which they differ, and by their folder if those are not enough."""
    configs = [_flatten(run.manifest.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key not in ("budget", "seed", "device"))
    differing = [key for key in keys if key == "agent" or any(c.get(key) != configs[0].get(key) for c in configs)]
    labelled = [
        LabelledRun({key: to_label(config[key]) for key in differing if config.get(key) is not None}, run)
        for config, run in zip(configs, runs, strict=True)
    ]
    # Runs are only pooled if they ask the same of the same models, each under a seed of its own.
    series = by_series(labelled)
    for runs_of_series in series:
        manifests = [r.run.manifest for r in runs_of_series]
        asked = {json.dumps([m.resolved, m.tasks_sha256, m.judge]) for m in manifests}
        weights = {item for m in manifests for item in m.models.items()}
        repeats = len({(r.budget, r.seed) for r in runs_of_series}) < len(runs_of_series)
        if len(asked) > 1 or len(weights) > len(dict(weights)) or repeats:
            runs_of_series[:] = [LabelledRun(r.labels | {"folder": str(r.run.folder)}, r.run) for r in runs_of_series]
    return [run for runs_of_series in series for run in runs_of_series]


def by_series(runs: Sequence[LabelledRun]) -> list[list[LabelledRun]]:
    """Group runs by their labels, in order of first appearance, and each group by budget and then seed."""
    groups: dict[tuple, list[LabelledRun]] = {}
    for run in runs:
        groups.setdefault(tuple(run.labels.items()), []).append(run)
    return [sorted(group, key=lambda run: (run.budget, run.seed)) for group in groups.values()]


def by_budget(series: Sequence[LabelledRun]) -> list[list[LabelledRun]]:
    """Split a series into the runs of each budget."""
    return [list(seeds) for _, seeds in groupby(series, lambda run: run.budget)]


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in config.items() if key not in ("settings", "env", "extra_verifiers")}
    return flat | {f"{group}.{key}": value for group in ("settings", "env") for key, value in config[group].items()}
