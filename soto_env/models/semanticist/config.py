"""The sizes of Semanticist's networks, which its checkpoints do not record."""

from typing import Self

from pydantic import PositiveInt, model_validator

from soto_env.models.kv_cache import CacheShape
from soto_env.settings import Settings

SLOT_WIDTH = 16


class SemanticistConfig(Settings):
    """The defaults are the released prior, L, and decoder, XL.

    Attributes:
        length: The slots that the prior writes.
        slots: The slots that the decoder reads.
        latent_side: The side of the VAE's latents, and `latent_width` their channels.
    """

    width: PositiveInt = 1024
    depth: PositiveInt = 24
    heads: PositiveInt = 16
    length: PositiveInt = 32
    num_classes: PositiveInt = 1000
    flow_width: PositiveInt = 1536
    flow_depth: PositiveInt = 12
    decoder_width: PositiveInt = 1152
    decoder_depth: PositiveInt = 28
    decoder_heads: PositiveInt = 16
    slots: PositiveInt = 256
    latent_side: PositiveInt = 16
    latent_width: PositiveInt = 16

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.width % self.heads or self.decoder_width % self.decoder_heads:
            raise ValueError("each width must be a multiple of its heads")
        if self.latent_side % 2 or self.length > self.slots:
            raise ValueError("latent_side must be even, and length at most slots")
        return self

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.depth, self.heads, self.width // self.heads, self.length + 1)
