"""The sizes of a TiTok."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from soto_env.settings import Settings


class TiTokConfig(Settings):
    """The defaults are TiTok-L-32.

    Attributes:
        ordered: Whether the decoder was trained on prefixes. If not, a prefix is padded with id 0.
        side: The side of the grid of patches.
        channels: The convolutional decoder's width at each resolution, from the finest.
    """

    width: PositiveInt = 1024
    depth: PositiveInt = 24
    heads: PositiveInt = 16
    length: PositiveInt = 32
    vocab_size: PositiveInt = 4096
    ordered: bool = False
    side: PositiveInt = 16
    channels: tuple[PositiveInt, ...] = Field(default=(128, 128, 256, 256, 512), min_length=1)

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % self.heads or any(count % 32 for count in self.channels):
            raise ValueError("width must be a multiple of heads, and channels must be multiples of 32")
        return self
