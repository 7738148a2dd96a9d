"""Refuse a batch of episodes that would not fit in memory, before any of it is built."""

import math
from collections import Counter

import torch
from gymnasium import spaces

from soto_env.errors import SotoError
from soto_env.hub import describe_size
from soto_env.search import Simulator
from soto_env.worlds.memory import free_bytes

# The batched space's bounds, the env's observations and a step's copies came to 9 to 12 times one batch, as measured.
OBSERVATION_COPIES = 12
NODE_BYTES = 5_000  # The Python objects of a `State` of one row.
CANDIDATE_BYTES = 13  # A token, its log-probability and its mask.
LOGIT_BYTES = 8  # A float32 logit, and the copy that guidance or sampling makes.


def check_memory(simulator: Simulator, space: spaces.Dict, rows: int, nodes: int, settings: str) -> None:
    """Refuse `rows` episodes that each observe `space` and hold up to `nodes` prefixes, naming `settings` to lower."""
    observation = sum(math.prod(part.shape or ()) * part.dtype.itemsize for part in space.values() if part.dtype)
    prefix = simulator.memory.row_bytes() + CANDIDATE_BYTES * simulator.settings.num_candidates
    logits = 0 if simulator.settings.prior == "uniform" else LOGIT_BYTES * simulator.world.token_space()[0]
    per_row = Counter({torch.device("cpu"): OBSERVATION_COPIES * observation + NODE_BYTES * (nodes - 1)})
    per_row[simulator.device] += nodes * prefix + logits
    for device, each in per_row.items():
        if rows * each > (free := free_bytes(device)):
            raise SotoError(
                f"{rows:,} rows need about {describe_size(rows * each)} for their observations and prefixes, but "
                f"{device} has {describe_size(free)} left, enough for {int(free // each):,}. Lower {settings}."
            )
