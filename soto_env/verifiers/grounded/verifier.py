"""A zero-shot detector that checks an image against its task's GenEval record."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from pydantic import Field
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.geneval import MAX_PER_CLASS
from soto_env.isolation import isolated
from soto_env.protocols import Feedback
from soto_env.tasks import Record, Task
from soto_env.verifiers.grounded.colors import CropColors, Segmenter
from soto_env.verifiers.grounded.detectors import Detector, OwlViT, load_detector
from soto_env.verifiers.grounded.rules import COLORS, Wanted, find_objects, grade, tabulate
from soto_env.verifiers.inputs import takes_images
from soto_env.verifiers.similarity import DualEncoderOptions
from soto_env.verifiers.spec import VerifierOptions

COLOR_ENCODER = "timm/vit_large_patch14_clip_224.openai"  # CLIP L/14, as in GenEval.


class Grounded:
    """Scores from 0 to 1. Every object, colour and position earns partial credit, and surplus objects cost.

    Without `colors`, the detector must name colours itself. Unless a record is `required`, a task without one scores 0.
    """

    def __init__(
        self,
        detector: Detector,
        colors: CropColors | None = None,
        threshold: float | None = None,
        required: bool = True,
    ) -> None:
        self._detector = detector
        self._colors = colors
        self._required = required
        threshold = threshold or detector.threshold
        self._bar = math.log(threshold / (1 - threshold))
        self.flops = detector.flops + (colors.flops if colors else 0)

    def check(self, task: Task) -> None:
        if record := _record(task, self._required):
            self._detector.check(tabulate(record)[0])

    @takes_images
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        scores = images.new_zeros(len(tasks))
        if records := self._records(tasks):
            scores[list(records)] = self._grade(images[list(records)], list(records.values()))[0]
        return scores

    @takes_images
    def explain(self, images: Tensor, tasks: Sequence[Task]) -> tuple[Tensor, list[tuple[Feedback, ...]]]:
        """Give feedback on each clause, with one box around all the detected objects of its class, if there are any."""
        scores, feedback = images.new_zeros(len(tasks)), [tuple[Feedback, ...]()] * len(tasks)
        if records := self._records(tasks):
            scores[list(records)], clauses, presence, boxes = self._grade(images[list(records)], list(records.values()))
            absent = presence[..., None] < 0.5
            low, high = boxes[..., :2].masked_fill(absent, 1).amin(2), boxes[..., 2:].masked_fill(absent, 0).amax(2)
            table = torch.cat([clauses[..., None], presence[..., :1], low, high], -1).tolist()
            for (row, record), found in zip(records.items(), table, strict=True):
                feedback[row] = tuple(
                    Feedback(label, score, tuple(box) if best >= 0.5 else None)
                    for label, (score, best, *box) in zip(_labels(record), found, strict=False)  # The rest is padding.
                )
        return scores, feedback

    def _records(self, tasks: Sequence[Task]) -> dict[int, Record]:
        return {row: record for row, task in enumerate(tasks) if (record := _record(task, self._required))}

    def _grade(self, images: Tensor, records: Sequence[Record]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the scores [B] and each clause's [B, C], with the objects' presence [B, C, N] and boxes."""
        wanted = Wanted.of(records, images.device)
        found = self._detector.detect(images, wanted.names)
        presence, index = find_objects(found.logits - self._bar, found.boxes)
        boxes = found.boxes[:, None].take_along_dim(index[..., None], 2)
        if self._colors:
            colors = self._crop_colors(self._colors, images, records, boxes)
        else:
            assert found.colors is not None
            colors = found.colors.take_along_dim(wanted.color.clamp(min=0)[..., None], 1).gather(2, index)
        return *grade(wanted, presence, boxes, colors), presence, boxes

    @staticmethod
    def _crop_colors(classify: CropColors, images: Tensor, records: Sequence[Record], boxes: Tensor) -> Tensor:
        """Look only at the boxes whose colour counts, and return the probability [B, C, N] that it is right."""
        objects = [
            (row, slot, rank, COLORS.index(clause.color))
            for row, record in enumerate(records)
            for slot, clause in enumerate(record.include)
            if clause.color
            for rank in range(min(clause.count, boxes.shape[2]))
        ]
        colors = boxes.new_zeros(boxes.shape[:3])
        if objects:
            names = [records[row].include[slot].name for row, slot, *_ in objects]
            rows, slots, ranks, asked = torch.tensor(objects, device=images.device).T
            named = classify(images, rows, boxes[rows, slots, ranks], names)
            colors[rows, slots, ranks] = named.gather(1, asked[:, None])[:, 0]
        return colors


