"""The decoder of Infinity's VAE."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from soto_env.models.infinity.config import InfinityConfig
from soto_env.models.vqgan import Layers, Residual, Upsample, conv, output_layers, sequence


def build_decoder(config: InfinityConfig) -> nn.Sequential:
    """Return the network from summed codes [B, bits, S, S] to pixels in about [-1, 1]."""
    return sequence(_layers(config.bits, config.channels))


def decoder_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pick the decoder's tensors. The authors read them with or without their wrappers of convolutions and norms."""
    return {
        re.sub(r"^decoder\.|(\.conv|\.norm)+(?=\.(weight|bias)$)", "", name): tensor
        for name, tensor in state.items()
        if name.startswith("decoder.")
    }


def _layers(bits: int, widths: tuple[int, ...]) -> Layers:
    width = widths[-1]
    yield "conv_in", conv(bits, width)
    yield from ((f"mid.block_{index}", Residual(width, width)) for index in (1, 2))
    for level in reversed(range(len(widths))):
        for index in range(3):
            yield f"up.{level}.block.{index}", Residual(width, widths[level])
            width = widths[level]
        if level:
            yield f"up.{level}.upsample", Upsample(width)
    yield from output_layers(width)
