"""BLIP with a reward head, the network of ImageReward and CycleReward, in transformers' classes."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from soto_env import hub
from soto_env.models.checkpoint import empty_weights
from soto_env.models.loading import assign_weights, count_flops, reading
from soto_env.tasks import Task
from soto_env.verifiers.backbones.encoding import CutNotice, EncodingCache
from soto_env.verifiers.backbones.preprocess import Preprocess
from soto_env.verifiers.inputs import takes_images

TOKENIZER = "google-bert/bert-base-uncased"
SAFETENSORS = ("model.safetensors", "weights.safetensors")

# The released files do not hold these. Wrong head counts or epsilons, such as transformers' defaults, would still load.
VISION = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}
TEXT = {
    "vocab_size": 30524,
    "hidden_size": 768,
    "encoder_hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "is_decoder": True,  # Creates the cross-attention layers. The call still attends both ways.
}
HEAD_WIDTHS = (1024, 128, 64, 16, 1)

UNUSED = ("blip.vision_proj.", "blip.text_proj.", "blip.text_encoder.embeddings.position_ids")
_RENAMES = (
    (r"^blip\.text_encoder\.", "text."),
    (r"^blip\.visual_encoder\.", "vision."),
    (r"^vision\.cls_token", "vision.embeddings.class_embedding"),
    (r"^vision\.pos_embed", "vision.embeddings.position_embedding"),
    (r"^vision\.patch_embed\.proj", "vision.embeddings.patch_embedding"),
    (r"^vision\.norm", "vision.post_layernorm"),
    (r"^(vision\.blocks\.\d+)\.norm", r"\1.layer_norm"),
    (r"^(vision\.blocks\.\d+)\.attn\.proj", r"\1.self_attn.projection"),
    (r"^(vision\.blocks\.\d+)\.attn", r"\1.self_attn"),
    (r"^vision\.blocks", "vision.encoder.layers"),
    (r"^mlp\.layers", "head"),
)

Head = Callable[[list[nn.Module]], nn.Sequential]
"""Arranges the five linear layers of the head, at the indices that they have in the released file."""


class BlipNetwork(nn.Module):
    """A ViT whose tokens BERT cross-attends to, with a head on BERT's first position.

    `config` may override `VISION` and `TEXT` under the keys `vision` and `text`.
    """

    def __init__(self, head: Head, config: dict[str, Any]) -> None:
        from transformers import BlipTextConfig, BlipTextModel, BlipVisionConfig, BlipVisionModel

        super().__init__()
        self.vision = BlipVisionModel(BlipVisionConfig(**VISION | config.get("vision", {})))
        self.text = BlipTextModel(BlipTextConfig(**TEXT | config.get("text", {})), add_pooling_layer=False)
        self.head = head([nn.Linear(*sizes) for sizes in pairwise((self.text.config.hidden_size, *HEAD_WIDTHS))])

    def forward(self, pixels: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """Score preprocessed images against token ids [B, L] with their padding mask, as float32 [B]."""
        seen = self.vision(pixels.to(self.vision.dtype)).last_hidden_state
        positions = torch.arange(ids.shape[1], device=ids.device)[None]  # The model's own buffer is never loaded.
        bias = mask[:, None, None].to(seen.dtype).log()  # From a flat mask, transformers would wait for the device.
        read = self.text(ids, attention_mask=bias, position_ids=positions, encoder_hidden_states=seen, is_decoder=False)
        return self.head(read.last_hidden_state[:, 0].float())[:, 0]


class BlipReward:
    """Scores (head - `mean`) / `std`, reading the first `max_length` tokens of a prompt."""

    def __init__(
        self, name: str, network: BlipNetwork, tokenizer: Any, max_length: int, mean: float = 0.0, std: float = 1.0
    ) -> None:
        self.network = network
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._mean, self._std = mean, std
        self._preprocess = Preprocess(size := network.vision.config.image_size)
        self._notice = CutNotice(name, max_length)
        self._tokens = EncodingCache(self._tokenize)
        ids = torch.empty(1, max_length, dtype=torch.long, device="meta")
        self.flops = count_flops(network, torch.empty(1, 3, size, size, device="meta"), ids, ids)

    @takes_images
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        ids, mask = self._tokens([task.prompt for task in tasks]).unbind(1)
        return (self.network(self._preprocess(images), ids, mask) - self._mean) / self._std

    def _tokenize(self, prompts: list[str]) -> Tensor:
        """Return ids and masks, as [B, 2, max_length]. BERT sees the image, so nothing more can be kept."""
        self._notice(prompts, [len(ids) for ids in self._tokenizer(prompts).input_ids])
        batch = self._tokenizer(prompts, padding="max_length", truncation=True, max_length=self._max_length)
        return torch.tensor([batch.input_ids, batch.attention_mask], device=self.network.text.device).transpose(0, 1)


def load_blip(path: Path, head: Head, device: torch.device, dtype: torch.dtype) -> tuple[BlipNetwork, Any]:
    """Load a released state dict, and the tokenizer. A `config.json` or `vocab.txt` beside it replaces BLIP's own."""
    config, vocabulary = path.with_name("config.json"), path.with_name("vocab.txt")
    if not vocabulary.is_file():
        vocabulary = hub.fetch_file(TOKENIZER, "vocab.txt", licence="Apache-2.0")
    from transformers import BertTokenizer

    with reading(vocabulary):
        tokenizer = BertTokenizer(vocab=str(vocabulary))
    with reading(config), empty_weights():
        network = BlipNetwork(head, hub.read_json(config) if config.is_file() else {})
    state = {rename(name): tensor for name, tensor in hub.read_tensors(path).items() if not name.startswith(UNUSED)}
    assign_weights(network, state, path, device, dtype)
    # Scores in half precision would tie, so the head keeps the file's full precision.
    weights = {name: state[f"head.{name}"] for name in network.head.state_dict()}
    assign_weights(network.head, weights, path, device, torch.float32)
    return network, tokenizer


def rename(name: str) -> str:
    """Return `BlipNetwork`'s name for a tensor of a released file."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
