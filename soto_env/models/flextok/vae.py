"""The released tokenizers' VAE, which is diffusers' `AutoencoderKL`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from soto_env.models.checkpoint import empty_weights

GPU_IMAGES = 16  # Decoded at once. Each layer's output takes up to 67 MB an image.


class VAE(nn.Module):
    """A `Codec` without weights, on the meta device. It encodes to the posterior's mean, so tokens are not random.

    The defaults are the released sizes, which a checkpoint does not state.
    """

    def __init__(
        self,
        latent_shape: tuple[int, int, int],
        scale: float,
        block_out_channels: tuple[int, ...] = (128, 256, 512, 512),
        layers_per_block: int = 2,
        norm_num_groups: int = 32,
    ) -> None:
        from diffusers import AutoencoderKL

        super().__init__()
        self.scale = scale
        with empty_weights():
            self.vae: Any = AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * len(block_out_channels),
                up_block_types=("UpDecoderBlock2D",) * len(block_out_channels),
                block_out_channels=block_out_channels,
                layers_per_block=layers_per_block,
                norm_num_groups=norm_num_groups,
                latent_channels=latent_shape[0],
            )
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            self.decode(torch.empty(1, *latent_shape, device="meta"))
        self.decode_flops = float(counter.get_total_flops())

    def encode(self, images: Tensor) -> Tensor:
        return self.vae.encode(images).latent_dist.mean * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        latents = latents / self.scale
        if latents.is_cpu:  # oneDNN's convolutions then need not reorder their inputs.
            parts = [one.contiguous(memory_format=torch.channels_last) for one in latents.split(1)]
        else:
            parts = list(latents.split(batch_sizes(len(latents))))
        return torch.cat([self.vae.decode(part).sample.contiguous() for part in parts])


def batch_sizes(count: int) -> list[int]:
    """Split a batch into powers of two up to `GPU_IMAGES`, since cuDNN plans its convolutions anew for each size."""
    whole, rest = divmod(count, GPU_IMAGES)
    return [GPU_IMAGES] * whole + [2**bit for bit in range(rest.bit_length()) if rest >> bit & 1]
