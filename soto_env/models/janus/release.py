"""A Janus-Pro checkpoint, whose parts load apart. Its vision tower and its text head never do."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from soto_env.errors import SotoError
from soto_env.models.checkpoint import empty_weights
from soto_env.models.loading import reading
from soto_env.models.pretrained import Pretrained

LICENCE = "the DeepSeek Model License"

TRUNK = ("language_model", "generation_embeddings", "generation_aligner")
HEAD = ("generation_head",)
PRIOR = (*TRUNK, *HEAD)
DECODER = ("vqmodel.quantize", "vqmodel.post_quant_conv", "vqmodel.decoder")
ENCODER = ("vqmodel.encoder", "vqmodel.quant_conv")


class Janus:
    """Reads a repository's or folder's config and no weights.

    Attributes:
        model: transformers' `JanusModel`, on the meta device except for the parts that have been loaded.
    """

    def __init__(self, source: str | Path) -> None:
        self.files = Pretrained(source, LICENCE)
        if self.files.settings.get("model_type") == "multi_modality":
            raise SotoError(f"{source} is in DeepSeek's own layout. Use one such as deepseek-community/Janus-Pro-1B.")
        from transformers import JanusConfig, JanusModel

        self.config = self.files.config(JanusConfig)
        text = self.config.text_config
        if text.model_type != "llama":
            raise self.files.refusal(f"text_config.model_type is {text.model_type!r}, expected 'llama'")
        if text.num_key_value_heads != text.num_attention_heads:
            raise self.files.refusal("text_config.num_key_value_heads must equal num_attention_heads")
        with reading(self.files.fetch()), empty_weights():
            self.model: Any = JanusModel(self.config)
        self.vocab_size: int = self.config.vq_config.num_embeddings
        self.max_length: int = self.config.vq_config.num_patches**2

    def parts(self, names: tuple[str, ...]) -> nn.ModuleDict:
        """Return the model's named parts, under the last word of each name."""
        return nn.ModuleDict({name.rpartition(".")[2]: self.model.get_submodule(name) for name in names})

    def load(self, names: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> None:
        """Give weights to parts that have one parent."""
        parent, dot, _ = names[0].rpartition(".")
        self.files.load(self.parts(names), lambda key: f"model.{parent}{dot}{key}", device, dtype)
