"""Run or resume a study, and write its tables and plots."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from soto_agents.layers import Layer
from soto_agents.studies.config import Cell, StudyConfig
from soto_env.errors import SotoError
from soto_env.evaluation.measurements import measure_foresight, measure_likelihoods
from soto_env.evaluation.run_folder import Run
from soto_env.evaluation.run_writer import RunWriter
from soto_env.evaluation.running import open_pool
from soto_env.evaluation.study_folder import INDEX, IndexEntry, StudyIndex, study_runs
from soto_env.files import write_whole
from soto_env.reporting.plots import PLOTS, draw_plots
from soto_env.reporting.series import Curve, foresight_curves, scaling_curves
from soto_env.reporting.tables import curve_records, curve_table, task_records, write_csv
from soto_env.worlds.registry import forget_worlds

REFERENCES = "references"

StudyProgress = Callable[[str, int, int], object]
"""Called with the name of the current run, and the numbers of finished searches and of all searches in the study."""


@dataclass(frozen=True)
class Study:
    """A study in its folder. `limit`, `device` and any other `settings` replace those of every run."""

    config: StudyConfig
    folder: Path
    limit: int | None = None
    device: str | None = None
    settings: Layer = field(default_factory=dict)

    def plan(self) -> list[tuple[Cell, int]]:
        """Check every run's settings, writing nothing. Return the runs and their task counts."""
        self.config.check_overrides(self.settings)
        if references := self.config.reference_config(self._flags):
            # The reference images may not exist yet, and their prompts stand in for them.
            cells = self.config.cells(self._overrides | references.model_dump(include={"prompts", "limit"}))
            return [(cell, _check(cell)) for cell in cells]
        return [(cell, _check(cell, self.folder)) for cell in self.config.cells(self._overrides)]

    def run(
        self, *, workers: int | None = None, ray: str | None = None, progress: StudyProgress | None = None
    ) -> dict[str, list[Curve]]:
        """Do what the folder lacks, write the tables and plots, and return the curves of each table."""
        report = progress or (lambda name, done, total: None)
        self._check_folder()
        planned = self.plan()
        if references := self.config.reference_config(self._flags):
            if not (self.folder / INDEX).exists():
                self._write_index([])
            prompts = _as_prompt_file(references.run(self.folder / REFERENCES, workers=workers, ray=ray))
            cells = self.config.cells(self._overrides | {"prompts": str(prompts), "limit": None})
            planned = [(cell, _check(cell, self.folder)) for cell in cells]
        self._write_index([cell for cell, _ in planned])

        total, done = sum(count * cell.config.samples for cell, count in planned), dict[str, int]()

        def advance(cell: Cell, finished: int, _: int) -> None:
            done[cell.folder] = finished
            report(cell.name, sum(done.values()), total)

        by_world = defaultdict(list)  # One world is in memory at a time.
        for cell, _ in planned:
            by_world[cell.config.world, cell.config.device].append(cell)
        for place, ((_, device), cells) in enumerate(by_world.items()):
            if place:
                forget_worlds()
            with open_pool(device, workers, ray) as pool:
                for cell in cells:
                    cell.config.plan().run_on(pool, self.folder / cell.folder, partial(advance, cell))
                    if workers is None and ray is None:
                        self._measure(cell)
            del pool  # It holds the world's models.
            for cell in cells:  # Measuring loads the models here, and so waits until any workers have gone.
                self._measure(cell)
        return write_results(self.folder)

    @property
    def _overrides(self) -> Layer:
        return self.settings | self._flags

    @property
    def _flags(self) -> Layer:
        """The overrides that also hold for the run of the references."""
        return {name: value for name, value in (("limit", self.limit), ("device", self.device)) if value is not None}

    def _check_folder(self) -> None:
        if (self.folder / INDEX).exists():
            if (title := StudyIndex.read(self.folder / INDEX).title) != self.config.title:
                raise SotoError(f"{self.folder} holds the study {title!r:.80}. Choose another folder.")
        elif self.folder.exists() and any(not path.name.startswith(".") for path in self.folder.iterdir()):
            raise SotoError(f"{self.folder} is neither empty nor a study. Choose another folder.")

    def _write_index(self, cells: Sequence[Cell]) -> None:
        entries = tuple(IndexEntry(labels=cell.labels, folder=cell.folder) for cell in cells)
        self.folder.mkdir(parents=True, exist_ok=True)
        StudyIndex(title=self.config.title, description=self.config.description, runs=entries).write(
            self.folder / INDEX
        )

    def _measure(self, cell: Cell) -> None:
        """Take the measurements that a finished run lacks."""
        run, config = Run.open(self.folder / cell.folder), cell.config
        if self.config.score_likelihood:
            measure_likelihoods(run, config.world, config.device)
        if self.config.prefix_lengths:
            measure_foresight(run, config.world, config.device, sorted(set(self.config.prefix_lengths)))


def write_results(folder: Path) -> dict[str, list[Curve]]:
    """Write a study's tables and plots from its runs, and return the curves of each table."""
    runs = study_runs(folder)
    scaling, foresight = scaling_curves(runs), foresight_curves(runs)
    tables = {name: curves for name, curves in (("prefixes", foresight), ("table", scaling)) if curves}
    for name, curves in tables.items():
        (folder / f"{name}.md").write_text(curve_table(curves).markdown(), encoding="utf-8")
        write_csv(folder / f"{name}.csv", curve_records(curves))
    write_csv(folder / "tasks.csv", list(task_records(runs)))
    plots = folder / "plots"
    plots.mkdir(exist_ok=True)
    drawn = draw_plots(scaling, foresight)
    for name in PLOTS:
        if name in drawn:
            (plots / f"{name}.png").write_bytes(drawn[name])
        else:
            (plots / f"{name}.png").unlink(missing_ok=True)  # An earlier grid may have had it.
    return tables


def _check(cell: Cell, folder: Path | None = None) -> int:
    """Check a run's settings, also against what the study's `folder` holds, and return its number of tasks."""
    try:
        plan = cell.config.plan()
    except SotoError as error:
        raise SotoError(f"In {cell.name!r}: {error}") from error
    if folder is not None:
        with RunWriter(folder / cell.folder, plan.manifest):
            pass
    return len(plan.tasks)


def _as_prompt_file(run: Run) -> Path:
    """Write a prompt file in which each of a run's prompts has its answer as the reference image."""
    entries = ({"prompt": r.prompt, "reference": r.image} | (r.record or {}) for r in run.results())
    path = run.folder / "prompts.jsonl"
    write_whole(path, [json.dumps(entry).encode() + b"\n" for entry in entries])
    return path
