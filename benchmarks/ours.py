"""This package's side of the comparison. Tokens are the likeliest ones, so that both sides do the same search."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.presets import FLOW_GUIDANCE, PRIOR_GUIDANCE, PRIOR_ROWS, PROMPT, Search
from benchmarks.reference import Outputs
from soto_agents import Beam, BestOfN, Lookahead
from soto_agents.base import MAX_BUDGET
from soto_env import Simulator, Task, load_world
from soto_env.models.flextok import FlexTok
from soto_env.protocols import Quality
from soto_env.randomness import derive_seeds, normal


def quality(steps: int) -> Quality:
    return Quality(steps, FLOW_GUIDANCE, apg=True)


class Ours:
    def __init__(self, weights: Path, device: str) -> None:
        self.world = load_world(weights / "prior", device)
        self._spec = {"name": "image-reward", "model": str(weights / "verifier")}
        self.verifier: Any = self.world.verifier(self._spec)
        assert isinstance(self.world.detokenizer, FlexTok) and self.world.prior
        self.tokenizer = self.world.detokenizer

    def simulator(self, **keywords: Any) -> Simulator:
        """Return one with an empty cache of images."""
        return Simulator(self.world, self._spec, temperature=0, guidance=PRIOR_GUIDANCE, branch_at="last", **keywords)

    def flow(self, tokens: Tensor, lengths: list[int], noise: Tensor, steps: int) -> Outputs:
        latents = []
        for part, sizes, start in zip(*map(self._split, (tokens, torch.tensor(lengths), noise)), strict=True):
            own = torch.arange(len(part), device=part.device)
            latents.append(self.tokenizer.sample(part, sizes, start, own, quality(steps)))
        return {"latents": torch.cat(latents)}

    def vae(self, latents: Tensor) -> Outputs:
        return {"pixels": torch.cat([*map(self.tokenizer.codec.decode, self._split(latents))])}

    def score(self, images: Tensor) -> Outputs:
        parts = self._split(images)
        return {"scores": torch.cat([self.verifier.score(part, [Task(PROMPT)] * len(part)) for part in parts])}

    def prior(self, length: int) -> Outputs:
        simulator = self.simulator(num_candidates=PRIOR_ROWS, schedule=[1])
        root = simulator.start([PROMPT])
        simulator.propose(root)
        state = simulator.advance(root[[0] * PRIOR_ROWS], list(range(PRIOR_ROWS)))
        return {"tokens": simulator.extend(state, length - 1).tokens[:, :length]}

    def search(self, settings: dict[str, Any], noise: Tensor) -> Outputs:
        """The seed gives the `noise` that `noise_of` returns."""
        search = Search(**settings)
        agent = {
            "beam": lambda: Beam(width=search.width, children=search.children),
            "lookahead": lambda: Lookahead(width=search.width, children=search.children, lookahead=search.ahead),
            "best-of-n": lambda: BestOfN(samples=search.width),
        }[search.agent]()
        simulator = self.simulator(schedule=search.schedule, quality=quality(search.steps))
        (answer,) = agent.search(simulator, [PROMPT], MAX_BUDGET)
        return {"tokens": torch.tensor(answer.tokens), "scores": torch.tensor([answer.score])}

    def noise_of(self, search: Search) -> Tensor:
        """Return the decoder's noise: one for each sample of best-of-N, and otherwise one in all."""
        turns = torch.arange(search.width if search.agent == "best-of-n" else 1)
        seeds = derive_seeds(torch.zeros_like(turns), turns) * (turns > 0)
        return normal(self.simulator().start([PROMPT] * len(seeds), seeds).root_keys, self.tokenizer.noise_shape)

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.world.config.micro_batch)
