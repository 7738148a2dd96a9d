"""A judge for pictures of one object: a dual encoder names its class, and then its colour."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.protocols import Verdict
from soto_env.settings import Settings
from soto_env.tasks import Clause, Task
from soto_env.verifiers.backbones.encoding import EncodingCache
from soto_env.verifiers.inputs import takes_images
from soto_env.verifiers.similarity import SIGLIP, DualEncoderOptions


class ZeroShotOptions(Settings):
    """The names to choose among, and the repository or folder of the dual encoder that chooses."""

    classes: tuple[str, ...] = Field(min_length=2)
    colors: tuple[str, ...] = ()
    model: str = SIGLIP


class ZeroShotJudge:
    """An image is right if its task's class is the model's top choice, and so is its colour where one is asked for."""

    def __init__(self, options: ZeroShotOptions, device: torch.device) -> None:
        self._options = options
        self.label = f"{options.model}'s top choice of class and colour"
        self.encoder = encoder = DualEncoderOptions(model=options.model).encoder(device, torch.float32)
        self._captions = EncodingCache[str](lambda captions: F.normalize(encoder.text(captions).float(), dim=-1))

    def check(self, task: Task) -> None:
        self._clause(task)

    @takes_images
    def judge(self, images: Tensor, tasks: Sequence[Task]) -> list[Verdict]:
        rows = zip(self.encoder.image(images), tasks, strict=True)
        return [self._verdict(embedding, self._clause(task)) for embedding, task in rows]

    def _verdict(self, embedding: Tensor, clause: Clause) -> Verdict:
        classes, colors = self._options.classes, self._options.colors
        if (found := classes[self._nearest(embedding, classes)]) != clause.name:
            return Verdict(False, f"expected {clause.name}, found {found}")
        if clause.color:
            color = colors[self._nearest(embedding, [f"{color} {clause.name}" for color in colors])]
            if color != clause.color:
                return Verdict(False, f"{clause.name}: expected {clause.color}, found {color}")
        return Verdict(True)

    def _nearest(self, embedding: Tensor, phrases: Sequence[str]) -> int:
        return int((self._captions([photo_of(phrase) for phrase in phrases]) @ embedding).argmax())

    def _clause(self, task: Task) -> Clause:
        record, options = task.record, self._options
        if record is None or len(record.include) != 1 or record.include[0].count != 1 or record.exclude:
            raise SotoError(f"The judge checks pictures of one object, and {task.prompt!r:.60} asks for more.")
        (clause,) = record.include
        if clause.name not in options.classes:
            raise SotoError(f"The judge knows the classes {', '.join(options.classes)}; got {clause.name!r:.60}.")
        if clause.color and clause.color not in options.colors:
            raise SotoError(f"The judge knows the colours {', '.join(options.colors)}; got {clause.color!r:.60}.")
        return clause


def photo_of(phrase: str) -> str:
    """Return `a photo of a cat` for `cat`."""
    return f"a photo of {'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"
