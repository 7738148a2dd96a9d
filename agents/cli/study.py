"""`soto study`."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from soto_agents.cli.options import Assignments, Plugins, flag, progress_bar

if TYPE_CHECKING:
    from soto_agents.studies.study import Study


@dataclass(frozen=True)
class RunStudy:
    """Run a grid of evaluations, or resume it, and write its tables and plots."""

    study: Annotated[str, tyro.conf.Positional, flag("NAME|FILE")]
    """A YAML file, or a shipped study: sprites-tokens, -priors, -verifiers, -prefixes or -reference; the same with
    paper- for the released models; sprites-siglip; paper-prior-size."""
    limit: Annotated[int | None, flag("N")] = None
    """Take this many prompts in every run. Default: the study's."""
    device: Annotated[str | None, flag("DEVICE")] = None
    """Such as cpu or cuda:1. Default: the best one present."""
    workers: Annotated[int | None, flag("N")] = None
    """Spread each run over this many workers, as in soto eval."""
    ray: Annotated[str | None, flag("ADDRESS")] = None
    """Spread each run over a Ray cluster, as in soto eval."""
    set: Assignments = ()
    plugin: Plugins = ()
    out: Annotated[Path | None, flag("DIR")] = None
    """The folder to write to, or to resume. Default: runs/studies/NAME."""
    dry_run: Annotated[bool, tyro.conf.FlagCreatePairsOff, flag()] = False
    """Check the settings and list the runs, without running them."""
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff, flag()] = False
    """Print the result as one JSON object."""

    def run(self) -> None:
        from soto_agents.studies.config import StudyConfig
        from soto_agents.studies.study import Study
        from soto_env.settings import parse_assignments

        folder = self.out or Path("runs", "studies", Path(self.study).stem)
        study = Study(StudyConfig.load(self.study), folder, self.limit, self.device, parse_assignments(self.set))
        if self.dry_run:
            self._list(study)
        else:
            self._complete(study)

    def _list(self, study: "Study") -> None:
        planned = study.plan()
        budget = sum(cell.config.budget * cell.config.samples * count for cell, count in planned)
        if self.json:
            runs = [{"name": cell.name, "folder": cell.folder, "prompts": count} for cell, count in planned]
            print(json.dumps({"runs": runs, "budget": budget}))
            return
        for cell, count in planned:
            print(f"{cell.name}: {count} prompts")
        print(f"{len(planned)} runs, whose searches spend at most {budget:,.0f} plain samples.")

    def _complete(self, study: "Study") -> None:
        from rich.markup import escape

        from soto_env.reporting.tables import curve_records, curve_table

        progress = progress_bar()
        bar = progress.add_task("", total=None)
        with redirect_stdout(sys.stderr), ExitStack() as stack:  # Ray prints to stdout, which is for the result.

            def show(name: str, done: int, total: int) -> None:
                progress.update(bar, description=escape(name), completed=done, total=total)
                if not progress.live.is_started:  # Not before the first run, so that a refusal stands alone.
                    stack.enter_context(progress)

            tables = study.run(workers=self.workers, ray=self.ray, progress=show)
        if self.json:
            records = {name: curve_records(curves) for name, curves in tables.items()}
            print(json.dumps({"title": study.config.title, "out": str(study.folder)} | records))
        else:
            print(*(curve_table(curves).markdown() for curves in tables.values()), sep="\n")
            print(f"Wrote tables and plots to {study.folder}. For the images, pass that folder to soto report.")
