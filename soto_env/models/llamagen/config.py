"""The sizes of LlamaGen's networks, which its checkpoints do not record."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from soto_env.models.kv_cache import CacheShape
from soto_env.settings import Settings


class LlamaGenConfig(Settings):
    """The defaults are LlamaGen-L for classes, at 256 pixels.

    Attributes:
        side: The side of the grid of tokens.
        text_width: The text encoder's width, or None for a prior that takes classes.
        channels: The VQGAN's width at each resolution, from the finest.
    """

    width: PositiveInt = 1024
    depth: PositiveInt = 24
    heads: PositiveInt = 16
    side: PositiveInt = 16
    vocab_size: PositiveInt = 16_384
    num_classes: PositiveInt = 1000
    text_width: PositiveInt | None = None
    text_length: PositiveInt = 120
    channels: tuple[PositiveInt, ...] = Field(default=(128, 128, 256, 256, 512), min_length=1)

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % (4 * self.heads) or any(count % 32 for count in self.channels):
            raise ValueError("width must be a multiple of 4 x heads, and channels must be multiples of 32")
        return self

    @property
    def cache_shape(self) -> CacheShape:
        prompt = self.text_length if self.text_width else 1
        return CacheShape(self.depth, self.heads, self.width // self.heads, prompt + self.side**2)
