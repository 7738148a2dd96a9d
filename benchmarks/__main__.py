"""Prints the tables of docs/performance.md, as Markdown."""

import platform
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
import tyro

from benchmarks import reference
from benchmarks.clock import Clock
from benchmarks.comparison import Comparison, Row
from benchmarks.estimate import estimate
from benchmarks.interfaces import Interfaces
from benchmarks.ours import Ours, quality
from benchmarks.presets import PAPER, PRESETS, Preset
from benchmarks.weights import write_weights
from soto_env import SotoError
from soto_env.worlds.registry import pick_device

Table = Literal["interfaces", "parts", "searches"]
COLUMNS = ("Work", "Ours, s", "Reference, s", "Ratio")


@dataclass(frozen=True)
class Benchmarks:
    """Time this package, beside the paper's code if that can be imported. Exits 1 if float32 outputs disagree.

    Attributes:
        tables: What to measure.
        preset: The sizes; by default `full` on a GPU and `cpu` otherwise.
        device: By default the best one present.
        threads: CPU threads for each side. One thread is timed by the process's CPU clock, all else by the wall.
        reference_python: An interpreter that can import the paper's code.
        weights: A folder that keeps the random weights for later runs.
    """

    tables: tuple[Table, ...] = ("interfaces", "parts", "searches")
    preset: Literal["full", "cpu", "tiny"] | None = None
    device: str | None = None
    threads: int = 1
    reference_python: str = sys.executable
    weights: Path | None = None

    def run(self) -> int:
        if self.threads < 1:
            raise SotoError(f"--threads must be 1 or more, got {self.threads}.")
        clock = Clock(str(pick_device(self.device)), self.threads)
        missing = reference.missing_packages(self.reference_python)
        name = self.preset or ("cpu" if clock.device == "cpu" else "full")
        torch.set_num_threads(self.threads)
        hardware = platform.machine() if clock.device == "cpu" else torch.cuda.get_device_name(clock.device)
        timer = "CPU clock" if clock.counts_cpu else "wall clock"
        print(f"{clock.device} ({hardware}), threads: {self.threads}, {timer}, torch {torch.__version__}")
        if "interfaces" in self.tables:
            _print(("`sprites`", "Measured"), Interfaces("sprites", clock, 1 / 256 if name == "tiny" else 1).lines())
        if not {"parts", "searches"} & set(self.tables):
            return 0

        with ExitStack() as stack:
            folder = (self.weights or Path(stack.enter_context(TemporaryDirectory()))).resolve() / name
            write_weights(PRESETS[name].shapes, folder)
            ours, theirs = Ours(folder, clock.device), None
            if missing:
                print(f"\nNo reference: {self.reference_python} finds no {', '.join(missing)}. See --reference-python.")
            else:
                theirs = stack.enter_context(reference.connect(self.reference_python, folder, clock))
            rows = self._compare(PRESETS[name], Comparison(PRESETS[name], ours, theirs, clock))
        if clock.device != "cpu":
            print(f"\nOur peak memory on the device: {torch.cuda.max_memory_allocated(clock.device) / 1e9:.1f} GB")
        return int(ours.world.dtype == torch.float32 and not all(row.agrees for row in rows))

    def _compare(self, preset: Preset, comparison: Comparison) -> list[Row]:
        model, dtype = comparison.ours.tokenizer, comparison.ours.world.dtype
        rows: list[Row] = []
        comparison.warm_up()
        rate = comparison.clock.matmul_rate(dtype)
        print(f"\n{preset.title}, in {dtype}. A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s.")
        if "parts" in self.tables:
            parts = comparison.parts()
            rows += parts.values()
            shares = [f"{row.flops / row.ours / rate:.0%}" if row.flops else "" for row in rows]
            cells = [(*_times(row), _agreement(row), share) for row, share in zip(rows, shares, strict=True)]
            _print((*COLUMNS, "Largest difference", "Our share of the matmul rate"), cells)
            if preset.searches != PAPER and preset.shapes.length == PAPER[0].schedule[-1]:
                estimates = [
                    estimate(search, preset, parts, lambda n: model.flops(n, quality(1)) - model.codec.decode_flops)
                    for search in PAPER
                ]
                _print(("Estimated from the parts", *COLUMNS[1:]), map(_times, estimates))
        if "searches" in self.tables:
            searches = [comparison.search(search) for search in preset.searches]
            rows += searches
            _print((*COLUMNS, "Largest difference"), [(*_times(row), _agreement(row)) for row in searches])
        return rows


def _times(row: Row) -> tuple[str, ...]:
    def seconds(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    others = ("", "") if row.theirs is None else (seconds(row.theirs), f"{row.theirs / row.ours:.2f}x")
    return row.work, seconds(row.ours), *others


def _agreement(row: Row) -> str:
    gaps = [f"{gap:.0%} of tokens" if name == "tokens" else f"{name} {gap:.0e}" for name, gap in row.differences]
    return ", ".join(gaps) + ("" if row.agrees else " (beyond float32's tolerance)")


def _print(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main(args: Sequence[str] | None = None) -> int:
    try:
        return tyro.cli(Benchmarks, args=args, prog="python -m benchmarks").run()
    except (SotoError, OSError) as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
