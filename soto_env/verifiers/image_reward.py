"""ImageReward (Xu et al., 2023): human preference for an image given its prompt, about standard normal."""

import torch
from torch import nn

from soto_env import hub
from soto_env.verifiers.backbones.blip import SAFETENSORS, BlipReward, load_blip
from soto_env.verifiers.spec import VerifierOptions

MAX_LENGTH = 35
MEAN, STD = 0.16717362830052426, 1.0333394966054072


def head(layers: list[nn.Module]) -> nn.Sequential:
    """The head has no activations. The gaps are where training had dropout."""
    gap = nn.Identity()
    return nn.Sequential(layers[0], gap, layers[1], gap, layers[2], gap, layers[3], layers[4])


class Options(VerifierOptions):
    """`model` is a repository or folder that holds `ImageReward.pt`, or that file."""

    model: str = "zai-org/ImageReward"

    def load(self, device: torch.device, dtype: torch.dtype) -> BlipReward:
        licence = "Apache-2.0" if self.model == Options().model else None
        path = hub.fetch_file(self.model, ("ImageReward.pt", *SAFETENSORS), licence=licence)
        return BlipReward("image-reward", *load_blip(path, head, device, dtype), MAX_LENGTH, MEAN, STD)
