"""CycleReward (Bahng et al., 2025): image-text alignment learned from cycle consistency. Scores are unbounded."""

import torch
from torch import nn

from soto_env import hub
from soto_env.verifiers.backbones.blip import SAFETENSORS, BlipReward, load_blip
from soto_env.verifiers.spec import VerifierOptions

MAX_LENGTH = 128
RELEASED = ("CycleReward-Combo.pth", "CycleReward-I2T.pth", "CycleReward-T2I.pth")


def head(layers: list[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*(part for layer in layers[:-1] for part in (layer, nn.GELU())), layers[-1])


class Options(VerifierOptions):
    """`model` is a repository, a folder, or a `CycleReward-*.pth` file from the authors' GitHub release.

    The default is a third party's safetensors copy, the one that the SoTo paper's code uses.
    """

    model: str = "NagaSaiAbhinay/CycleReward-Combo"

    def load(self, device: torch.device, dtype: torch.dtype) -> BlipReward:
        path = hub.fetch_file(self.model, (*SAFETENSORS, *RELEASED))
        return BlipReward("cycle-reward", *load_blip(path, head, device, dtype), MAX_LENGTH)
