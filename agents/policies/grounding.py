"""Teach a token policy which tokens go with which prompts, from the prior's proposals alone. Nothing is decoded."""

from collections.abc import Sequence

import torch

from soto_agents.policies.tokens import TokenPolicy
from soto_env.randomness import as_seeds, derive_seeds
from soto_env.search import Simulator
from soto_env.tasks import Task

BATCH = 256
DOUBT = 0.5  # The weight of proposals at which a token's counts are believed by half.


@torch.no_grad()
def ground(network: TokenPolicy, simulator: Simulator, tasks: Sequence[Task], episodes: int, seed: int = 0) -> None:
    """Fill in the network's fixed tables from `episodes` plain samples, which take the tasks in turn.

    For each token, the prompts under which it was a candidate are averaged, weighted by its probability. The table's
    leading singular vectors are kept, which pools tokens that mean the same. Rewards would teach this far more slowly.
    """
    device, vocab_size, tasks = simulator.device, len(network.token_keys), tasks[: max(episodes, 1)]
    features = simulator.token_features(torch.arange(vocab_size, device=device))
    network.features.copy_((features - features.mean(0)) / features.std(0, correction=0).clamp_min(1e-6))
    size = simulator.memory.batch(BATCH)
    batches = (tasks[start : start + size] for start in range(0, len(tasks), size))
    prompts = torch.cat([simulator.embed_prompts([task.prompt for task in batch]) for batch in batches])
    spread = prompts.std(0, correction=0)
    network.moments.copy_(torch.stack([prompts.mean(0), spread.clamp_min(max(float(spread.mean()) / 10, 1e-6))]))
    prompts = network.standardise(prompts)

    sums, weights = prompts.new_zeros(vocab_size, prompts.shape[1]), prompts.new_zeros(vocab_size, 1)
    for turns in torch.arange(episodes).split(size) if episodes else ():
        rows = turns % len(tasks)
        state = simulator.start([tasks[row] for row in rows], derive_seeds(as_seeds([seed]), turns))
        proposed = prompts.new_zeros(len(rows), vocab_size)
        for _ in simulator.schedule:
            proposal = simulator.propose(state)
            real = proposal.mask[:, : proposal.tokens.shape[1]]
            proposed.scatter_add_(1, proposal.tokens, proposal.logprobs.exp() * real)
            state = simulator.advance(state, torch.zeros_like(rows))
        sums.addmm_(proposed.T, prompts[rows])
        weights += proposed.sum(0)[:, None]

    means = sums / (weights + DOUBT)
    products = (means.T @ (weights.sqrt() * means)).cpu().double()
    basis = torch.linalg.svd(products).U[:, : network.word_keys.shape[1]].to(means)
    network.word_keys.copy_(basis)
    network.token_keys.copy_(means @ basis)
