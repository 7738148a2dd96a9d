"""Says which of a prompt's words a token goes with."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_RANK = 128
THRESHOLDS = (2.0, 5.0)  # In standard deviations of a match with an unrelated word.
GATES = 2 * len(THRESHOLDS)
RIDGE = 0.01  # Keeps the whitening from blowing up directions in which the words barely vary.


class Matcher(nn.Module):
    """A token's *profile* is the mean of the prompts that it was drawn for, and a match is its product with a word.

    Counting gives in one pass what scores would teach slowly. Training then refines the profiles.

    Attributes:
        whitening: [E, R], from a word's vector to its leading principal components, at unit variance.
        profiles: [tokens, R].
    """

    whitening: Tensor

    def __init__(self, tokens: int, size: int) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.zeros(size, min(size, MAX_RANK)))
        self.profiles = nn.Parameter(torch.zeros(tokens, self.whitening.shape[1]))
        self.slopes = nn.Parameter(torch.full((len(THRESHOLDS),), 2.0))
        self.thresholds = nn.Parameter(torch.tensor(THRESHOLDS))

    def words(self, text: Tensor, mask: Tensor) -> Tensor:
        """Return the whitened vectors [B, M, R] of prompts [B, M, E], which are zero where `mask` is false."""
        return text @ self.whitening * mask[..., None]

    def forward(self, words: Tensor, tokens: Tensor) -> Tensor:
        """Return soft gates [B, K, M, GATES] for `tokens` [B, K] and each word.

        They say whether the match passes each threshold, and whether it does so and is also the token's best.
        """
        matches = (F.embedding(tokens, self.profiles) @ words.mT)[..., None]
        passes = ((matches - self.thresholds) * self.slopes).sigmoid()
        return torch.cat([passes, passes * (matches * self.slopes).softmax(2)], 3)

    @torch.no_grad()
    def count(self, text: Tensor, mask: Tensor, tasks: Tensor, tokens: Tensor) -> None:
        """Set the profiles from pairs of `tasks` [P], which index the prompts [T, M, E], and `tokens` [P]."""
        vectors, rank = text[mask].double(), self.whitening.shape[1]
        ridge = (RIDGE * vectors.square().mean() + 1e-6) * torch.eye(vectors.shape[1])
        variances, axes = torch.linalg.eigh(vectors.T @ vectors / len(vectors) + ridge)
        self.whitening.copy_((axes * variances.rsqrt())[:, -rank:])
        words = self.words(text, mask)
        prompts = words.sum(1) - words.sum(1).mean(0)
        with torch.sparse.check_sparse_tensor_invariants():
            pairs = torch.sparse_coo_tensor(
                torch.stack([tokens, tasks]), torch.ones(len(tasks)), (len(self.profiles), len(text))
            )
        # Each profile gets unit length, so its match with an unrelated word has about unit variance.
        self.profiles.copy_(F.normalize(pairs @ prompts, dim=1))
