"""Similarity to a reference image under DINOv2 (Oquab et al., 2023)."""

from typing import Any

import torch
from torch import Tensor

from soto_env import hub
from soto_env.models.loading import load_pretrained, reading
from soto_env.verifiers.backbones.embedding import ImageEncoder, ReferenceOptions, ReferenceSimilarity, Tower
from soto_env.verifiers.backbones.transformers_models import FILES, PROCESSOR, read_preprocess

MODEL = "facebook/dinov2-small"


class Options(ReferenceOptions):
    """The cosine of class tokens. `model` is the repository or folder of a DINOv2 in transformers' format."""

    label = "dino"

    model: str = MODEL

    def load(self, device: torch.device, dtype: torch.dtype) -> ReferenceSimilarity:
        folder = hub.fetch(self.model, [*FILES, PROCESSOR], licence="Apache-2.0" if self.model == MODEL else None)
        from transformers import AutoModel

        tower = Tower(load_pretrained(AutoModel, folder, device, dtype), _class_token)
        with reading(folder):  # Counting FLOPs is the first call, where a model of another kind fails.
            return ReferenceSimilarity(self.label, ImageEncoder(tower, read_preprocess(folder), device, dtype))


def _class_token(model: Any, pixels: Tensor) -> Tensor:
    return model(pixel_values=pixels).last_hidden_state[:, 0]
