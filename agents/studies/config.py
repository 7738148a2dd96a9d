"""A study's YAML file, and the runs that its grid stands for."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt

from soto_agents.layers import Layer, combine
from soto_agents.run_config import EvalConfig
from soto_env.errors import SotoError
from soto_env.evaluation.study_folder import Label, Labels, series_name, to_label
from soto_env.settings import Settings, find_config, read_yaml

MAX_RUNS = 10_000
WITHIN_SERIES = ("budget", "seed")


@dataclass(frozen=True)
class Cell:
    """One run of a study."""

    labels: Labels
    config: EvalConfig

    @property
    def name(self) -> str:
        return f"{series_name(self.labels)}, budget {self.config.budget:g}, seed {self.config.seed}"

    @property
    def folder(self) -> str:
        """A path within the study's folder. It stays the same when values are added to the grid."""
        words = "-".join(re.findall(r"[a-z0-9]+", series_name(self.labels).lower()))[:60].strip("-")
        digest = hashlib.sha256(json.dumps(self.labels, sort_keys=True).encode()).hexdigest()[:8]
        return f"runs/{words or 'series'}-{digest}/budget-{self.config.budget:.15g}-seed-{self.config.seed}"


class StudyConfig(Settings):
    """A study.

    Attributes:
        base: The settings of `EvalConfig` that all runs share. Here and in a variant, `config` names a `--config` file.
        grid: The axes, whose every combination is run. An axis is a setting with a list of values, or any name with
            a mapping from labels to variants, each a set of settings. A variant may list budgets of its own.
        references: The settings of a run whose prompts and images become the study's prompts and reference images.
        score_likelihood: Also score every answer with the `likelihood` verifier.
        prefix_lengths: Measure how well the scores of prefixes this long predict those of best-of-N's samples.
    """

    title: str
    description: str = ""
    base: Layer = {}  # noqa: RUF012 (pydantic copies defaults)
    grid: dict[str, Any] = {}  # noqa: RUF012
    references: Layer | None = None
    score_likelihood: bool = False
    prefix_lengths: tuple[PositiveInt, ...] = ()

    @classmethod
    def load(cls, name: str | Path) -> Self:
        """Read a shipped study or a YAML file."""
        path = find_config("studies", name)
        return cls.parse({"title": path.stem} | read_yaml(path))

    def reference_config(self, overrides: Layer) -> EvalConfig | None:
        """Return the run that draws the reference images, if there is one."""
        if self.references is None:
            return None
        try:
            return EvalConfig.parse(combine(self.references, overrides))
        except SotoError as error:
            raise SotoError(f"In 'references': {error}") from error

    def check_overrides(self, overrides: Layer) -> None:
        """Refuse to override what an axis varies, since the runs would no longer be what their labels say."""
        fixed = set(_leaves(overrides)) - {f"{name}." for name in WITHIN_SERIES}
        for name, values in self.grid.items():
            varied = (path for variant in _variants(name, values).values() for path in _leaves(variant))
            for path, other in itertools.product(varied, fixed):
                if path.startswith(other) or other.startswith(path):
                    raise SotoError(f"The axis {name!r} varies {path[:-1]!r}. To change that, edit the study's file.")

    def cells(self, overrides: Layer) -> list[Cell]:
        """Return the runs. `overrides` beat the variants, which beat the lists, which beat `base`."""
        axes = {name: _variants(name, values) for name, values in self.grid.items()}
        if (size := math.prod(map(len, axes.values()))) > MAX_RUNS:
            raise SotoError(f"The grid has {size:,} runs; the limit is {MAX_RUNS:,}.")
        order = sorted(axes, key=lambda name: isinstance(self.grid[name], Mapping))
        cells: dict[str, Cell] = {}
        for picks in itertools.product(*axes.values()):
            chosen = dict(zip(axes, picks, strict=True))
            labels = {name: label for name, label in chosen.items() if name not in WITHIN_SERIES}
            try:
                configs = _each_budget(combine(self.base, *(axes[name][chosen[name]] for name in order), overrides))
            except SotoError as error:
                raise SotoError(f"In {series_name(labels)!r}: {error}") from error
            # A variant with budgets of its own gives the same runs at each budget of the grid.
            cells |= {cell.folder: cell for cell in (Cell(labels, config) for config in configs)}
        if self.prefix_lengths and any(c.config.agent != "best-of-n" or c.config.budget < 3 for c in cells.values()):
            raise SotoError("prefix_lengths needs independent samples: the agent best-of-n, and a budget from 3.")
        return list(cells.values())


def _variants(name: str, values: Any) -> dict[Label, Layer]:
    if isinstance(values, list) and values:
        return {to_label(value): {name: value} for value in values}
    if name in WITHIN_SERIES:
        raise SotoError(f"The axis {name!r} must be a list of numbers, got {values!r:.80}.")
    if isinstance(values, Mapping) and values and all(isinstance(v, Mapping | None) for v in values.values()):
        return {to_label(label): dict(variant or {}) for label, variant in values.items()}
    raise SotoError(f"The axis {name!r} must be a list of values, or labels with their settings; got {values!r:.80}.")


def _leaves(layer: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each setting in a layer, with a final dot."""
    for key, value in layer.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [f"{prefix}{key}."]


def _each_budget(settings: Layer) -> list[EvalConfig]:
    budgets = settings.get("budget")
    if isinstance(budgets, list) and budgets:
        return [EvalConfig.parse(settings | {"budget": budget}) for budget in budgets]
    return [EvalConfig.parse(settings)]
