"""A zero-shot detector that checks an image against its task's GenEval record."""

import math
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.geneval import MAX_PER_CLASS
from soto_env.tasks import Record, Task
from soto_env.verifiers.grounded.colors import CropColors, Segmenter
from soto_env.verifiers.grounded.detectors import Detector, OwlViT, load_detector
from soto_env.verifiers.grounded.rules import COLORS, Wanted, find_objects, grade, tabulate
from soto_env.verifiers.similarity import DualEncoderOptions
from soto_env.verifiers.spec import VerifierOptions

COLOR_ENCODER = "timm/vit_large_patch14_clip_224.openai"  # CLIP L/14, as in GenEval.


class Grounded:
    """Scores from 0 to 1. Every object, colour and position earns partial credit, and surplus objects cost.

    Without `colors`, the detector must name colours itself.
    """

    def __init__(self, detector: Detector, colors: CropColors | None = None, threshold: float | None = None) -> None:
        self._detector = detector
        self._colors = colors
        threshold = threshold or detector.threshold
        self._bar = math.log(threshold / (1 - threshold))
        self.flops = detector.flops + (colors.flops if colors else 0)

    def check(self, task: Task) -> None:
        record = _record(task)
        for clause in record.include:
            if clause.color and clause.color not in COLORS:
                raise SotoError(f"The verifier grounded knows the colours {', '.join(COLORS)}; got {clause.color!r}.")
            if clause.count > MAX_PER_CLASS:
                raise SotoError(f"The verifier grounded counts up to {MAX_PER_CLASS} of a class; got {clause.count}.")
        self._detector.check(tabulate(record)[0])

    @torch.no_grad()
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        records = [_record(task) for task in tasks]
        wanted = Wanted.of(records, images.device)
        found = self._detector.detect(images, wanted.names)
        presence, index = find_objects(found.logits - self._bar, found.boxes)
        boxes = found.boxes[:, None].take_along_dim(index[..., None], 2)
        if self._colors:
            colors = self._crop_colors(self._colors, images, records, boxes)
        else:
            assert found.colors is not None
            colors = found.colors.take_along_dim(wanted.color.clamp(min=0)[..., None], 1).gather(2, index)
        return grade(wanted, presence, boxes, colors)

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


def _record(task: Task) -> Record:
    if task.record is None or not task.record.include:
        raise SotoError(
            f"The verifier grounded needs a GenEval record, and {task.prompt!r:.60} has none. "
            "Give prompts as a file in GenEval's .jsonl format, or choose another verifier."
        )
    return task.record


class Options(VerifierOptions):
    """Each model is a repository or a folder.

    Attributes:
        model: The detector: a Grounding DINO or an OWL-ViT.
        colors: A dual encoder that names the colour in each box. By default OWL-ViT names colours itself, and
            CLIP L/14 does it for Grounding DINO or when there are masks.
        masks: A SAM, which greys out the background of each box before its colour is named.
        threshold: The detector's confidence that counts as half an object, by default 0.35, or 0.1 for OWL-ViT.
    """

    model: str = "IDEA-Research/grounding-dino-tiny"
    colors: str | None = None
    masks: str | None = None
    threshold: float | None = Field(None, gt=0, lt=1)

    def load(self, device: torch.device, dtype: torch.dtype) -> Grounded:
        detector = load_detector(self.model, device, dtype)
        if isinstance(detector, OwlViT) and not (self.colors or self.masks):
            return Grounded(detector, None, self.threshold)
        segmenter = Segmenter.load(self.masks, device, dtype) if self.masks else None
        encoder = DualEncoderOptions(model=self.colors or COLOR_ENCODER).encoder(device, dtype)
        return Grounded(detector, CropColors(encoder, segmenter), self.threshold)
