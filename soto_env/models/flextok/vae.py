"""The released tokenizers' VAE, which is diffusers' `AutoencoderKL`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from soto_env.models.checkpoint import empty_weights
from soto_env.models.flextok.convolutions import upsample, winograd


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
        if latents.is_cpu and not latents.requires_grad:
            return torch.cat([self._decode_on_cpu(one) for one in (latents / self.scale).split(1)])
        return self.vae.decode(latents / self.scale).sample

    @torch.no_grad()
    def _decode_on_cpu(self, latent: Tensor) -> Tensor:
        """`AutoencoderKL.decode` with fewer products, the channels last, and fewer copies of up to 67 MB."""
        decoder = self.vae.decoder
        x = decoder.mid_block(decoder.conv_in(self.vae.post_quant_conv(latent)))
        x = x.contiguous(memory_format=torch.channels_last)
        for block in decoder.up_blocks:
            for resnet in block.resnets:
                inner = winograd(F.silu(resnet.norm1(x), inplace=True), resnet.conv1)
                inner = winograd(F.silu(resnet.norm2(inner), inplace=True), resnet.conv2)
                x = inner.add_(x if resnet.conv_shortcut is None else resnet.conv_shortcut(x))
            for upsampler in block.upsamplers or ():
                x = upsample(x, upsampler.conv)
        return decoder.conv_out(F.silu(decoder.conv_norm_out(x), inplace=True)).contiguous()
