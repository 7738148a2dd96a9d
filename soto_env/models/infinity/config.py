"""The sizes of Infinity's networks, which its checkpoints do not record."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from soto_env.settings import Settings

SIDES = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64)


class InfinityConfig(Settings):
    """The defaults are Infinity-2B at 1,024 pixels.

    Attributes:
        chunks: The number of equal groups in which the checkpoint stores its blocks.
        scales: How many of `SIDES` an image has.
        bits: The bits at each position of a scale.
        channels: The VAE's width at each resolution, from the finest.
    """

    width: PositiveInt = 2048
    depth: PositiveInt = 32
    heads: PositiveInt = 16
    chunks: PositiveInt = 8
    scales: int = Field(default=len(SIDES), ge=1, le=len(SIDES))
    bits: PositiveInt = 32
    text_width: PositiveInt = 2048
    text_length: PositiveInt = 512
    channels: tuple[PositiveInt, ...] = Field(default=(128, 256, 512, 512, 512), min_length=1)

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % (4 * self.heads) or self.depth % self.chunks or any(count % 32 for count in self.channels):
            raise ValueError("width must be a multiple of 4 x heads, depth of chunks, and channels of 32")
        return self

    @property
    def sides(self) -> tuple[int, ...]:
        return SIDES[: self.scales]
