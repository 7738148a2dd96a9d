"""Pictures whose content is known, for checking models without a data set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.functional import interpolate, pad

from soto_env.errors import SotoError
from soto_env.prompts.sets import load_tasks
from soto_env.search import Simulator
from soto_env.search.decoding import to_pixels
from soto_env.tasks import Clause, Record, Task

SIDES = {"circle": 64, "square": 4, "triangle": 3}
SHAPES = ("red circle", "blue square", "green triangle", "black square", "yellow circle", "purple triangle")
OBJECTS = ("red car", "blue bird", "green chair", "black cat", "yellow bus", "purple umbrella")
COPIES = 2
SIZE = 256


@dataclass(frozen=True)
class Pictures:
    """Images [B, 3, H, W] that show their tasks. The prompts take turns, so neighbours always differ."""

    name: str
    images: Tensor
    tasks: Sequence[Task]

    def others(self) -> list[Tensor]:
        """Return up to three ways to pair each row with one of another prompt, as indices [B]."""
        rows = torch.arange(len(self.tasks), device=self.images.device)
        return [rows.roll(shift) for shift in range(1, min(len(rows) // COPIES, 4))]

    def with_references(self, folder: Path) -> Self:
        """Give each task a smaller copy of its picture as its reference, stored in `folder`."""
        margin = max(self.images.shape[-1] // 16, 1)
        smaller = resize(pad(self.images, (margin,) * 4, mode="replicate"), self.images.shape[-2:])
        paths = [folder / f"{self.name}-{row}.png" for row in range(len(smaller))]
        for pixels, path in zip(to_pixels(smaller).cpu().numpy(), paths, strict=True):
            Image.fromarray(pixels).save(path)
        return replace(self, tasks=[replace(t, reference=path) for t, path in zip(self.tasks, paths, strict=True)])


def draw_shapes(device: torch.device) -> Pictures:
    """Draw coloured shapes on white."""
    images = []
    for copy in range(COPIES):
        for colour, shape in map(str.split, SHAPES):
            image = Image.new("RGB", (SIZE, SIZE), "white")
            ImageDraw.Draw(image).regular_polygon((SIZE / 2, SIZE / 2, 100 - 20 * copy), SIDES[shape], fill=colour)
            images.append(np.array(image))
    tasks = [_task("a", phrase) for phrase in SHAPES] * COPIES
    return Pictures("shapes", torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2) / 255, tasks)


def sample_pictures(simulator: Simulator) -> Pictures:
    """Generate simple objects without search, or the world's first prompts if it cannot draw those."""
    tasks = [_task("a photo of a", phrase) for phrase in OBJECTS]
    if not can_draw(simulator, tasks):
        tasks = list(load_tasks(simulator.world.config.prompts)[: len(OBJECTS)])
    state = simulator.start(tasks * COPIES, range(len(tasks) * COPIES))
    for _ in simulator.schedule:
        state = simulator.advance(state, [0] * len(state))
    prefixes = state.tokens[:, : simulator.schedule[-1]].tolist()
    return Pictures("samples", simulator.draw(state.tasks, state.seeds.tolist(), prefixes), state.tasks)


def can_draw(simulator: Simulator, tasks: Sequence[Task]) -> bool:
    try:
        for task in tasks:
            simulator.world.prepare(task)
    except SotoError:
        return False
    return True


def contact_sheet(rows: Iterable[Tensor]) -> Image.Image:
    """Lay out batches of images, one below another."""
    strips = [np.hstack(list(to_pixels(resize(row, (SIZE, SIZE))).cpu().numpy())) for row in rows]
    sheet = Image.new("RGB", (max(strip.shape[1] for strip in strips), SIZE * len(strips)))
    for index, strip in enumerate(strips):
        sheet.paste(Image.fromarray(strip), (0, SIZE * index))
    return sheet


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    return interpolate(images, tuple(size), mode="bilinear", antialias=True)


def _task(opening: str, phrase: str) -> Task:
    colour, name = phrase.split()
    return Task(f"{opening} {phrase}", Record("colors", (Clause(name, color=colour),)))
