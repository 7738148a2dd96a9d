"""Curves as PNG plots."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from soto_env.reporting.series import ACCURACY, CORRELATION, GAIN, LENIENT, RATES, SCORE, Curve, measured

PLOTS = ("prefixes", ACCURACY, SCORE, "other-scores", "cross-scores")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b", "#7b8190", "#6a3d9a")
STROKES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))
AXES = {
    "spent": "budget spent, in plain samples a prompt",
    "seconds": "seconds a prompt",
    "length": "tokens in the prefix",
}


def draw_plots(scaling: Sequence[Curve], foresight: Sequence[Curve]) -> dict[str, bytes]:
    """Return the plots that the curves allow, each under its name among `PLOTS`."""
    figures = {}
    if foresight:
        figures["prefixes"] = _lines(foresight, [("length", CORRELATION), ("length", GAIN)])
    names = measured(scaling)
    others = [name for name in names if name not in (*RATES, SCORE)]
    if any(len(curve.points) > 1 for curve in scaling) or (len(scaling) > 1 and not foresight):
        one_scale = len({curve.verifier for curve in scaling}) == 1
        groups = {ACCURACY: [ACCURACY] * (ACCURACY in names), SCORE: [SCORE] * one_scale, "other-scores": others}
        for title, group in groups.items():
            if group:
                figures[title] = _lines(scaling, [(x, y) for y in group for x in ("spent", "seconds")])
    if others and len(scaling) > 1:
        figures["cross-scores"] = _heat_map(scaling, [name for name in names if name not in (SCORE, LENIENT)])
    return {name: _png(figure) for name, figure in figures.items()}


def _lines(curves: Sequence[Curve], panels: Sequence[tuple[str, str]]) -> Figure:
    """Draw panels of (x, y), two to a row, over one legend."""
    rows = len(panels) // 2
    figure = Figure(figsize=(10, 3.6 * rows + 0.25 * math.ceil(len(curves) / 2) + 0.2), layout="constrained")
    styles = _styles(curves)
    for axes, (x, y) in zip(figure.subplots(rows, 2, sharey="row", squeeze=False).flat, panels, strict=True):
        for curve, style in zip(curves, styles, strict=True):
            if points := [point for point in curve.points if y in point.means]:
                # Without a prior or a decode a search costs 0, which has no place on a log axis.
                xs = [max(point.place[x], 0.01 if x == "spent" else 1e-6) for point in points]
                means = [point.means[y] for point in points]
                values = [mean.value for mean in means]
                lows, highs = zip(*(mean.interval or (mean.value, mean.value) for mean in means), strict=True)
                axes.plot(xs, values, **style)
                axes.vlines(xs, lows, highs, color=style["color"], alpha=0.3, linewidth=3)
        _dress(axes, x, y)
    handles = [Line2D([], [], **style) for style in styles]
    labels = [_short(curve.name) for curve in curves]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False, handlelength=3.5)
    return figure


def _styles(curves: Sequence[Curve]) -> list[dict]:
    """The last label picks the colour and the others the stroke, if that tells all the curves apart."""
    labels = [tuple(curve.labels.values()) for curve in curves]
    lasts, rests = list(dict.fromkeys(x[-1:] for x in labels)), list(dict.fromkeys(x[:-1] for x in labels))
    picks = [(lasts.index(x[-1:]), rests.index(x[:-1])) for x in labels]
    if not 1 < len(lasts) <= len(COLOURS) or len(rests) > len(STROKES) or len(set(picks)) < len(picks):
        picks = [(i % len(COLOURS), i // len(COLOURS) % len(STROKES)) for i in range(len(curves))]
    return [
        {"color": COLOURS[c], "linestyle": STROKES[s][0], "marker": STROKES[s][1], "markersize": 5} for c, s in picks
    ]


def _dress(axes: Axes, x: str, y: str) -> None:
    axes.set(xscale="log", xlabel=AXES[x], ylabel=_short(y))
    low, high = axes.get_xlim()
    middle = math.sqrt(low * high)  # A narrow axis would make nearly equal costs look far apart.
    low, high = axes.set_xlim(min(low, middle / 2.5), max(high, middle * 2.5))
    ticks = LogLocator(2) if x != "seconds" else LogLocator(10, (1, 2, 5) if high / low < 300 else (1,))
    axes.xaxis.set(
        major_locator=ticks, minor_locator=NullLocator(), major_formatter=FuncFormatter(lambda v, _: f"{v:g}")
    )
    if y == ACCURACY:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(labelleft=True)
    axes.grid(color="#e6e7eb")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _heat_map(curves: Sequence[Curve], names: Sequence[str]) -> Figure:
    """Show each series at its largest budget. Verifiers differ in scale, so each column is shaded on its own."""
    lasts = [curve.points[-1].means for curve in curves]
    values = np.array([[means[name].value if name in means else np.nan for name in names] for means in lasts])
    filled = np.ma.masked_invalid(values)
    shades = (filled - filled.min(0)) / np.maximum(np.ma.ptp(filled, 0), 1e-12)
    figure = Figure(figsize=(max(10, 3 + 1.2 * len(names)), 1.2 + 0.42 * len(curves)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shades, cmap="Blues", vmin=0, vmax=1.8, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        text = "" if np.isnan(value) else f"{value:.1%}" if names[column] == ACCURACY else f"{value:.3f}"
        axes.text(column, row, text, ha="center", va="center")
    axes.set_xticks(range(len(names)), [textwrap.fill(_short(name), 14) for name in names])
    axes.set_yticks(range(len(curves)), [_short(curve.name) for curve in curves])
    axes.set_xlabel("Each series at its largest budget. Darker is higher within a column.")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 56 else f"{text[:26]}...{text[-27:]}"


def _png(figure: Figure) -> bytes:
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # A label with dollar signs is no formula.
    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The table beside the plot has every character.
        figure.savefig(png, format="png", dpi=120)
    return png.getvalue()
