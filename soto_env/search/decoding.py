"""From prefixes to images, decoding equal prefixes once."""

from collections import OrderedDict

import torch
from torch import Tensor

from soto_env.protocols import Detokenizer, Quality
from soto_env.randomness import normal


class Decoder:
    """The only caller of the detokenizer. It keeps the latest images, up to `cache_mb` and one micro-batch."""

    def __init__(self, detokenizer: Detokenizer, cache_mb: float) -> None:
        self.detokenizer = detokenizer
        self._capacity = cache_mb * 2**20
        self._images: OrderedDict[tuple, Tensor] = OrderedDict()

    def __call__(self, tokens: Tensor, lengths: Tensor, root_keys: Tensor, quality: Quality) -> Tensor:
        """Decode one micro-batch of `tokens` [B, N], zero past their `lengths`, into fresh images [B, 3, H, W]."""
        described = torch.cat([root_keys[:, None], lengths[:, None], tokens], 1).cpu().numpy()
        names = [(row.tobytes(), quality) for row in described]
        missing = {name: row for row, name in enumerate(names) if name not in self._images}
        if missing:
            rows = torch.tensor(list(missing.values()), device=tokens.device)
            roots, noise_index = root_keys[rows].unique(return_inverse=True)
            noise = normal(roots, self.detokenizer.noise_shape)
            decoded = self.detokenizer.decode(tokens[rows], lengths[rows], noise, noise_index, quality)
            self._images.update(zip(missing, decoded, strict=True))
        images = torch.stack([self._images[name] for name in names])
        # The entries are views. Dropping the oldest first lets go of whole micro-batches.
        for _ in range(len(self._images) - int(self._capacity // images[0].nbytes)):
            self._images.popitem(last=False)
        return images


def to_pixels(images: Tensor) -> Tensor:
    """Convert images [B, 3, H, W] in [0, 1] to uint8 [B, H, W, 3]."""
    return (images.float() * 255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous()
