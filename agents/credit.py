"""Which tokens deserve the credit or the blame for each part of a verifier's feedback."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

RIDGE = 1.0
REWEIGHTINGS = 2
FLOOR = 0.02  # Keeps a feature that has no weight yet in the running.
PLACED = 0.5  # The prior variance of the weight of a token at one position, beside 1 for that token anywhere.


class Credit:
    """A random draw of what each token adds to a task's score, given some scored sequences.

    Each part of the feedback is regressed on which tokens a sequence has, and on where it has them. Reweighting the
    ridge penalty makes the fit sparse, since a part depends on few tokens. The rarer a token, the noisier its draw.
    """

    def __init__(
        self, sequences: Sequence[Sequence[int]], parts: np.ndarray, noise: float, random: np.random.Generator
    ) -> None:
        """`parts` [n, P] has the scores of the n `sequences`."""
        columns: dict[Hashable, int] = {}
        rows = [[columns.setdefault(key, len(columns)) for key in (*row, *enumerate(row))] for row in sequences]
        present = np.zeros((len(rows), len(columns)))
        np.put_along_axis(present, np.array(rows), 1, 1)
        scales = np.array([PLACED if isinstance(key, tuple) else 1.0 for key in columns])
        weights = _sparse_ridge(present - present.mean(0), parts - parts.mean(0), scales).sum(0)
        weights += noise * random.normal(size=len(columns)) * np.sqrt(scales / (1 + present.sum(0)))
        self._weights: Mapping[Hashable, float] = defaultdict(
            lambda: noise * random.normal(), zip(columns, weights.tolist(), strict=True)
        )

    def of(self, position: int, token: int) -> float:
        return self._weights[token] + self._weights[position, token]


def _sparse_ridge(features: np.ndarray, targets: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Fit each column of `targets` [n, P] to `features` [n, F], in the dual form. Return the weights [P, F]."""
    variances = np.tile(scales, (targets.shape[1], 1))
    for _ in range(1 + REWEIGHTINGS):
        scaled = features * variances[:, None]
        dual = np.linalg.solve(scaled @ features.T + RIDGE * np.eye(len(features)), targets.T[..., None])
        weights = (scaled * dual).sum(1)
        variances = weights**2 + FLOOR
        variances *= 2 * scales / variances.mean(1, keepdims=True)
    return weights
