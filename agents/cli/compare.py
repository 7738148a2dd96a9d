"""`soto compare`."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from soto_agents.cli.options import flag
from soto_env.errors import SotoError, suggest

if TYPE_CHECKING:
    from soto_env.reporting.comparison import Group


@dataclass(frozen=True)
class Compare:
    """Compare runs prompt by prompt: differences in accuracy and score, with 95% intervals and p-values."""

    runs: Annotated[tuple[Path, ...], tyro.conf.Positional, flag("RUN [RUN ...]")]
    """Folders of runs, each compared with the first. Or studies and folders above runs, whose series are compared
    with the first at each budget."""
    baseline: Annotated[str | None, flag("NAME")] = None
    """The run or series to compare the others with. Default: the first."""
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff, flag()] = False
    """Print the result as one JSON object."""

    def run(self) -> None:
        from soto_env.reporting.comparison import compare
        from soto_env.reporting.tables import COMPARISON_NOTE, comparison_records, comparison_table, skipped_notes

        if not (pairs := self._pairs()):
            raise SotoError("There is nothing to compare. Name two runs, or a study with two series at one budget.")
        comparisons = compare(pairs)
        if not any(comparison.differences for comparison in comparisons):
            raise SotoError("These runs have neither a judge nor a verifier in common, so no figure can be compared.")
        for run in {id(run): run for pair in pairs for group in pair for run in group.runs}.values():
            if (done := len(run.results)) < (total := run.run.manifest.tasks):
                print(f"{run.run.folder} is unfinished: it has {done} of {total} results.", file=sys.stderr)
        for note in skipped_notes(comparisons):
            print(note, file=sys.stderr)
        if self.json:
            print(json.dumps({"comparisons": comparison_records(comparisons)}))
        else:
            print(comparison_table(comparisons).text(), COMPARISON_NOTE, sep="\n")

    def _pairs(self) -> list[tuple["Group", "Group"]]:
        from soto_env.evaluation.run_folder import MANIFEST
        from soto_env.evaluation.study_folder import gather_runs
        from soto_env.reporting.comparison import Group, pair_series, shared

        if not self.runs:
            return []
        if not all((folder / MANIFEST).is_file() for folder in self.runs):
            runs = gather_runs(self.runs)
            first = self._choose([run.series for run in runs], self.baseline)
            return pair_series(sorted(runs, key=lambda run: run.series != first))
        groups = {str(folder): Group(str(folder), gather_runs([folder])) for folder in self.runs}
        baseline = groups.pop(self._choose(list(groups), self.baseline and str(Path(self.baseline))))
        for group in groups.values():
            if not shared(group, baseline):
                raise SotoError(f"{group.name} and {baseline.name} have no prompt in common.")
        return [(group, baseline) for group in groups.values()]

    @staticmethod
    def _choose(names: list[str], wanted: str | None) -> str:
        if wanted is not None and wanted not in names:
            raise SotoError(f"No run or series is named {wanted!r:.80}. Nearest: {suggest(wanted, set(names))}.")
        return wanted or names[0]
