"""An unofficial GenEval judge for photographs: DETR (Carion et al., 2020) finds the objects, and CLIP their colours."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor

from soto_env import hub
from soto_env.errors import SotoError, suggest
from soto_env.geneval import COLORS, MIN_CONFIDENCE, Detection, evaluate
from soto_env.models.loading import load_pretrained
from soto_env.protocols import Verdict
from soto_env.settings import Settings
from soto_env.tasks import Record, Task
from soto_env.verifiers.backbones.preprocess import IMAGENET_MEAN, IMAGENET_STD, normalize, resize
from soto_env.verifiers.grounded.colors import CropColors
from soto_env.verifiers.grounded.detectors import corners
from soto_env.verifiers.grounded.verifier import COLOR_ENCODER
from soto_env.verifiers.inputs import takes_images
from soto_env.verifiers.similarity import DualEncoderOptions

DETECTOR = "facebook/detr-resnet-50"
SHORT_SIDE, LONG_SIDE = 800, 1333
BATCH = 4
GENEVAL_NAMES = {"mouse": "computer mouse", "remote": "tv remote", "keyboard": "computer keyboard"}
# DETR has outputs for these, but COCO marks none of them in any image.
UNTRAINED = {"N/A", "street sign", "hat", "shoe", "eye glasses", "plate", "mirror", "window", "desk", "door", "blender"}


class CocoJudgeOptions(Settings):
    """Repositories or folders: a DETR trained on COCO, and a dual encoder that names the colour in a box."""

    detector: str = DETECTOR
    colors: str = COLOR_ENCODER


class CocoJudge:
    """Applies GenEval's rules, in float32. The colour model is loaded only if a task asks for a colour."""

    def __init__(self, options: CocoJudgeOptions, device: torch.device) -> None:
        self._options, self._device = options, device
        self.label = f"unofficial: {options.detector} under GenEval's rules"
        licence = "Apache-2.0" if options.detector == DETECTOR else None
        folder = hub.fetch(options.detector, ["config.json", hub.WEIGHTS], licence=licence)
        if (kind := hub.read_json(folder / "config.json").get("model_type")) != "detr":
            raise SotoError(f"The judge's detector {options.detector} must be a DETR, but its type is {kind!r}.")
        from transformers import DetrForObjectDetection

        self._model = load_pretrained(DetrForObjectDetection, folder, device, torch.float32)
        self._names = {index: GENEVAL_NAMES.get(name, name) for index, name in self._model.config.id2label.items()}

    def check(self, task: Task) -> None:
        record, known = _record(task), set(self._names.values()) - UNTRAINED
        for clause in record.include + record.exclude:
            if clause.name not in known:
                raise SotoError(f"The judge knows no class {clause.name!r}. Nearest: {suggest(clause.name, known)}.")
            if clause.color and clause.color not in COLORS:
                raise SotoError(f"The judge knows the colours {', '.join(COLORS)}; got {clause.color!r}.")
            if clause.color:
                _ = self._colors

    @takes_images
    def judge(self, images: Tensor, tasks: Sequence[Task]) -> list[Verdict]:
        found = [row for part in images.split(BATCH) for row in self.detect(part)]
        return [
            evaluate(record, self._colored(image, record, detections))
            for image, record, detections in zip(images, map(_record, tasks), found, strict=True)
        ]

    @torch.no_grad()
    def detect(self, images: Tensor) -> list[list[Detection]]:
        """Return each image's objects, the most confident first."""
        height, width = images.shape[-2:]
        scale = min(Fraction(SHORT_SIDE, min(height, width)), Fraction(LONG_SIDE, max(height, width)))
        scaled = resize(images, int(height * scale), int(width * scale), "bilinear")
        output = self._model(normalize(scaled, IMAGENET_MEAN, IMAGENET_STD))
        confidences, classes = output.logits.softmax(-1)[..., :-1].max(-1)  # The last class is "no object".
        boxes = corners(output.pred_boxes) * output.pred_boxes.new_tensor([width, height] * 2)
        return [
            [
                Detection(self._names[index], confidence, tuple(box))
                for confidence, index, box in sorted(zip(*row, strict=True), reverse=True)
                if confidence > MIN_CONFIDENCE
            ]
            for row in zip(confidences.tolist(), classes.tolist(), boxes.tolist(), strict=True)
        ]

    def _colored(self, image: Tensor, record: Record, detections: Sequence[Detection]) -> list[Detection]:
        """Name the colours that the rules look at: those of the best `count` objects of a clause with a colour."""
        places = {
            place
            for clause in record.include
            if clause.color
            for place in [i for i, found in enumerate(detections) if found.name == clause.name][: clause.count]
        }
        colored = dict(enumerate(detections))
        if asked := sorted(places):
            height, width = image.shape[-2:]
            boxes = image.new_tensor([detections[i].box for i in asked], dtype=torch.float32)
            boxes /= boxes.new_tensor([width, height] * 2)
            rows = boxes.new_zeros(len(asked), dtype=torch.long)
            named = self._colors(image[None], rows, boxes, [detections[i].name for i in asked]).argmax(1).tolist()
            colored |= {i: replace(detections[i], color=COLORS[color]) for i, color in zip(asked, named, strict=True)}
        return list(colored.values())

    @cached_property
    def _colors(self) -> CropColors:
        return CropColors(DualEncoderOptions(model=self._options.colors).encoder(self._device, torch.float32), None)


def _record(task: Task) -> Record:
    if task.record is None:
        raise SotoError(f"The judge needs a GenEval record, and {task.prompt!r:.60} has none.")
    return task.record