class LazyGrounded:
    """A `Grounded` that is loaded for the first task with a record, so that plain prompts download and cost nothing.

    Attributes:
        flops: The cost of one image for a plain prompt. `task_flops` gives that of any task.
    """

    flops = 0.0

    def __init__(self, load: Callable[[], Grounded]) -> None:
        self._load = load

    @cached_property
    @isolated
    def _loaded(self) -> Grounded:
        return self._load()

    def task_flops(self, task: Task) -> float:
        return self._loaded.flops if _record(task, required=False) else 0.0

    def check(self, task: Task) -> None:
        if _record(task, required=False):
            self._loaded.check(task)

    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        if _any_record(tasks):
            return self._loaded.score(images, tasks)
        return torch.zeros(len(tasks), device=images.device)

    def explain(self, images: Tensor, tasks: Sequence[Task]) -> tuple[Tensor, list[tuple[Feedback, ...]]]:
        if _any_record(tasks):
            return self._loaded.explain(images, tasks)
        return self.score(images, tasks), [()] * len(tasks)


def _any_record(tasks: Sequence[Task]) -> bool:
    return any(_record(task, required=False) for task in tasks)


def _record(task: Task, required: bool) -> Record | None:
    """Return the task's record, or refuse one that cannot be scored."""
    if task.record is None or not task.record.include:
        if not required:
            return None
        raise SotoError(
            f"The verifier grounded needs a GenEval record, and {task.prompt!r:.60} has none. "
            "Give prompts as a file in GenEval's .jsonl format, or choose another verifier."
        )
    for clause in task.record.include:
        if clause.color and clause.color not in COLORS:
            raise SotoError(f"The verifier grounded knows the colours {', '.join(COLORS)}; got {clause.color!r}.")
        if clause.count > MAX_PER_CLASS:
            raise SotoError(f"The verifier grounded counts up to {MAX_PER_CLASS} of a class; got {clause.count}.")
    return task.record


def _labels(record: Record) -> list[str]:
    """Word the clauses in the order of `Wanted`, as in "2 red car left of the dog" and "no bus"."""
    labels = []
    for clause in record.include:
        place = clause.position and f"{clause.position[0]} the {record.include[clause.position[1]].name}"
        labels.append(" ".join(filter(None, (str(clause.count), clause.color, clause.name, place))))
    names, rows = tabulate(record)
    for name, (_, _, allowed, *_) in list(zip(names, rows, strict=True))[len(labels) :]:
        labels.append(f"at most {allowed} {name}" if allowed else f"no {name}")
    return labels


class Options(VerifierOptions):
    """Each model is a repository or a folder.

    Attributes:
        model: The detector: a Grounding DINO or an OWL-ViT.
        colors: A dual encoder that names the colour in each box. By default OWL-ViT names colours itself, and
            CLIP L/14 does it for Grounding DINO or when there are masks.
        masks: A SAM, which greys out the background of each box before its colour is named.
        threshold: The detector's confidence that counts as half an object, by default 0.35, or 0.1 for OWL-ViT.
        required: Refuse a task without a record. Otherwise all its images score 0, which is no vote in an ensemble.
    """

    model: str = "IDEA-Research/grounding-dino-tiny"
    colors: str | None = None
    masks: str | None = None
    threshold: float | None = Field(None, gt=0, lt=1)
    required: bool = True

    def check(self, task: Task) -> None:
        _record(task, self.required)

    def load(self, device: torch.device, dtype: torch.dtype) -> Grounded | LazyGrounded:
        return self._load(device, dtype) if self.required else LazyGrounded(partial(self._load, device, dtype))

    def _load(self, device: torch.device, dtype: torch.dtype) -> Grounded:
        detector = load_detector(self.model, device, dtype)
        if isinstance(detector, OwlViT) and not (self.colors or self.masks):
            return Grounded(detector, None, self.threshold, self.required)
        segmenter = Segmenter.load(self.masks, device, dtype) if self.masks else None
        encoder = DualEncoderOptions(model=self.colors or COLOR_ENCODER).encoder(device, dtype)
        return Grounded(detector, CropColors(encoder, segmenter), self.threshold, self.required)
