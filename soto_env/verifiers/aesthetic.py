"""LAION's improved aesthetic predictor: a linear head on CLIP ViT-L/14. It ignores the prompt."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from soto_env import hub
from soto_env.models.loading import assign_weights
from soto_env.tasks import Task
from soto_env.verifiers.backbones.embedding import ImageEncoder
from soto_env.verifiers.backbones.open_clip_models import OpenClip
from soto_env.verifiers.inputs import takes_images
from soto_env.verifiers.spec import VerifierOptions

MODEL = "timm/vit_large_patch14_clip_224.openai"
# The author publishes the head on GitHub, so its copy on the hub is pinned to that file.
HEAD = "camenduru/improved-aesthetic-predictor"
HEAD_FILE = "sac+logos+ava1-l14-linearMSE.pth"
HEAD_SHA256 = "21dd590f3ccdc646f0d53120778b296013b096a035a2718c9cb0d511bff0f1e0"
HEAD_WIDTHS = {"0": 1024, "2": 128, "4": 64, "6": 16, "7": 1}


class Aesthetic:
    """A rating from 1 to 10: `weight` [E] times the unit embedding, plus `bias`."""

    reads_task = False

    def __init__(self, encoder: ImageEncoder, weight: Tensor, bias: float) -> None:
        self.encoder = encoder
        self.flops = encoder.flops
        self._weight = weight.to(encoder.device, torch.float32)
        self._bias = bias

    @takes_images
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        return (self.encoder(images) * self._weight).sum(1) + self._bias


class Options(VerifierOptions):
    """`model` is an open_clip repository or folder, and `head` a repository, folder or file."""

    model: str = MODEL
    head: str = HEAD

    def load(self, device: torch.device, dtype: torch.dtype) -> Aesthetic:
        licence, sha256 = ("Apache-2.0", HEAD_SHA256) if self.head == HEAD else (None, None)
        head = hub.fetch_file(self.head, HEAD_FILE, licence=licence, sha256=sha256)
        model = OpenClip.fetch(self.model, "MIT, as OpenAI's CLIP code" if self.model == MODEL else None)
        return Aesthetic(model.image_encoder(device, dtype), *fold_head(head, model.model_cfg["embed_dim"]))


def fold_head(path: Path, width: int) -> tuple[Tensor, float]:
    """Read the head as one weight [width] and bias: its five layers have no activations between them."""
    sizes = [width, *HEAD_WIDTHS.values()]
    layers = {name: nn.Linear(sizes[i], sizes[i + 1], device="meta") for i, name in enumerate(HEAD_WIDTHS)}
    head = nn.ModuleDict({"layers": nn.ModuleDict(layers)})
    assign_weights(head, hub.read_tensors(path), path, torch.device("cpu"), torch.float64)
    weight, bias = torch.ones(1, dtype=torch.float64), 0.0
    for layer in reversed(layers.values()):
        weight, bias = weight @ layer.weight, bias + float(weight @ layer.bias)
    return weight, bias
