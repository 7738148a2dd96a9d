"""Random numbers that are pure functions of a node's key, so they never depend on its row or its batch.

A key is a 64-bit hash of the seed, the prompt and the prefix. Its i-th random number is `mix(key, i)`. Counters from 0
are tokens and give the children's keys; negative ones are for draws.
"""

import hashlib
import math
import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from soto_env.errors import SotoError

_NOISE, _SEED, _CHOICE, _FIRST_DRAW = -1, -2, -3, -4


def mix(keys: Tensor, counters: Tensor | int) -> Tensor:
    """Hash int64 keys with counters, broadcasting: SplitMix64 (Steele et al. 2014) in wrapping arithmetic."""
    x = torch.add(keys, counters + 1, alpha=_signed(0x9E3779B97F4A7C15))
    x = _xor_shift(x, 30).mul_(_signed(0xBF58476D1CE4E5B9))
    x = _xor_shift(x, 27).mul_(_signed(0x94D049BB133111EB))
    return _xor_shift(x, 31)


def prompt_key(prompt: str) -> int:
    """Hash a prompt, ignoring case, spacing and a final full stop."""
    text = " ".join(prompt.casefold().split()).rstrip(". ")
    return _signed(int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()))


def as_seeds(seeds: Iterable[int]) -> Tensor:
    """Check seeds and pack them as int64 [B]."""
    values = list(seeds)
    for seed in values:
        if not hasattr(seed, "__index__") or not 0 <= operator.index(seed) < 2**64:
            raise SotoError(f"A seed must be a whole number from 0 to 2**64 - 1, got {seed!r}.")
    return torch.tensor([_signed(operator.index(seed)) for seed in values], dtype=torch.long)


def derive_seeds(seeds: Tensor, index: Tensor | int = 0) -> Tensor:
    """Return the `index`-th seed that follows from each seed. 53 bits survive any JSON reader."""
    return mix(mix(seeds, _SEED), index) & (2**53 - 1)


def salted(keys: Tensor, salts: Tensor) -> Tensor:
    """Return keys whose draws are independent of those of `keys`, and of those under any other salt."""
    return mix(mix(mix(keys, _SEED), _SEED), salts)


def choose(seeds: Tensor, count: int) -> Tensor:
    """Return a number below `count` for each seed."""
    return mix(seeds, _CHOICE) % count


def uniform(keys: Tensor) -> Tensor:
    """Return a number strictly between 0 and 1 for each key."""
    return _uniform(mix(keys, _CHOICE))


def normal(keys: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return one standard normal tensor for each key, as [B, *shape]."""
    bits = mix(mix(keys, _NOISE)[:, None], torch.arange(math.prod(shape), device=keys.device))
    return (torch.erfinv(2 * _uniform(bits) - 1) * math.sqrt(2)).view(len(keys), *shape)


def draw_distinct(probs: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw `count` <= V tokens a row from `probs` [B, V] without replacement.

    Return the tokens [B, count] in the order drawn, and whether each is real: a row may have fewer tokens of nonzero
    probability. The first is an exact sample, and a smaller `count` gives the start of the same list.

    This is Gumbel top-k as a race, in which token v arrives after an exponential time of rate p(v). It is run over
    sqrt(V) groups and then inside the earliest `count` of them, which is exact because exponential times have no
    memory, and hashes O(count * sqrt(V)) numbers instead of V. Rounding in `probs` changes a race only at a near tie,
    whereas it would move every boundary of an inverse CDF.
    """
    rows, vocab = probs.shape
    size = math.isqrt(vocab - 1) + 1
    groups = -(-vocab // size)
    if groups * size > vocab:
        probs = torch.nn.functional.pad(probs, (0, groups * size - vocab))
    grid = probs.reshape(rows, groups, size)
    places = torch.arange(size, device=probs.device)

    group_times = _exponential(keys, groups * size + places[None, :groups]) / grid.sum(-1)
    starts, early = group_times.topk(min(count, groups), largest=False)
    tokens = (early[..., None] * size + places).flatten(1)
    waits = _exponential(keys, tokens).view(rows, -1, size) / grid.gather(1, early[..., None].expand(-1, -1, size))
    times = (waits - waits.amin(-1, keepdim=True) + starts[..., None]).flatten(1).nan_to_num(math.inf, math.inf)
    times, order = times.topk(count, largest=False)
    return tokens.gather(1, order).clamp_max(vocab - 1), times.isfinite()


def _exponential(keys: Tensor, counters: Tensor) -> Tensor:
    return -_uniform(mix(keys[:, None], _FIRST_DRAW - counters)).log()


def _uniform(bits: Tensor) -> Tensor:
    """Floats strictly between 0 and 1."""
    return ((bits & (2**23 - 1)).float() + 0.5) / 2**23


def _xor_shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(2 ** (64 - bits) - 1).bitwise_xor_(x)  # The mask undoes the sign extension.


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
