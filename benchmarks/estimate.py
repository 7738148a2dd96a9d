"""A search that would take hours, added up from the measured times of its parts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.comparison import Row
from benchmarks.presets import PRIOR_ROWS, Preset, Search


@dataclass(frozen=True)
class Work:
    """The length of each prefix that is decoded and scored, and the position of each token that the prior draws."""

    images: list[int]
    tokens: list[int]


def count_work(search: Search) -> Work:
    """Count a search in which siblings differ in their last token, as the paper's do."""
    work, beams = Work([], []), search.width if search.agent == "best-of-n" else 1
    for start, end in pairwise((0, *search.schedule)):
        pool, seen = beams * search.children, min(end + search.ahead, search.schedule[-1])
        work.tokens.extend([*range(start, end)] * beams + [*range(end, seen)] * pool)
        work.images.extend([seen] * pool)
        beams = min(pool, search.width)
    return work


def estimate(search: Search, preset: Preset, parts: dict[str, Row], step_flops: Callable[[int], float]) -> Row:
    """Our flow scales with `step_flops` of each length and our prior with its tokens. The reference's flow is the same
    at any length, and its prior scales with the positions that it recomputes."""
    work, length, flows = count_work(search), preset.shapes.length, (parts["short flow"], parts["flow"])
    vae, verifier, prior = parts["vae"], parts["verifier"], parts["prior"]
    pace = sum(row.ours for row in flows) / sum(row.flops or 0 for row in flows)
    ours = search.steps * pace * sum(map(step_flops, work.images))
    ours += len(work.images) * (vae.ours / preset.decoded + verifier.ours / preset.scored)
    ours += prior.ours * len(work.tokens) / (PRIOR_ROWS * length)
    if not (vae.theirs and verifier.theirs and prior.theirs):
        return Row(str(search), ours, None)

    step = sum(row.theirs or 0 for row in flows) / (preset.flow_steps * (len(preset.short) + preset.decoded))
    theirs = len(work.images) * (search.steps * step + vae.theirs / preset.decoded + verifier.theirs / preset.scored)
    theirs += prior.theirs * sum(position + 1 for position in work.tokens) / (PRIOR_ROWS * length * (length + 1) / 2)
    return Row(str(search), ours, theirs)
