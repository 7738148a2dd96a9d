"""Zero-shot detectors behind one interface: OWL-ViT and Grounding DINO."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.loading import count_flops, load_pretrained, load_tokenizer, reading
from soto_env.verifiers.backbones.encoding import CutNotice, EncodingCache
from soto_env.verifiers.backbones.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess, normalize, resize
from soto_env.verifiers.grounded.rules import COLORS


@dataclass(frozen=True)
class Proposals:
    """A detector's Q boxes for each of B images, with no threshold applied. All are float32.

    Attributes:
        logits: [B, C, Q], for each of a row's class names. Rows with fewer than C names are padded with any value.
        boxes: [B, Q, 4], as (x0, y0, x1, y1) in shares of the image's sides.
        colors: [B, colour, Q], probabilities, from a detector that names colours itself.
    """

    logits: Tensor
    boxes: Tensor
    colors: Tensor | None = None


class Detector(Protocol):
    """`threshold` is the confidence at which a box is as likely to be an object as not."""

    flops: float
    threshold: float

    def check(self, names: tuple[str, ...]) -> None:
        """Raise `SotoError` if it cannot look for these classes together."""

    def detect(self, images: Tensor, names: Sequence[tuple[str, ...]]) -> Proposals:
        """Look in image b for the classes `names[b]`."""


class OwlViT:
    """OWL-ViT (Minderer et al., 2022). It embeds boxes and texts apart, so a query costs almost nothing."""

    threshold = 0.1
    COLOR_SHARPNESS = 4.0  # Its logits for bare colour words lie close together.

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._length = model.config.text_config.max_position_embeddings
        self._preprocess = Preprocess(size := model.config.vision_config.image_size, "squash")
        self._notice = CutNotice("grounded", self._length)
        self._queries = EncodingCache(self._embed)
        self._boxes = _OwlBoxes(model)
        queries = torch.empty(1, 2 + len(COLORS), model.config.projection_dim, device="meta")
        self.flops = count_flops(self._boxes, torch.empty(1, 3, size, size, device="meta"), queries)

    def check(self, names: tuple[str, ...]) -> None:
        """Any number of classes fits."""

    def detect(self, images: Tensor, names: Sequence[tuple[str, ...]]) -> Proposals:
        width = max(map(len, names))
        texts = [text for row in names for text in (*(f"a photo of a {n}" for n in (row * width)[:width]), *COLORS)]
        logits, boxes = self._boxes(self._preprocess(images), self._queries(texts).unflatten(0, (len(names), -1)))
        return Proposals(logits[:, :width], corners(boxes), (self.COLOR_SHARPNESS * logits[:, width:]).softmax(1))

    def _embed(self, texts: list[str]) -> Tensor:
        self._notice(texts, [len(ids) for ids in self._tokenizer(texts, verbose=False).input_ids])
        ids = self._tokenizer(texts, padding="max_length", truncation=True, max_length=self._length).input_ids
        # Attention is causal and the embedding is read at the end token, so padding needs no mask.
        text = self._model.owlvit.text_model(torch.tensor(ids, device=self._model.device))
        return self._model.owlvit.text_projection(text.pooler_output).float()


class _OwlBoxes(nn.Module):
    """OWL-ViT without its text tower. The heads are kept in float32, where boxes and scores do not tie."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        model.class_head.float()
        model.box_head.float()

    def forward(self, pixels: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.model.image_embedder(pixels.to(self.model.layer_norm.weight.dtype))[0].float()
        patches = grid.flatten(1, 2)
        return self.model.class_predictor(patches, queries)[0].mT, self.model.box_predictor(patches, grid)


class GroundingDino:
    """Grounding DINO (Liu et al., 2023). One pass reads all of a row's classes, as the text "cat. dog."."""

    threshold = 0.35
    BATCH = 8  # Its feature maps at 800 pixels are far larger than a decoder's.

    def __init__(self, model: Any, tokenizer: Any, short_side: int, long_side: int) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._short_side, self._long_side = short_side, long_side
        self._texts: dict[tuple[str, ...], list[tuple[int, int]]] = {}
        ids = torch.empty(1, 8, dtype=torch.long, device="meta")
        with AssumeChecks():
            self.flops = count_flops(model, torch.empty(1, 3, short_side, short_side, device="meta"), ids)

    def check(self, names: tuple[str, ...]) -> None:
        length, limit = len(self._text(names)), self._model.config.max_text_len
        if length > limit:
            raise SotoError(f"A record's class names take {length} tokens, and Grounding DINO reads {limit} at most.")

    def detect(self, images: Tensor, names: Sequence[tuple[str, ...]]) -> Proposals:
        texts = [self._text(row) for row in names]
        length, pad = max(map(len, texts)), self._tokenizer.pad_token_id
        padded = [text + [(pad, -1)] * (length - len(text)) for text in texts]
        # A clause reads the tokens of the first one with its name.
        width = max(map(len, names))
        firsts = torch.tensor([[row.index(n) for n in (row * width)[:width]] for row in names], device=images.device)
        ids, owners = torch.tensor(padded, device=images.device).unbind(-1)
        parts = [self._run(*part) for part in zip(images.split(self.BATCH), ids.split(self.BATCH), strict=True)]
        logits, boxes = (torch.cat(column) for column in zip(*parts, strict=True))
        others = owners[:, None, None] != firsts[..., None, None]  # [B, C, 1, token]
        return Proposals(logits[:, None].masked_fill(others, -torch.inf).amax(-1), corners(boxes))

    def _run(self, images: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        sides = images.shape[-2:]
        scale = min(self._short_side / min(sides), self._long_side / max(sides))
        height, width = (round(side * scale) for side in sides)
        pixels = normalize(resize(images, height, width, "bilinear"), IMAGENET_MEAN, IMAGENET_STD)
        output = self._model(pixels, ids, attention_mask=(ids != self._tokenizer.pad_token_id).long())
        return output.logits[..., : ids.shape[1]], output.pred_boxes

    def _text(self, names: tuple[str, ...]) -> list[tuple[int, int]]:
        """Return each token's id, with the index of the name that it spells, or -1."""
        if names not in self._texts:
            tokenizer = self._tokenizer
            stop = (tokenizer.convert_tokens_to_ids("."), -1)
            phrases = [
                [*((id_, names.index(name)) for id_ in tokenizer.encode(name, add_special_tokens=False)), stop]
                for name in dict.fromkeys(names)
            ]
            self._texts[names] = [(tokenizer.cls_token_id, -1), *chain(*phrases), (tokenizer.sep_token_id, -1)]
        return self._texts[names]


class AssumeChecks(TorchFunctionMode):
    """Lets transformers' assertions about a tensor's values pass on the meta device, where it has none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.item, Tensor.__bool__) and args[0].is_meta and args[0].dtype == torch.bool:
            return True
        return func(*args, **kwargs or {})


def load_detector(source: str, device: torch.device, dtype: torch.dtype) -> Detector:
    """Load an OWL-ViT or a Grounding DINO from a repository or folder."""
    licence = "Apache-2.0" if source.startswith(("IDEA-Research/grounding-dino-", "google/owlvit-")) else None
    folder = hub.fetch(source, ["config.json", "preprocessor_config.json", hub.WEIGHTS], licence=licence)
    kind = hub.read_json(folder / "config.json").get("model_type")
    if kind not in ("owlvit", "grounding-dino"):
        raise SotoError(f"The detector {source} must be an OWL-ViT or a Grounding DINO, but its type is {kind!r}.")
    tokenizer = load_tokenizer(source, licence)
    from transformers import GroundingDinoForObjectDetection, OwlViTForObjectDetection

    if kind == "owlvit":
        return OwlViT(load_pretrained(OwlViTForObjectDetection, folder, device, dtype), tokenizer)
    with reading(path := folder / "preprocessor_config.json"):
        size = hub.read_json(path)["size"]
        sides = size["shortest_edge"], size["longest_edge"]
    # Its fusion layers subtract the whole batch's maximum, so in half precision a row would depend on its neighbours.
    return GroundingDino(
        load_pretrained(GroundingDinoForObjectDetection, folder, device, torch.float32), tokenizer, *sides
    )


def corners(boxes: Tensor) -> Tensor:
    """Turn (centre x, centre y, width, height) into corners within the image."""
    centre, size = boxes.split(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1).clamp(0, 1)
