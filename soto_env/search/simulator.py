"""The dynamics, once: every env and agent is made of these calls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.isolation import isolated
from soto_env.protocols import Prior, Quality, StatefulDetokenizer
from soto_env.randomness import as_seeds, mix, prompt_key
from soto_env.search.batching import MicroBatches
from soto_env.search.candidates import Sampler
from soto_env.search.config import EnvSettings, schedule_lengths
from soto_env.search.decoding import Decoder, ImageCache, to_pixels
from soto_env.search.ledger import Account, Costs, Ledger, Price
from soto_env.search.scoring import Scorer, Scores
from soto_env.search.state import Batch, CacheOwners, Proposal, State, join, merge
from soto_env.search.stateful import StatefulDecoder
from soto_env.settings import check_names
from soto_env.settings import merge as merge_settings
from soto_env.tasks import Task, check_each
from soto_env.worlds import World, load_world
from soto_env.worlds.memory import Memory
from soto_env.worlds.world import VerifierSpec, without_cached

MAX_PROMPT_CHARACTERS = 10_000
KEYWORDS = ("world", "verifier", "device", *EnvSettings.model_fields)

B = TypeVar("B", bound=Batch)
Actions = Tensor | np.ndarray | Sequence[int]


class Simulator:
    """Batched dynamics over explicit states. It takes the env's keywords, and loads each model when first needed.

    Attributes:
        keywords: The keywords as given. `settings` adds the world's defaults to them.
        ledger: What all calls have cost.
    """

    def __init__(
        self,
        /,
        world: str | Path | World = "sprites",
        verifier: VerifierSpec | None = None,
        device: str | torch.device | None = None,
        **keywords: Any,
    ) -> None:
        check_names(keywords, KEYWORDS)
        self.world = load_world(world, device)
        self.device = self.world.device
        self.settings = EnvSettings.resolve(self.world.config, keywords)
        self.keywords: dict[str, Any] = {"world": world, "verifier": verifier, "device": device, **keywords}
        self.quality, self.micro_batch = self.settings.quality, self.settings.micro_batch
        self.ledger = Ledger()
        self._source: Simulator | None = None  # The simulator that this is a variant of.
        self._batches, self._images = MicroBatches(), ImageCache(self.settings.cache_mb)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out the models and the cached images. It gets the models from its world."""
        return without_cached(self) | {"_images": ImageCache(self.settings.cache_mb)}

    @property
    def given(self) -> dict[str, Any]:
        """The `keywords` that are among the `settings`: the strongest layer of them."""
        return {name: value for name, value in self.keywords.items() if name in EnvSettings.model_fields}

    def variant(self, **keywords: Any) -> "Simulator":
        """Return a simulator with other `settings`. It shares the models, ledger and images, but not the states."""
        check_names(keywords, EnvSettings.model_fields)
        other = Simulator(
            self.world, self.keywords["verifier"], self.keywords["device"], **merge_settings(self.given, keywords)
        )
        other.keywords["world"] = self.keywords["world"]
        other.ledger, other._images, other._source = self.ledger, self._images, self._source or self
        other._batches = self._batches
        return other

    @cached_property
    def schedule(self) -> tuple[int, ...]:
        """The prefix's length after each step."""
        return schedule_lengths(self.settings.schedule, self.world.detokenizer.max_length)

    @cached_property
    @isolated
    def costs(self) -> Costs:
        """The price list."""
        scorer = self._scorer
        return Costs(
            self.world.detokenizer, self._prior, self._guidance, self.quality, scorer.flops, scorer.needs_images
        )

    @cached_property
    def memory(self) -> Memory:
        """What fits on the device. An agent asks it before holding many prefixes."""
        return Memory(self.world.footprint(self.settings.prior != "uniform"), self._guidance, self.device)

    def price(self, lengths: np.ndarray | int, quality: Quality | None = None) -> Price:
        """Return the FLOPs of the next step from prefixes of these lengths, with its children scored at `quality`."""
        costs, starts = self.costs, np.asarray(lengths)
        ends = np.maximum(self._step_ends(starts), starts)
        chosen = np.minimum(starts + 1, ends) if self.settings.branch_at == "first" else ends
        propose = costs.drawing(starts, chosen) + costs.appending(starts, np.maximum(chosen - 1, starts))
        return Price(propose, costs.grow(starts, ends) - propose, costs.score(ends, quality))

    @isolated
    def prepare(self, tasks: Iterable[Task | str]) -> list[Task]:
        """Check tasks, raising `SotoError` before any model work, and return them as the world completes them."""
        given = [task if isinstance(task, Task) else Task(task) for task in tasks]
        if not given:
            raise SotoError("There are no prompts.")
        check_each(given, _check_prompt)
        self.memory.check_models()
        distinct = dict.fromkeys(given)
        prepared = dict(zip(distinct, check_each(distinct, self.world.prepare), strict=True))
        scorer = self._scorer
        check_each(distinct, lambda task: scorer.check([prepared[task]]))
        return [prepared[task] for task in given]

    @isolated
    def start(self, tasks: Iterable[Task | str], seeds: Tensor | Iterable[int] | int = 0) -> State:
        """Return an empty prefix for each task, under one seed or one each, and open its account."""
        prepared, sampler = self.prepare(tasks), self._sampler
        with self.ledger.timing():
            tokens = torch.zeros(len(prepared), self.world.detokenizer.max_length, dtype=torch.long, device=self.device)
            zeros = tokens[:, 0].clone()
            roots = State(
                tokens=tokens,
                lengths=zeros,
                logprobs=zeros.float(),
                done=zeros.bool(),
                actions=tokens - 1,
                seeds=zeros,
                root_keys=zeros,
                keys=zeros,
                accounts=np.array([Account(task) for task in prepared]),
                cache=sampler.start([task.prompt for task in prepared], self.device),
            )
            return self.reseed(roots, seeds)

    @isolated
    def reseed(self, roots: State, seeds: Tensor | Iterable[int] | int) -> State:
        """Give empty prefixes other seeds, and so other candidates and noise. They keep their accounts."""
        if not isinstance(seeds, Tensor):
            seeds = as_seeds(seeds if isinstance(seeds, Iterable) else [seeds] * len(roots))
        if seeds.shape != (len(roots),):
            raise SotoError(f"Expected {len(roots)} seeds, got shape {list(seeds.shape)}.")
        if roots.lengths.any():
            raise SotoError("Only empty prefixes can take another seed.")
        seeds = seeds.to(self.device)
        keys = mix(torch.tensor([prompt_key(task.prompt) for task in roots.tasks], device=self.device), seeds)
        cache = self._stateful.start([task.prompt for task in roots.tasks], keys) if self._stateful else None
        return replace(roots, seeds=seeds, root_keys=keys, keys=keys, proposal=None, decoder_cache=cache)

    @isolated
    def propose(self, state: State) -> Proposal:
        """Return each row's candidates. They are drawn and charged once, so propose first and fork afterwards."""
        if state.proposal is not None:
            return state.proposal
        with self.ledger.timing():
            proposal = self._branch(
                _host(state.done), lambda r: self._no_moves(state[r]), lambda r: self._moves(state[r])
            )
            if self.settings.stop_action:
                can_stop = (state.lengths > 0) & ~state.done
                proposal = replace(proposal, mask=torch.cat([proposal.mask, can_stop[:, None]], 1))
        object.__setattr__(state, "proposal", proposal)  # A memo: what the state stands for does not change.
        return proposal

    @isolated
    def advance(self, state: State, actions: Actions) -> State:
        """Take one step in each row. A masked action plays action 0, and finished rows stay as they are."""
        chosen = torch.as_tensor(self.check_actions(actions, len(state)), device=self.device)[:, None]
        proposal = self.propose(state)
        with self.ledger.timing():
            chosen = chosen * proposal.mask.gather(1, chosen)
            step = (state.actions >= 0).sum(1, keepdim=True).clamp_max(state.actions.shape[1] - 1)
            history = torch.where(state.done[:, None], state.actions, state.actions.scatter(1, step, chosen))
            stays = _host(state.done | (chosen[:, 0] == self.settings.num_candidates))
            moved = self._branch(stays, lambda r: self._stay(state[r]), lambda r: self._move(proposal[r], chosen[r]))
            return replace(moved, actions=history)

    @isolated
    def extend(self, state: State, count: int) -> State:
        """Look ahead: add up to `count` of the likeliest tokens to each row. The result is for scoring only."""
        with self.ledger.timing():
            lengths = _host(state.lengths)
            targets = np.minimum(lengths + count, state.tokens.shape[1])
            return self._stay(self._sampler.fill(state, lengths, targets, greedy=True))

    def score(self, state: State, quality: Quality | None = None) -> Tensor:
        """Decode and score each prefix, as [B]. A lower `quality` gives a cheaper preview."""
        return self.evaluate(state, quality).total

    @isolated
    def evaluate(self, state: State, quality: Quality | None = None, pixels: bool = False) -> Scores:
        """Like `score`, with each ensemble member's score and, if asked for, the pictures."""
        if not state.logprobs.isfinite().all():
            raise SotoError("The prior returned logits that are not numbers.")
        scorer, costs = self._scorer, self.costs
        with self.ledger.timing():
            state = replace(state, cache=None, proposal=None)
            members = state.logprobs.new_empty(len(state), len(scorer.members))
            by_length = state.lengths.argsort(stable=True)  # Short prefixes decode faster among themselves.

            def score(rows: slice) -> list[Tensor]:
                part = state[by_length[rows]]
                images = self._decode(part, quality) if pixels or scorer.needs_images else None
                shown = [to_pixels(images)] if pixels and images is not None else []
                members[by_length[rows]] = scorer(images, part.tasks, part.logprobs, part.lengths)
                if images is not None:
                    self._charge_decode(part, quality)
                self.ledger.verifier_images += len(part) * scorer.needs_images
                self.ledger.charge(part.accounts, costs.verify)
                return shown

            shown = [*chain.from_iterable(self._batches.map(score, len(state), self.micro_batch))]
            pictures = torch.cat(shown)[by_length.argsort()] if shown else None
            return Scores(scorer.total(members, state.tasks), members, pictures)

    @isolated
    def pixels(self, state: State) -> Tensor:
        """Decode each prefix without scoring it, as uint8 [B, H, W, 3]."""
        with self.ledger.timing():
            state = replace(state, cache=None, proposal=None)
            parts = self._batches.map(lambda r: to_pixels(self._decode(state[r], None)), len(state), self.micro_batch)
            self._charge_decode(state, None)
            return torch.cat(parts)

    @isolated
    def draw(self, tasks: Sequence[Task], seeds: Iterable[int], prefixes: Sequence[Sequence[int]]) -> Tensor:
        """Decode prefixes of prepared tasks as [B, 3, H, W], free of charge: for viewers and judges, not for agents."""
        size = self.world.detokenizer.max_length
        tokens = torch.tensor([[*prefix, *[0] * (size - len(prefix))] for prefix in prefixes], device=self.device)
        lengths = torch.tensor([len(prefix) for prefix in prefixes], device=self.device)
        keys = mix(torch.tensor([prompt_key(task.prompt) for task in tasks]), as_seeds(seeds)).to(self.device)

        def decode(rows: slice) -> Tensor:
            return self._decoder(tokens[rows], lengths[rows], keys[rows], tasks[rows], self.quality)

        return torch.cat(self._batches.map(decode, len(tokens), self.micro_batch))

    @isolated
    def encode(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        """Return the tokens [B, N] of images [B, 3, H, W] of the world's own size, free of charge: not for agents."""
        if (encode := getattr(self.world.detokenizer, "encode", None)) is None:
            raise SotoError(f"The world {self.world.config.name!r} cannot encode images.")
        images = images.to(self.device)
        if self._stateful is None:
            return encode(images)
        keys = torch.zeros(len(tasks), dtype=torch.long, device=self.device)
        return encode(images, self._stateful.start([task.prompt for task in tasks], keys))

    @isolated
    def order(self, members: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Compare candidates within their `groups` [B] as the verifier asks, given `Scores.members`.

        Return the rows [B], by group and then best first, and the place of each within its group, from 0.
        """
        return self._scorer.order(members, groups)

    @isolated
    def join(self, states: Sequence[State]) -> State:
        """Concatenate the rows of states."""
        return join(states, self._owners)

    def spent(self, state: State) -> list[float]:
        """Return what has been spent on each row's task, in units of budget."""
        return [self.costs.in_units(account.flops) for account in state.accounts]

    @isolated
    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Describe prompts to a policy, as [B, E]."""
        return self.world.embed_prompts(prompts, self._prior).float()

    @isolated
    def token_features(self, tokens: Tensor) -> Tensor:
        """Describe tokens [...] to a policy, as [..., F]."""
        return self.world.detokenizer.token_features(tokens).float()

    @isolated
    def state_features(self, state: State) -> Tensor | None:
        """Describe a stateful decoder's state in each row to a policy, as [B, ...]. Other worlds give None."""
        if self._stateful is None or state.decoder_cache is None:
            return None
        return self._stateful.detokenizer.state_features(state.decoder_cache).float()

    def check_actions(self, actions: Actions, rows: int, count: int | None = None) -> np.ndarray:
        """Return `actions` as int64 [rows], or raise `SotoError`. `count` is the size of another action space."""
        try:
            values = _host(actions) if isinstance(actions, Tensor) else np.asarray(actions)
        except ValueError:
            raise SotoError(f"Expected integer actions of shape [{rows}], got {actions!r:.80}.") from None
        count = count or self.settings.num_actions
        if values.shape != (rows,) or values.dtype.kind not in "iu":
            raise SotoError(f"Expected integer actions of shape [{rows}], got {values.dtype} {list(values.shape)}.")
        if (wrong := values[(values < 0) | (values >= count)]).size:
            raise SotoError(f"Actions go from 0 to {count - 1}, got {wrong[0]}.")
        return values.astype(np.int64)

    def _moves(self, state: State) -> Proposal:
        lengths = _host(state.lengths)
        if self.settings.branch_at == "last":
            stems = self._step_ends(lengths) - 1
            state, lengths = self._sampler.fill(state, lengths, stems), stems
        return self._sampler.candidates(state, lengths, self.settings.num_candidates)

    def _no_moves(self, state: State) -> Proposal:
        zeros = state.tokens.new_zeros(len(state), self.settings.num_candidates)
        only_first = zeros + torch.arange(zeros.shape[1], device=self.device) == 0
        return Proposal(zeros, zeros.float(), only_first, replace(state))

    def _move(self, proposal: Proposal, chosen: Tensor) -> State:
        lengths = _host(proposal.stem.lengths)
        tokens, logprobs = (values.gather(1, chosen)[:, 0] for values in (proposal.tokens, proposal.logprobs))
        child = self._sampler.append(proposal.stem, lengths, tokens, logprobs)
        child = self._sampler.fill(child, lengths + 1, self._step_ends(lengths))
        return replace(child, done=child.lengths == self.schedule[-1])

    def _stay(self, state: State) -> State:
        return replace(state, done=torch.ones_like(state.done), proposal=None)

    def _step_ends(self, lengths: np.ndarray) -> np.ndarray:
        return np.asarray((*self.schedule, self.schedule[-1]))[np.searchsorted(self.schedule, lengths, side="right")]

    def _branch(
        self, condition: np.ndarray, then: Callable[[np.ndarray], B], otherwise: Callable[[np.ndarray], B]
    ) -> B:
        """Call `then` on the rows that meet a condition and `otherwise` on the rest, and merge the results."""
        cases = [(np.flatnonzero(condition), then), (np.flatnonzero(~condition), otherwise)]
        return merge([(rows, call(rows)) for rows, call in [c for c in cases if len(c[0])] or cases[:1]], self._owners)

    def _decode(self, state: State, quality: Quality | None) -> Tensor:
        quality = quality or self.quality
        return self._decoder(state.tokens, state.lengths, state.root_keys, state.tasks, quality, state.decoder_cache)

    def _charge_decode(self, state: State, quality: Quality | None) -> None:
        quality = quality or self.quality
        if self._stateful is None:
            self.ledger.decoder_passes += len(state) * quality.steps * (1 if quality.guidance == 1 else 2)
        self.ledger.charge(state.accounts, self.costs.decode(_host(state.lengths), quality))

    @cached_property
    def _prior(self) -> Prior | None:
        if self.settings.prior == "uniform":
            return None
        if self.world.prior is None:
            raise SotoError(f"The world {self.world.config.name!r} has no prior, so only prior='uniform' works.")
        return self.world.prior

    @property
    def _guidance(self) -> float:
        return self.settings.guidance if self.settings.prior == "conditional" else 1.0

    @cached_property
    def _sampler(self) -> Sampler:
        vocab_size = self.world.detokenizer.vocab_size
        return Sampler(
            self._prior,
            self._guidance,
            vocab_size,
            self.settings,
            self.costs,
            self.ledger,
            self._stateful,
            self._owners,
        )

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.world.detokenizer, self._stateful, self._images)

    @cached_property
    def _stateful(self) -> StatefulDecoder | None:
        if not isinstance(detokenizer := self.world.detokenizer, StatefulDetokenizer):
            return None
        return StatefulDecoder(detokenizer, self.quality, self.micro_batch, self._batches)

    @cached_property
    def _owners(self) -> CacheOwners:
        return {"cache": self._prior, "decoder_cache": self._stateful.detokenizer if self._stateful else None}

    @cached_property
    @isolated
    def _scorer(self) -> Scorer:
        if self._source is not None:
            return self._source._scorer
        return Scorer(self.world.verifier(self.keywords["verifier"]), self.device)


def _check_prompt(task: Task) -> None:
    if not isinstance(task.prompt, str) or not task.prompt.strip():
        raise SotoError(f"A prompt must be text that is not empty, got {task.prompt!r:.80}.")
    if len(task.prompt) > MAX_PROMPT_CHARACTERS:
        raise SotoError(f"A prompt has {len(task.prompt):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}.")


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
