"""GenEval's way to name an object's colour: a dual encoder looks at its box, with the rest of the box greyed out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.loading import count_flops, load_pretrained
from soto_env.verifiers.backbones.embedding import DualEncoder
from soto_env.verifiers.backbones.encoding import EncodingCache
from soto_env.verifiers.backbones.preprocess import IMAGENET_MEAN, IMAGENET_STD, normalize, resize
from soto_env.verifiers.grounded.rules import COLORS

GREY = 153 / 255
TEMPLATES = ("a photo of a {color} {name}", "a photo of a {color}-colored {name}", "a photo of a {color} object")


class Segmenter:
    """SAM (Kirillov et al., 2023), prompted with boxes. `flops` is the cost of one image with one box."""

    BATCH = 4  # Its global attention takes gigabytes an image.

    def __init__(self, model: Any) -> None:
        self._model = model
        self._size = size = model.config.vision_config.image_size
        pixels, boxes = torch.empty(1, 3, size, size, device="meta"), torch.empty(1, 1, 4, device="meta")
        self.flops = count_flops(model, pixels, input_boxes=boxes)

    @classmethod
    def load(cls, source: str, device: torch.device, dtype: torch.dtype) -> "Segmenter":
        licence = "Apache-2.0" if source.startswith("facebook/sam-vit-") else None
        folder = hub.fetch(source, ["config.json", hub.WEIGHTS], licence=licence)
        if (kind := hub.read_json(folder / "config.json").get("model_type")) != "sam":
            raise SotoError(f"The model for masks, {source}, must be a SAM, but its type is {kind!r}.")
        from transformers import SamModel

        return cls(load_pretrained(SamModel, folder, device, dtype))

    def __call__(self, images: Tensor, rows: Tensor, boxes: Tensor, size: int) -> Tensor:
        """Return the mask [M, 1, size, size] within each of `boxes` [M, 4], which lies in image `rows[m]`."""
        height, width = (int(side * self._size / max(images.shape[-2:]) + 0.5) for side in images.shape[-2:])
        embeddings = torch.cat([self._embed(part, height, width) for part in images.split(self.BATCH)])
        corners = torch.stack([boxes[:, ::2] * width, boxes[:, 1::2] * height], -1).flatten(1)
        output = self._model(image_embeddings=embeddings[rows], input_boxes=corners[:, None])
        best = output.pred_masks[:, 0].take_along_dim(output.iou_scores.argmax(-1)[..., None, None], 1)
        return crop(best.float(), corners / self._size, size) > 0

    def _embed(self, images: Tensor, height: int, width: int) -> Tensor:
        pixels = normalize(resize(images, height, width, "bilinear"), IMAGENET_MEAN, IMAGENET_STD)
        padded = F.pad(pixels, (0, self._size - width, 0, self._size - height))
        return self._model.get_image_embeddings(padded.to(self._model.dtype))


class CropColors:
    """Names colours with a dual encoder, and a segmenter if there is one."""

    def __init__(self, encoder: DualEncoder, segmenter: Segmenter | None) -> None:
        self._encoder = encoder
        self._segmenter = segmenter
        self._palettes = EncodingCache(self._embed, batch=2)
        # A verifier has one price for all tasks, so this is that of GenEval's costliest records: two colours.
        self.flops = 2 * encoder.image.flops + (segmenter.flops if segmenter else 0)

    def __call__(self, images: Tensor, rows: Tensor, boxes: Tensor, names: Sequence[str]) -> Tensor:
        """Return probabilities [M, colour] for the object of class `names[m]` at `boxes[m]` of image `rows[m]`."""
        size = self._encoder.image.preprocess.size
        crops = crop(images[rows].float(), boxes, size)
        if self._segmenter:
            crops = crops.where(self._segmenter(images, rows, boxes, size), GREY)
        cosines = torch.einsum("me,mce->mc", self._encoder.image(crops), self._palettes(names))
        return (self._encoder.logit_scale * cosines).softmax(1)

    def _embed(self, names: list[str]) -> Tensor:
        texts = [text.format(color=color, name=name) for name in names for color in COLORS for text in TEMPLATES]
        vectors = F.normalize(self._encoder.text(texts).float(), dim=-1)
        return F.normalize(vectors.unflatten(0, (len(names), len(COLORS), -1)).mean(2), dim=-1)


def crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Stretch box m, as (x0, y0, x1, y1) in shares of the sides, of image m to [M, channel, size, size]."""
    steps = (torch.arange(size, device=boxes.device) + 0.5) / size
    x, y = (boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[..., None] * steps).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
    return F.grid_sample(images, 2 * grid - 1, padding_mode="border", align_corners=False)
