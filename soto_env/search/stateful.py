"""Running a stateful detokenizer, in which a child continues its parent's decode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from soto_env.protocols import DecoderCache, Quality, StatefulDetokenizer
from soto_env.search.batching import MicroBatches


@dataclass(frozen=True)
class StatefulDecoder:
    """Takes a stateful detokenizer's steps at one quality, in micro-batches."""

    detokenizer: StatefulDetokenizer
    quality: Quality
    micro_batch: int
    batches: MicroBatches

    @property
    def passes(self) -> int:
        """The network passes of one step."""
        return 1 if self.quality.guidance == 1 else 2

    def start(self, prompts: Sequence[str], root_keys: Tensor) -> DecoderCache:
        """Return the cache of an empty prefix for each prompt."""
        return self.detokenizer.start(prompts, root_keys, self.quality)

    def prepare(self, cache: DecoderCache, like: Tensor) -> DecoderCache:
        """Do the work that siblings share. `like` is any tensor with an entry for each row."""
        return self._split(cache, like, lambda part, _: self.detokenizer.prepare(part))

    def extend(self, cache: DecoderCache, tokens: Tensor) -> DecoderCache:
        """Append `tokens` [B] to prepared rows."""
        return self._split(cache, tokens, self.detokenizer.extend)

    def decode(self, tokens: Tensor, lengths: Tensor, prompts: Sequence[str], root_keys: Tensor) -> Tensor:
        """Decode `tokens` [B, N] from scratch. Rows that begin alike share those steps."""
        device, ids, ends = tokens.device, tokens.cpu().numpy(), lengths.cpu().numpy()
        roots = np.stack([np.unique(prompts, return_inverse=True)[1], root_keys.cpu().numpy()], 1)
        _, first, nodes = np.unique(roots, axis=0, return_index=True, return_inverse=True)
        cache = self.start([prompts[row] for row in first], root_keys[torch.as_tensor(first, device=device)])

        # `rows` are the unfinished rows, and `nodes` gives each one's row in the cache.
        rows, nodes, images = np.arange(len(ids)), nodes.ravel(), dict[int, Tensor]()
        for length in range(ends.max() + 1):
            if (finished := ends[rows] == length).any():
                shown = cache[torch.as_tensor(nodes[finished], device=device)]
                images.update(zip(rows[finished], self.detokenizer.render(shown, self.quality), strict=True))
                rows, nodes = rows[~finished], nodes[~finished]
            if len(rows):
                steps, nodes = np.unique(np.stack([nodes, ids[rows, length]], 1), axis=0, return_inverse=True)
                (parents, chosen), nodes = torch.as_tensor(steps.T.copy(), device=device), nodes.ravel()
                parents, places = parents.unique(return_inverse=True)
                cache = self.extend(self.prepare(cache[parents], parents)[places], chosen)
        return torch.stack([images[row] for row in range(len(ids))])

    def _split(
        self, cache: DecoderCache, values: Tensor, work: Callable[[DecoderCache, Tensor], DecoderCache]
    ) -> DecoderCache:
        rows = torch.arange(len(values), device=values.device)
        parts = self.batches.map(lambda part: work(cache[rows[part]], values[part]), len(rows), self.micro_batch)
        return self.detokenizer.join(parts) if len(parts) > 1 else parts[0] if parts else cache
