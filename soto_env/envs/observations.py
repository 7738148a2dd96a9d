"""What a policy sees of a state."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from soto_env.search import Simulator, State
from soto_env.search.decoding import to_pixels
from soto_env.search.frontier import Frontier, Tree
from soto_env.tasks import Task

Observation = dict[str, np.ndarray]

_NODE_FLOATS = ("node_logprobs", "node_scores", "node_previews", "parent_scores")
_NODE_FLAGS = ("node_finished", "node_scored", "node_previewed", "parent_scored")


def observation_space(simulator: Simulator, task: Task) -> spaces.Dict:
    """Return one row's space. `task` serves to probe the sizes of embeddings and images."""
    settings, detokenizer = simulator.settings, simulator.world.detokenizer
    count, length, top_token = settings.num_candidates, detokenizer.max_length, detokenizer.vocab_size - 1
    parts: dict[str, spaces.Space] = {
        "tokens": spaces.Box(0, top_token, (length,), np.int64),
        "length": spaces.Box(0, length, (1,), np.int64),
        "score": _floats(1),
        "prompt_embedding": _floats(simulator.embed_prompts([task.prompt]).shape[1]),
        "candidates": spaces.Box(0, top_token, (count,), np.int64),
        "candidate_logprobs": _floats(count),
        "candidate_features": _floats(count, _feature_size(simulator)),
        "action_mask": _flags(settings.num_actions),
    }
    if "candidate_scores" in settings.observe:
        parts["candidate_scores"] = _floats(count)
    if "pixels" in settings.observe:
        parts["pixels"] = spaces.Box(0, 255, to_pixels(simulator.draw([task], [0], [()])).shape[1:], np.uint8)
    return spaces.Dict(parts)


def observe_start(simulator: Simulator, roots: State) -> Observation:
    """Describe empty prefixes, leaving out `pixels`, which start black."""
    score, prompts = np.zeros((len(roots), 1), np.float32), observe_prompts(simulator, roots.tasks)
    return observe_prefixes(simulator, roots) | {"score": score, "prompt_embedding": prompts}


def step_prefixes(
    simulator: Simulator, state: State, observation: Observation, actions: np.ndarray
) -> tuple[State, Observation]:
    """Play a legal action in each unfinished row, and return the next state and its observation.

    The `score`, `pixels` and `feedback` of `observation` are updated in place, so pass a copy of any that must be
    kept. The last two are computed only if it has them.
    """
    settings = simulator.settings
    state = simulator.advance(state, actions)
    grew, done = actions < settings.num_candidates, state.done.cpu().numpy()
    scores, pixels = observation["score"][:, 0], observation.get("pixels")
    feedback = observation.get("feedback")
    due = grew if settings.reward == "delta" else done
    if "candidate_scores" in settings.observe and feedback is None:
        # The new prefix's score is known and paid for, so it is used unless the row has stopped.
        known = due & grew
        scores[known] = observation["candidate_scores"][known, actions[known]]
        due = due & ~grew
    if pixels is not None and (grew & ~due).any():
        pixels[grew & ~due] = simulator.pixels(state[grew & ~due]).cpu().numpy()
    if due.any():
        result = simulator.evaluate(state[due], pixels=pixels is not None, feedback=feedback is not None)
        scores[due] = result.total.cpu().numpy()
        if pixels is not None and result.pixels is not None:
            pixels[due] = result.pixels.cpu().numpy()
        if feedback is not None and result.feedback is not None:
            feedback[due] = np.fromiter(result.feedback, object)
    return state, observation | observe_prefixes(simulator, state)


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


def observe_prompts(simulator: Simulator, tasks: Sequence[Task]) -> np.ndarray:
    """Embed each task's prompt, and each distinct prompt once."""
    places: dict[str, int] = {}
    rows = [places.setdefault(task.prompt, len(places)) for task in tasks]
    return simulator.embed_prompts(list(places)).cpu().numpy()[rows]


def frontier_space(frontier: Frontier, task: Task) -> spaces.Dict:
    """Return one row's space in `SoTo/Search-v0`."""
    simulator, size = frontier.simulator, frontier.size
    length, top_token = simulator.world.detokenizer.max_length, simulator.world.detokenizer.vocab_size - 1
    parts: dict[str, spaces.Space] = {
        "node_tokens": spaces.Box(0, top_token, (size, length), np.int64),
        "node_lengths": spaces.Box(0, length, (size,), np.int64),
        "node_children": spaces.Box(0, simulator.settings.num_candidates, (size,), np.int64),
        "node_ages": spaces.Box(0, frontier.max_steps + 1, (size,), np.int64),
        "node_features": _floats(size, _feature_size(simulator)),
        "score": _floats(1),
        "answered": _flags(1),
        "budget_left": _floats(1),
        "steps_left": spaces.Box(0, frontier.max_steps, (1,), np.int64),
        "prompt_embedding": _floats(simulator.embed_prompts([task.prompt]).shape[1]),
        "action_mask": _flags(frontier.num_actions),
    }
    parts |= {name: _floats(size) for name in _NODE_FLOATS}
    parts |= {name: _flags(size) for name in ("node_mask", *_NODE_FLAGS)}
    return spaces.Dict(parts)


def observe_trees(frontier: Frontier, trees: Sequence[Tree]) -> Observation:
    """Describe each tree's frontier, with zeros in empty slots."""
    simulator, nodes = frontier.simulator, np.stack([tree.nodes for tree in trees])
    used = nodes["ids"] > 0
    features = simulator.token_features(torch.tensor(nodes["chosen"].copy(), device=simulator.device)).cpu().numpy()
    copied = ("node_tokens", "node_lengths", "node_children", *_NODE_FLOATS, *_NODE_FLAGS)
    return {name: nodes[name.removeprefix("node_")].copy() for name in copied} | {
        "node_mask": used,
        "node_ages": (nodes["ids"].max(1, keepdims=True) - nodes["ids"]) * used,
        "node_features": features * (nodes["lengths"] > 0)[..., None],
        "score": np.array([[tree.score] for tree in trees], np.float32),
        "answered": np.array([[tree.answer is not None] for tree in trees]),
        "budget_left": np.array([[frontier.settings.budget - frontier.spent(tree)] for tree in trees], np.float32),
        "steps_left": np.array([[frontier.max_steps - tree.steps] for tree in trees]),
        "action_mask": frontier.legal(trees),
    }


def _feature_size(simulator: Simulator) -> int:
    return simulator.token_features(torch.zeros(1, dtype=torch.long, device=simulator.device)).shape[1]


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


def _flags(count: int) -> spaces.Box:
    return spaces.Box(0, 1, (count,), np.int8)  # Wrappers that normalise or stack observations refuse `MultiBinary`.
