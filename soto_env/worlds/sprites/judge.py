"""The miniature's judge: a subspace classifier on each cell, then GenEval's rules and a ban on extra objects."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from soto_env.errors import SotoError, suggest
from soto_env.geneval import Detection, evaluate
from soto_env.protocols import Verdict
from soto_env.tasks import Record, Task
from soto_env.verifiers.inputs import takes_images
from soto_env.worlds.sprites.codec import CELL_PIXELS, scene_cells
from soto_env.worlds.sprites.grammar import cell_box, parse
from soto_env.worlds.sprites.vocabulary import CELL_SIZE, CLASSES, COLORS

RANK = 6  # A sprite's channels mix its outline, shadows, highlights and three natural colours.
MIN_FIT = 0.9  # The share of a cell's variance that its class must explain.
MAX_RIVALRY = 0.5  # What the best class leaves unexplained, against the second best.
MIN_CONTRAST = 0.4  # A cell's variance against its prototype's. Below this, an object is a ghost.
MAX_EMPTY_VARIANCE = 0.005  # Per pixel. The faintest sprite has twice this, and an empty cell a twentieth.


class SpriteJudge(nn.Module):
    """Finds an object only where one class explains nearly all of a cell, so blends and smears match no noun.

    It is fitted in closed form to clean sprites, and never sees the verifier, the codec or a decoder.

    Attributes:
        bases: [class, RANK, pixel], orthonormal and of mean zero.
        prototypes: [class, background, colour or natural, 3, 1 + RANK]: the coordinates of each clean sprite.
    """

    label = "the world's own, which also fails extra objects"
    bases: Tensor
    prototypes: Tensor

    def __init__(self, backgrounds: int = 4) -> None:
        super().__init__()
        self.register_buffer("bases", torch.zeros(len(CLASSES), RANK, CELL_SIZE**2))
        self.register_buffer("prototypes", torch.zeros(len(CLASSES), backgrounds, len(COLORS) + 1, 3, 1 + RANK))

    def fit(self, sprites: Tensor) -> None:
        """Learn from flat cells [class, background, colour or natural, CELL_PIXELS]."""
        level, detail = _separate(sprites)
        self.bases = torch.linalg.svd(detail.flatten(1, 3), full_matrices=False).Vh[:, :RANK]
        self.prototypes = torch.cat([level, torch.einsum("cblkp,crp->cblkr", detail, self.bases)], -1)

    def detect(self, images: Tensor) -> list[list[Detection]]:
        """List the objects in each image. One in its natural colours has no colour."""
        return self._read(images)[0]

    def _read(self, images: Tensor) -> tuple[list[list[Detection]], list[int]]:
        """Return each image's objects, and how many of its cells hold a shape that is none."""
        level, detail = _separate(scene_cells(images))
        coordinates = torch.einsum("bnkp,crp->bnckr", detail, self.bases)
        variance = detail.square().sum((-2, -1))
        unexplained = 1 - coordinates.square().sum((-2, -1)) / variance[..., None].clamp(min=1e-6)
        misfit, classes = unexplained.topk(2, largest=False)
        best = classes[..., 0]
        own = torch.cat([level, coordinates.take_along_dim(best[..., None, None, None], 2)[:, :, 0]], -1)
        prototypes = self.prototypes[best].flatten(2, 3)
        nearest = (prototypes - own[:, :, None]).square().sum((-2, -1)).argmin(-1)
        contrast = prototypes[..., 1:].square().sum((-2, -1)).gather(2, nearest[..., None])[..., 0]
        fit = 1 - misfit[..., 0]
        found = (fit > MIN_FIT) & (misfit[..., 0] < MAX_RIVALRY * misfit[..., 1]) & (variance > MIN_CONTRAST * contrast)

        detections: list[list[Detection]] = [[] for _ in images]
        looks = (*COLORS, None)
        columns = (found.nonzero(), best[found], fit[found], nearest[found] % len(looks))
        for (row, cell), kind, confidence, look in zip(*(column.tolist() for column in columns), strict=True):
            detections[row].append(Detection(CLASSES[kind], confidence, cell_box(cell), looks[look]))
        return detections, (~found & (variance > MAX_EMPTY_VARIANCE * CELL_PIXELS)).sum(1).tolist()

    def check(self, task: Task) -> None:
        """Refuse a record that no image could satisfy."""
        for clause in task.record.include if task.record else ():
            if clause.name not in CLASSES:
                raise SotoError(f"The judge knows no {clause.name!r}. Nearest: {suggest(clause.name, CLASSES)}.")

    @takes_images
    def judge(self, images: Tensor, tasks: Sequence[Task]) -> list[Verdict]:
        """Pass an image that meets GenEval's rules, which are the `lenient` verdict, and shows nothing else."""
        verdicts = []
        for task, detections, garbled in zip(tasks, *self._read(images), strict=True):
            record = task.record or parse(task.prompt)
            lenient = evaluate(record, detections)
            extras = (
                Counter(found.name for found in detections) - _allowed(record) + Counter({"garbled shape": garbled})
            )
            faults = [lenient.reason] if lenient.reason else []
            faults += [f"{name}: {count} not asked for" for name, count in extras.items()]
            verdicts.append(Verdict(not faults, "; ".join(faults), lenient.correct))
        return verdicts


def _allowed(record: Record) -> Counter[str]:
    """Count the objects that a record asks for. An `exclude` clause allows any number below its own."""
    asked = Counter(clause.name for clause in record.include for _ in range(clause.count))
    return asked | Counter({clause.name: clause.count - 1 for clause in record.exclude})


def _separate(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Split flat cells into each channel's constant part [..., 3, 1], scaled to keep distances, and the rest."""
    channels = cells.unflatten(-1, (3, -1))
    mean = channels.mean(-1, keepdim=True)
    return mean * CELL_SIZE, channels - mean
