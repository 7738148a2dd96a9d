"""Curves and runs as tables: for reading, as Markdown, and for spreadsheets."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from soto_env.evaluation.study_folder import LabelledRun
from soto_env.reporting.series import ACCURACY, Curve, Mean, measured, task_figures


@dataclass(frozen=True)
class Table:
    """Cells of text, of which the first column names the series."""

    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            escaped = (re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
            return f"| {' | '.join(escaped)} |\n"

        return line(self.header) + "|---" + "|--:" * (len(self.header) - 1) + "|\n" + "".join(map(line, self.rows))


def curve_table(curves: Sequence[Curve]) -> Table:
    """Return a row for each point, with intervals in brackets."""
    names = measured(curves)
    rows = [
        [curve.name, *map(_number, point.place.values()), *(_mean(name, point.means.get(name)) for name in names)]
        for curve in curves
        for point in curve.points
    ]
    return Table(["series", *curves[0].points[0].place, *names], rows)


def curve_records(curves: Sequence[Curve]) -> list[dict[str, object]]:
    """Return each point at full precision."""
    records = []
    for curve in curves:
        for point in curve.points:
            figures: dict[str, object] = dict(point.place)
            for name, mean in point.means.items():
                figures |= {name: mean.value, f"{name} low": mean.low, f"{name} high": mean.high}
            records.append(_beside(curve.labels, figures))
    return records


def task_records(runs: Sequence[LabelledRun]) -> Iterator[dict[str, object]]:
    """Yield each task of each run."""
    for run in runs:
        figures = task_figures(run)
        for result in run.results:
            facts = result.model_dump(include={"index", "prompt", "tag", "reason", "spent", "seconds"})
            yield _beside(run.labels, {"budget": run.budget, "seed": run.seed} | facts | figures[result.index])


def write_csv(path: Path, records: Sequence[Mapping[str, object]]) -> None:
    """Write records so that a spreadsheet takes no text for a formula, number or date, nor guesses the encoding."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(record.get(column)) for column in columns] for record in records)


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell and not cell[0].isalpha() else cell


def _beside(labels: Mapping[str, object], figures: Mapping[str, object]) -> dict[str, object]:
    return {f"{name} label" if name in figures else name: label for name, label in labels.items()} | dict(figures)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _mean(name: str, mean: Mean | None) -> str:
    if mean is None:
        return ""
    if name == ACCURACY:
        return f"{mean.value:.1%} ({100 * mean.low:.0f} to {100 * mean.high:.0f})"
    return f"{mean.value:.3f} ({mean.low:.3f} to {mean.high:.3f})"
