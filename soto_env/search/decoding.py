"""From prefixes to images, decoding equal prefixes once."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from soto_env.protocols import AnyDetokenizer, DecoderCache, Detokenizer, Quality
from soto_env.randomness import normal
from soto_env.search.stateful import StatefulDecoder
from soto_env.tasks import Task


class ImageCache:
    """Keeps the latest images, up to `cache_mb` and one micro-batch."""

    def __init__(self, cache_mb: float) -> None:
        self._capacity = cache_mb * 2**20
        self._images: OrderedDict[Hashable, Tensor] = OrderedDict()

    def get(
        self,
        tokens: Tensor,
        lengths: Tensor,
        root_keys: Tensor,
        contexts: Sequence[Hashable],
        decode: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return fresh images [B, 3, H, W] for one micro-batch of `tokens` [B, N], zero past their `lengths`.

        `contexts` holds whatever else each image depends on. `decode` is given the rows whose images are missing.
        """
        described = torch.cat([root_keys[:, None], lengths[:, None], tokens], 1).cpu().numpy()
        names = [(row.tobytes(), context) for row, context in zip(described, contexts, strict=True)]
        if missing := {name: row for row, name in enumerate(names) if name not in self._images}:
            decoded = decode(torch.tensor(list(missing.values()), device=tokens.device))
            self._images.update(zip(missing, decoded, strict=True))
        images = torch.stack([self._images[name] for name in names])
        # The entries are views. Dropping the oldest first lets go of whole micro-batches.
        for _ in range(len(self._images) - int(self._capacity // images[0].nbytes)):
            self._images.popitem(last=False)
        return images


@dataclass(frozen=True)
class Decoder:
    """Turns micro-batches of prefixes into images, through the cache. `stateful` is set if the detokenizer is."""

    detokenizer: AnyDetokenizer
    stateful: StatefulDecoder | None
    images: ImageCache

    def __call__(
        self,
        tokens: Tensor,
        lengths: Tensor,
        root_keys: Tensor,
        tasks: Sequence[Task],
        quality: Quality,
        cache: DecoderCache | None = None,
    ) -> Tensor:
        """Return images [B, 3, H, W]. A stateful detokenizer renders `cache`, or without one decodes from scratch."""
        stateful = self.stateful

        def decode(rows: Tensor) -> Tensor:
            if stateful is None:
                detokenizer = cast(Detokenizer, self.detokenizer)
                roots, noise_index = root_keys[rows].unique(return_inverse=True)
                noise = normal(roots, detokenizer.noise_shape)
                return detokenizer.decode(tokens[rows], lengths[rows], noise, noise_index, quality)
            if cache is not None:
                return stateful.detokenizer.render(cache[rows], quality)
            prompts = [tasks[row].prompt for row in rows.tolist()]
            return stateful.decode(tokens[rows], lengths[rows], prompts, root_keys[rows])

        # A root's key ignores the prompt's case and spacing, which a stateful detokenizer may read.
        contexts = [(quality, stateful.quality, task.prompt) if stateful else quality for task in tasks]
        return self.images.get(tokens, lengths, root_keys, contexts, decode)


def to_pixels(images: Tensor) -> Tensor:
    """Convert images [B, 3, H, W] in [0, 1] to uint8 [B, H, W, 3]."""
    return (images.float() * 255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous()
