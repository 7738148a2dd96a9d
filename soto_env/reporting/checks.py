"""Whether a world's models behave like trained ones. A checkpoint can load cleanly and still have been misread."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.protocols import Encodes, Ensemble, PrefixVerifier, Prior, Verifier
from soto_env.reporting.check_pictures import Pictures, can_draw, draw_shapes, resize, sample_pictures
from soto_env.search import Simulator
from soto_env.search.scoring import Scorer
from soto_env.tasks import Task
from soto_env.worlds import World, load_world
from soto_env.worlds.registry import as_upstream
from soto_env.worlds.world import VerifierSpec

MAX_ROUND_TRIP_ERROR = 0.5
MIN_NATS_ABOVE_UNIFORM = 1.0  # Tokens unrelated to a prior pass this over n tokens with a chance of at most e^-n.
MIN_RANKED_RIGHTLY = 0.8
MAX_PIXEL_GAP = {torch.float32: 0.005, torch.bfloat16: 0.05}
MAX_PROBABILITY_GAP = {torch.float32: 0.01, torch.bfloat16: 0.2}
COMPARED_TOKENS = 8


@dataclass(frozen=True)
class Finding:
    """The result of one check. `value` is None if it was skipped, or is not a number."""

    name: str
    status: Literal["pass", "fail", "skip"]
    detail: str
    value: float | None = None

    @classmethod
    def measured(cls, name: str, value: float, passes: bool, detail: str) -> Self:
        return cls(name, "pass" if passes else "fail", detail, value if math.isfinite(value) else None)


class Checker:
    """Runs every check that a world and a verifier allow.

    Attributes:
        shown: Rows of images [B, 3, H, W] to look at, filled by `run`: originals, their round trips, and samples.
    """

    def __init__(self, world: World, verifier: VerifierSpec | None = None, prior: str | None = None) -> None:
        self.world, self._verifier, self.shown = world, verifier, dict[str, Tensor]()
        # Sampling needs no verifier, and one that refuses some tasks must not stop the other checks.
        self.simulator = Simulator(world, "likelihood", num_candidates=1, **({"prior": prior} if prior else {}))
        self._has_prior = self.simulator.settings.prior != "uniform"

    def run(self) -> Iterator[Finding]:
        """Yield the findings as they come. A model that does not load raises `SotoError`."""
        self.simulator.memory.check_models()
        verifier = self.world.verifier(self._verifier)
        members = [member for member, _ in verifier.members] if isinstance(verifier, Ensemble) else [verifier]
        shapes = draw_shapes(self.world.device)
        samples = sample_pictures(self.simulator) if self._has_prior or self.world.holds_prior else None
        # Shapes owe nothing to the prior, so they show which model is at fault. A narrow world has never seen them.
        sets = [shapes] if can_draw(self.simulator, shapes.tasks) else []
        sets += [samples] if samples else []
        if not sets:
            raise SotoError(f"The world {self.world.config.name!r} is checked on its own samples, so it needs a prior.")
        yield self._round_trip(sets[0])
        yield self._published()
        with TemporaryDirectory() as folder:
            for pictures in sets:
                self.shown[pictures.name] = pictures.images
                referenced = pictures.with_references(Path(folder))
                for number, member in enumerate(members, 1):
                    name = f"verifier {number}" if len(members) > 1 else "verifier"
                    yield _ranking(f"{name} on {pictures.name}", member, referenced)
        if self.world.config.family == "flexar":
            yield from self._upstream(sets[-1].tasks[0])

    def _round_trip(self, pictures: Pictures) -> Finding:
        name, tokenizer = f"round trip of {pictures.name}", self.world.detokenizer
        if not isinstance(tokenizer, Encodes):
            return Finding(name, "skip", "the detokenizer has no encoder")
        if not pictures.others():
            return Finding(name, "skip", "the world has only one prompt")
        tasks = pictures.tasks
        images = resize(pictures.images, self.simulator.draw(tasks[:1], [0], [[0]]).shape[-2:])
        # Other noise than the samples had, or a decoder that ignores its tokens would reproduce them.
        seeds = range(len(tasks), 2 * len(tasks))
        again = self.simulator.draw(tasks, seeds, self.simulator.encode(images, tasks).tolist())
        self.shown |= {pictures.name: images, "round trip": again}
        apart = torch.stack([(images[rows] - images).square().mean() for rows in pictures.others()]).mean()
        error = float((again - images).square().mean() / apart)
        detail = f"squared error {error:.2f} of that between two pictures; the limit is {MAX_ROUND_TRIP_ERROR}"
        return Finding.measured(name, error, error <= MAX_ROUND_TRIP_ERROR, detail)

    def _published(self) -> Finding:
        name, published = "published tokens", self.world.config.published
        if published is None or not self._has_prior:
            return Finding(name, "skip", "none are known for this prior" if self._has_prior else "no prior is in use")
        vocab_size, max_length = self.world.token_space()
        if max(published.tokens) >= vocab_size or len(published.tokens) > max_length:
            return Finding(name, "fail", f"they do not fit {max_length} tokens from a vocabulary of {vocab_size}")
        tokens = torch.tensor(published.tokens, device=self.world.device)
        mean = float(self._logprobs(self.world.prior, published.prompt, tokens).gather(1, tokens[:, None]).mean())
        least = MIN_NATS_ABOVE_UNIFORM - math.log(vocab_size)
        return Finding.measured(name, mean, mean >= least, f"mean log-probability {mean:.2f}; {least:.2f} is needed")

    def _upstream(self, task: Task) -> Iterator[Finding]:
        theirs = load_world(as_upstream(self.world.config), self.world.device)
        vocab_size, max_length = self.world.token_space()
        tokens = (torch.arange(1, max_length + 1, device=self.world.device) * 7919) % vocab_size

        def pixel_gap() -> Tensor:
            arguments = [task] * 2, [0, 1], [tokens[:3].tolist(), tokens.tolist()]
            other = Simulator(theirs, "likelihood", prior="uniform").draw(*arguments)
            return (other - self.simulator.draw(*arguments)).abs().mean()

        def probability_gap() -> Tensor:
            ours, other = (self._logprobs(w.prior, task.prompt, tokens[:COMPARED_TOKENS]) for w in (self.world, theirs))
            return (ours.exp() - other.exp()).abs().sum(1).mean() / 2

        comparisons = [
            ("upstream decoder", pixel_gap, MAX_PIXEL_GAP, "mean pixel difference"),
            ("upstream prior", probability_gap, MAX_PROBABILITY_GAP, "total variation"),
        ]
        for name, measure, limits, what in comparisons[: 1 + self._has_prior]:
            try:
                gap, limit = float(measure()), limits[self.world.dtype]
            except (SotoError, torch.OutOfMemoryError) as error:
                yield Finding(name, "skip", str(error).splitlines()[0])
            else:
                yield Finding.measured(name, gap, gap <= limit, f"{what} {gap:.2g}; the limit is {limit}")

    @torch.no_grad()
    def _logprobs(self, prior: Prior | None, prompt: str, tokens: Tensor) -> Tensor:
        """Return the guided log-probabilities [n, V] that precede each of `tokens` [n]."""
        assert prior is not None
        caches = [prior.start([prompt], self.simulator.settings.guidance)]
        for token in tokens[:-1]:
            caches.append(prior.extend(caches[-1], token[None]))
        return torch.cat([prior.logits(cache) for cache in caches]).log_softmax(-1)


@torch.no_grad()
def _ranking(name: str, verifier: Verifier | PrefixVerifier, pictures: Pictures) -> Finding:
    """How often a task's own picture outscores another's. Chance is a half."""
    if isinstance(verifier, PrefixVerifier) or not getattr(verifier, "reads_task", True):
        return Finding(name, "skip", "it does not compare a picture with a task")
    if not pictures.others():
        return Finding(name, "skip", "the world has only one prompt")
    try:
        Scorer(verifier, pictures.images.device).check(pictures.tasks)
    except SotoError as error:
        return Finding(name, "skip", f"it refuses these tasks: {error}")
    own = verifier.score(pictures.images, pictures.tasks)
    others = torch.stack([verifier.score(pictures.images[rows], pictures.tasks) for rows in pictures.others()])
    share = float(((own > others).float() + (own == others) / 2).mean())
    detail = f"the matching picture wins {share:.0%} of {others.numel()} pairs; {MIN_RANKED_RIGHTLY:.0%} is needed"
    return Finding.measured(name, share, share >= MIN_RANKED_RIGHTLY, detail)
