"""The settings of a FlexAR network."""

from dataclasses import dataclass
from typing import Literal

from soto_env.errors import SotoError

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """RMSNorm or LayerNorm. Only a LayerNorm can have a bias."""

    kind: Literal["rms", "layer"] = "rms"
    eps: float = 1e-6
    gain: bool = True
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class FlexARConfig:
    """A decoder-only transformer, conditioned on text (`text_width`) or on a class (`num_classes`).

    Attributes:
        mlp_width: The hidden width F of each block's MLP; about 8/3 of `width` when gated.
        text_width: The width E of the text encoder's output.
        bias: Biases in the MLPs and in attention's output projections.
        qk_scale: The factor on self-attention's scores, if not the inverse root of the head size.
        positions: A learned table of positions.
        final_norm: `norm` after the last block.
        head_norm: A LayerNorm before the head, after `final_norm`.
    """

    vocab_size: int
    max_length: int
    width: int
    depth: int
    heads: int
    mlp_width: int
    text_width: int | None = None
    num_classes: int | None = None
    norm: Norm = Norm()
    gated: bool = True
    activation: Activation = "silu"
    bias: bool = False
    qkv_bias: bool = False
    qk_norm: Norm | None = None
    qk_scale: float | None = None
    cross_qkv_bias: bool = False
    cross_qk_norm: Norm | None = None
    text_activation: Activation = "gelu_tanh"
    text_bias: bool = False
    positions: bool = True
    final_norm: bool = True
    head_norm: bool = False
    head_bias: bool = False

    def __post_init__(self) -> None:
        if (self.text_width is None) == (self.num_classes is None):
            raise SotoError("FlexAR needs exactly one of text_width and num_classes")
        if self.heads < 1 or self.width % self.heads:
            raise SotoError(f"FlexAR's width {self.width} does not divide into {self.heads} heads")

    @property
    def head_size(self) -> int:
        return self.width // self.heads
