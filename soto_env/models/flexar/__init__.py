"""FlexAR, the autoregressive prior."""

from soto_env.models.flexar.config import FlexARConfig, Norm
from soto_env.models.flexar.labels import class_label
from soto_env.models.flexar.network import FlexAR
from soto_env.models.flexar.prior import FlexARPrior
from soto_env.models.flexar.release import Release, load_flexar, read_release, save_flexar
from soto_env.models.flexar.text import T5Encoder, TextEncoder

__all__ = [
    "FlexAR",
    "FlexARConfig",
    "FlexARPrior",
    "Norm",
    "Release",
    "T5Encoder",
    "TextEncoder",
    "class_label",
    "load_flexar",
    "read_release",
    "save_flexar",
]
