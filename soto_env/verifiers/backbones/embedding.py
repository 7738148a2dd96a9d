"""Verifiers that compare an image's embedding with that of the prompt or of a reference image."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from soto_env.errors import SotoError
from soto_env.files import user_path
from soto_env.images import read_image
from soto_env.models.linear import freeze
from soto_env.models.loading import count_flops
from soto_env.tasks import Task
from soto_env.verifiers.backbones.encoding import EncodingCache
from soto_env.verifiers.backbones.preprocess import Preprocess
from soto_env.verifiers.inputs import float_images, takes_images
from soto_env.verifiers.spec import VerifierOptions


class Tower(nn.Module):
    """The part of `model` that `embed(model, pixels)` runs, as a module."""

    def __init__(self, model: nn.Module, embed: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model
        self._embed = embed

    def forward(self, pixels: Tensor) -> Tensor:
        return self._embed(self.model, pixels)


class ImageEncoder:
    """Turns images [B, 3, H, W] into float32 unit vectors [B, E], with a tower that it moves to `device`."""

    def __init__(self, tower: nn.Module, preprocess: Preprocess, device: torch.device, dtype: torch.dtype) -> None:
        freeze(tower)
        self.tower = tower.to(device, dtype)
        self.preprocess = preprocess
        self.device = device
        self.dtype = dtype
        self.flops = count_flops(tower, torch.empty(1, 3, preprocess.size, preprocess.size, device="meta"))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        return self.encode_pixels(self.preprocess(images))

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Encode images that are already preprocessed."""
        return F.normalize(self.tower(pixels.to(self.device, self.dtype)).float(), dim=-1)


@dataclass(frozen=True)
class DualEncoder:
    """Images and prompts in one space.

    Attributes:
        text: Embeds prompts, as [B, E] of any length.
        logit_scale: What the model's training multiplies cosines by.
    """

    image: ImageEncoder
    text: Callable[[list[str]], Tensor]
    logit_scale: float


class Similarity(ABC):
    """`scale` times the cosine of an image's embedding and its task's, where a cosine below `floor` counts as `floor`.

    A learner can read the two embeddings, and score one that it predicts.
    """

    def __init__(self, images: ImageEncoder, scale: float = 1.0, floor: float = -1.0) -> None:
        self.flops = images.flops
        self._images = images
        self._scale = scale
        self._floor = floor

    @takes_images
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        return self.score_embeddings(self._images(images), tasks)

    def score_embeddings(self, embeddings: Tensor, tasks: Sequence[Task]) -> Tensor:
        """Score images from their embeddings [B, E]."""
        return self._scale * (embeddings * self.embed_tasks(tasks)).sum(1).clamp(min=self._floor)

    def embed_images(self, images: Tensor) -> Tensor:
        """Return float32 unit vectors [B, E]."""
        return self._images(float_images(images))

    @abstractmethod
    def embed_tasks(self, tasks: Sequence[Task]) -> Tensor:
        """Return the float32 unit vectors [B, E] that images are compared with."""


class PromptSimilarity(Similarity):
    """Compares an image with its prompt."""

    def __init__(self, encoder: DualEncoder, scale: float = 1.0, floor: float = -1.0) -> None:
        super().__init__(encoder.image, scale, floor)
        self.encoder = encoder
        self._prompts = EncodingCache[str](lambda prompts: F.normalize(encoder.text(prompts).float(), dim=-1))

    def embed_tasks(self, tasks: Sequence[Task]) -> Tensor:
        return self._prompts([task.prompt for task in tasks])


class ReferenceSimilarity(Similarity):
    """Compares an image with its task's reference image."""

    def __init__(self, name: str, encoder: ImageEncoder) -> None:
        super().__init__(encoder)
        self.encoder = encoder
        self._name = name
        self._references = EncodingCache(self._encode)

    def check(self, task: Task) -> None:
        self.embed_tasks([task])

    def embed_tasks(self, tasks: Sequence[Task]) -> Tensor:
        keys = {path: self._key(task) for path, task in {task.reference: task for task in tasks}.items()}
        return self._references([keys[task.reference] for task in tasks])

    def _key(self, task: Task) -> tuple[Path, int]:
        """The file's time is part of the key, so that a reference that is edited is read again."""
        path = _reference(self._name, task)
        return path, path.stat().st_mtime_ns

    def _encode(self, keys: list[tuple[Path, int]]) -> Tensor:
        # Photos are large and differ in size, so each is shrunk on the CPU.
        return self.encoder.encode_pixels(torch.cat([self.encoder.preprocess(read_image(p)[None]) for p, _ in keys]))


class ReferenceOptions(VerifierOptions):
    """The options of a `ReferenceSimilarity`, which messages call `label`."""

    label: ClassVar[str]

    def check(self, task: Task) -> None:
        _reference(self.label, task)


def _reference(verifier: str, task: Task) -> Path:
    if task.reference is None:
        raise SotoError(
            f"The verifier {verifier} needs a reference image (--reference), and {task.prompt!r:.60} has none."
        )
    path = user_path(task.reference)
    if not path.is_file():
        raise SotoError(f"The reference image {path} is not a file.")
    return path
