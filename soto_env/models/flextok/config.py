"""The settings of a FlexTok tokenizer, apart from how a checkpoint spells them."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TrunkConfig:
    """The size of a transformer."""

    dim: int
    depth: int
    head_dim: int = 64
    mlp_ratio: float = 4.0

    @property
    def mlp_dim(self) -> int:
        return 2 * int(self.mlp_ratio * self.dim) // 3


@dataclass(frozen=True)
class FlexTokConfig:
    """An ordered tokenizer or, without `registers`, its twin with one token per patch.

    Attributes:
        levels: FSQ levels of each component of a code.
        channels: Channels of the latent.
        patch: Height and width of a patch, in latent pixels.
        grid: Rows and columns of patches.
        causal: Whether the encoder's registers see only earlier ones.
        adaln_sets: 2 if patches and registers are modulated apart, else 1.
        null: What replaces the tokens in the null pass: a learned row for each, a single one, or zeros.
        token_positions: When the decoder adds positions to its token rows: before anything replaces them, after
            masking, after the null replacement too, or never.
    """

    levels: tuple[int, ...]
    channels: int
    patch: tuple[int, int]
    grid: tuple[int, int]
    encoder: TrunkConfig
    decoder: TrunkConfig
    registers: int | None
    causal: bool = True
    adaln_sets: int = 2
    time_features: int = 256
    max_timestep: float = 1000.0
    null: Literal["learned", "single", "zero"] = "learned"
    token_positions: Literal["first", "after_mask", "after_null", "never"] = "first"

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def patch_dim(self) -> int:
        return self.channels * math.prod(self.patch)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return self.channels, self.grid[0] * self.patch[0], self.grid[1] * self.patch[1]

    @property
    def length(self) -> int:
        return self.registers or self.patches

    @property
    def vocab_size(self) -> int:
        return math.prod(self.levels)
