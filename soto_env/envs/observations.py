"""What a policy sees of a state."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from soto_env.search import Simulator, State
from soto_env.search.decoding import to_pixels
from soto_env.tasks import Task

Observation = dict[str, np.ndarray]


def observation_space(simulator: Simulator, task: Task) -> spaces.Dict:
    """Return one row's space. `task` serves to probe the sizes of embeddings and images."""
    settings, detokenizer = simulator.settings, simulator.world.detokenizer
    count, length, top_token = settings.num_candidates, detokenizer.max_length, detokenizer.vocab_size - 1
    features = simulator.token_features(torch.zeros(1, dtype=torch.long, device=simulator.device)).shape[1]
    parts: dict[str, spaces.Space] = {
        "tokens": spaces.Box(0, top_token, (length,), np.int64),
        "length": spaces.Box(0, length, (1,), np.int64),
        "score": _floats(1),
        "prompt_embedding": _floats(simulator.embed_prompts([task.prompt]).shape[1]),
        "candidates": spaces.Box(0, top_token, (count,), np.int64),
        "candidate_logprobs": _floats(count),
        "candidate_features": _floats(count, features),
        "action_mask": spaces.MultiBinary(settings.num_actions),
    }
    if "candidate_scores" in settings.observe:
        parts["candidate_scores"] = _floats(count)
    if "pixels" in settings.observe:
        parts["pixels"] = spaces.Box(0, 255, to_pixels(simulator.draw([task], [0], [()])).shape[1:], np.uint8)
    return spaces.Dict(parts)


def observe_prefixes(simulator: Simulator, state: State) -> Observation:
    """Describe the prefixes and their candidates."""
    proposal = simulator.propose(state)
    parts = {
        "tokens": state.tokens,
        "length": state.lengths[:, None],
        "candidates": proposal.tokens,
        "candidate_logprobs": proposal.logprobs,
        "candidate_features": simulator.token_features(proposal.tokens),
        "action_mask": proposal.mask,
    }
    if "candidate_scores" in simulator.settings.observe:
        parts["candidate_scores"] = _candidate_scores(simulator, state)
    return {name: values.cpu().numpy() for name, values in parts.items()}


def observe_prompts(simulator: Simulator, state: State) -> np.ndarray:
    """Embed each row's prompt, and each distinct prompt once."""
    places: dict[str, int] = {}
    rows = [places.setdefault(task.prompt, len(places)) for task in state.tasks]
    return simulator.embed_prompts(list(places)).cpu().numpy()[rows]


def _candidate_scores(simulator: Simulator, state: State) -> Tensor:
    """The score that each action leads to, and 0 in finished rows."""
    legal = simulator.propose(state).mask[:, : simulator.settings.num_candidates]
    rows, actions = (legal & ~state.done[:, None]).nonzero(as_tuple=True)
    scores = torch.zeros(legal.shape, device=legal.device)
    # No more children at once than there are rows or images in a micro-batch, which bounds the prior's cache.
    size = max(len(state), simulator.micro_batch)
    for start in range(0, len(rows), size):
        parents, chosen = rows[start : start + size], actions[start : start + size]
        scores[parents, chosen] = simulator.score(simulator.advance(state[parents], chosen))
    return torch.where(legal, scores, scores[:, :1])


def _floats(*shape: int) -> spaces.Box:
    limit = float(np.finfo(np.float32).max)  # Gymnasium's checker warns of infinite bounds.
    return spaces.Box(-limit, limit, shape, np.float32)
