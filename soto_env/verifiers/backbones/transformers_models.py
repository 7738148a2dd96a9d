"""Image and dual encoders in transformers' format."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.loading import load_pretrained, load_tokenizer, reading
from soto_env.verifiers.backbones.embedding import DualEncoder, ImageEncoder, Tower
from soto_env.verifiers.backbones.encoding import CutNotice
from soto_env.verifiers.backbones.preprocess import Interpolation, Preprocess

FILES = ("config.json", hub.WEIGHTS)
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
RESAMPLING: dict[int, Interpolation] = {2: "bilinear", 3: "bicubic"}


def read_preprocess(folder: Path) -> Preprocess:
    """Translate the settings of a folder's image processor."""
    from transformers import AutoImageProcessor

    with reading(folder):
        processor = AutoImageProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    size, crop = (dict(getattr(processor, name, None) or {}) for name in ("size", "crop_size"))
    cropped = getattr(processor, "do_center_crop", False)
    square = crop if cropped else size
    if (
        not square.get("height")
        or square["height"] != square["width"]
        or not (size == square or size.get("shortest_edge"))
        or processor.resample not in RESAMPLING
    ):
        raise SotoError(
            f"{folder}: only bilinear or bicubic resizing to a square, or before a centre crop, works here."
        )
    return Preprocess(
        square["height"],
        "squash" if size == square else "crop",
        tuple(processor.image_mean) if processor.do_normalize else (0, 0, 0),
        tuple(processor.image_std) if processor.do_normalize else (1, 1, 1),
        RESAMPLING[processor.resample],
        short_side=size.get("shortest_edge"),
        floor_offset=True,
    )


def load_dual_encoder(
    name: str,
    folder: Path,
    tokenizer_from: str | Path,
    preprocess: Preprocess,
    device: torch.device,
    dtype: torch.dtype,
) -> DualEncoder:
    """Load a model with `get_image_features` and `get_text_features` for the verifier called `name`."""
    from transformers import AutoModel

    tokenizer = load_tokenizer(tokenizer_from)
    # In float32 at first: bfloat16 would move the logit scale by one percent.
    model = load_pretrained(AutoModel, folder, torch.device("cpu"), torch.float32)
    if not all(hasattr(model, member) for member in ("get_image_features", "get_text_features", "logit_scale")):
        raise SotoError(f"{folder} holds a {type(model).__name__}, which is not a dual encoder of images and text.")
    limit = min(tokenizer.model_max_length, model.config.text_config.max_position_embeddings)
    notice = CutNotice(name, limit)

    def text(prompts: list[str]) -> Tensor:
        notice(prompts, [len(ids) for ids in tokenizer(prompts, verbose=False).input_ids])
        # SigLIP reads its last position, so padding to the longest prompt would make a row depend on its neighbours.
        inputs = tokenizer(prompts, padding="max_length", truncation=True, max_length=limit, return_tensors="pt")
        return model.get_text_features(**inputs.to(device)).pooler_output

    scale = model.logit_scale.exp().item()
    return DualEncoder(ImageEncoder(Tower(model, _image_features), preprocess, device, dtype), text, scale)


def _image_features(model: Any, pixels: Tensor) -> Tensor:
    return model.get_image_features(pixel_values=pixels).pooler_output
