"""Curves and runs as tables: for reading, as Markdown, and for spreadsheets."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from soto_env.evaluation.intervals import Estimate
from soto_env.evaluation.study_folder import LabelledRun, Labels, label_columns
from soto_env.files import replacing
from soto_env.reporting.comparison import Comparison, Difference
from soto_env.reporting.series import RATES, Curve, measured, task_figures

COMPARISON_NOTE = "Differences are paired by prompt, with 95% intervals. Those in accuracy are in percentage points."


@dataclass(frozen=True)
class Table:
    """Cells of text. The first `names` columns say what a row is about, and the others hold figures."""

    header: list[str]
    rows: list[list[str]]
    names: int = 1

    def text(self) -> str:
        """Align the cells for a terminal, which a user's text must not steer."""
        rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'<' if place < self.names else '>'}{width}" for place, width in enumerate(widths)]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

    def markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            escaped = (re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
            return f"| {' | '.join(escaped)} |\n"

        rule = "|---" * self.names + "|--:" * (len(self.header) - self.names) + "|\n"
        return line(self.header) + rule + "".join(map(line, self.rows))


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
                figures |= _with_bounds(name, mean)
            records.append(_beside(curve.labels, figures))
    return records


def task_records(runs: Sequence[LabelledRun]) -> Iterator[dict[str, object]]:
    """Yield each task of each run."""
    for run in runs:
        for result, figures in task_figures(run):
            facts = result.model_dump(include={"index", "sample", "prompt", "tag", "reason", "spent", "seconds"})
            yield _beside(run.labels, {"budget": run.budget, "seed": run.seed} | facts | figures)


def comparison_table(comparisons: Sequence[Comparison]) -> Table:
    """Return a row for each figure of each comparison."""
    adjusted = len(comparisons) > 1
    header = ["run", "against", "figure", "prompts", "run's", "baseline's", "difference", "p", *["Holm p"] * adjusted]
    rows = []
    for comparison in comparisons:
        cells = [[name, *_difference(name, difference)] for name, difference in comparison.differences.items()]
        cells.append(["spent", "", *map(_number, comparison.spent), "", "", ""])
        for place, row in enumerate(cells):
            names = ["", ""] if place else [comparison.name, comparison.baseline]
            rows.append([*names, *row][: len(header)])
    return Table(header, rows, names=3)


def comparison_records(comparisons: Sequence[Comparison]) -> list[dict[str, object]]:
    """Return each figure of each comparison at full precision."""
    return [
        {"run": c.name, "baseline": c.baseline, "figure": name, "prompts": d.prompts}
        | {"value": d.value, "baseline value": d.baseline_value, **_with_bounds("difference", d.difference)}
        | {"p": d.p, "Holm p": d.p_holm, "spent": c.spent[0], "baseline spent": c.spent[1]}
        for c in comparisons
        for name, d in c.differences.items()
    ]


def skipped_notes(comparisons: Sequence[Comparison]) -> list[str]:
    """Say which figures were not compared."""
    names = dict.fromkeys(name for comparison in comparisons for name in comparison.skipped)
    return [f"{name!r} is left out where two runs measured it with different models or settings." for name in names]


def write_csv(path: Path, records: Sequence[Mapping[str, object]]) -> None:
    """Write records so that a spreadsheet takes no text for a formula, number or date, nor guesses the encoding."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(record.get(column)) for column in columns] for record in records)


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell and not cell[0].isalpha() else cell


def _beside(labels: Labels, figures: Mapping[str, object]) -> dict[str, object]:
    return {**label_columns(labels, figures), **figures}


def _with_bounds(name: str, mean: Estimate) -> dict[str, object]:
    low, high = mean.interval or (None, None)
    return {name: mean.value, f"{name} low": low, f"{name} high": high}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _mean(name: str, mean: Estimate | None, sign: str = "") -> str:
    if mean is None:
        return ""
    scale, digits, unit = (100, 1, "" if sign else "%") if name in RATES else (1, 3, "")
    value, *bounds = (f"{scale * x:{sign}.{digits}f}" for x in (mean.value, *(mean.interval or ())))
    return value + unit + (f" ({bounds[0]} to {bounds[1]})" if bounds else "")


def _difference(name: str, found: Difference) -> list[str]:
    values = (_mean(name, Estimate(value, None)) for value in (found.value, found.baseline_value))
    p_values = ("<0.0001" if p < 1e-4 else f"{p:.4f}" for p in (found.p, found.p_holm))
    return [str(found.prompts), *values, _mean(name, found.difference, "+"), *p_values]
