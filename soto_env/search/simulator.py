"""The one implementation of propose, advance and score, used by every env and agent."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.isolation import isolated
from soto_env.protocols import Quality
from soto_env.randomness import as_seeds, mix, prompt_key, salted
from soto_env.search.budgets import RUNNING, Account, Scored, Search, check_budget, check_simulator
from soto_env.search.config import EnvSettings
from soto_env.search.decoding import to_pixels
from soto_env.search.ledger import Price
from soto_env.search.models import KEYWORDS, Models
from soto_env.search.scoring import Scores
from soto_env.search.state import NO_REPLAY, Batch, Proposal, State, join, merge
from soto_env.search.tokens import Rows2D, check_tokens
from soto_env.settings import is_partial
from soto_env.settings import merge as merge_settings
from soto_env.tasks import Task

__all__ = ["KEYWORDS", "Actions", "Simulator"]

B = TypeVar("B", bound=Batch)
Actions = Tensor | np.ndarray | Sequence[int]
Lengths = Actions | int
Preview = Quality | Mapping[str, Any] | None


class Simulator(Models):
    """Batched dynamics over explicit states. Every call that runs a model is charged to the `ledger`."""

    @contextmanager
    def budgeted(self, tasks: Iterable[Task | str], budget: float) -> Iterator[Search]:
        """Within the block, each task has one account, which records what is scored and cannot exceed `budget`."""
        check_budget(budget)
        check_simulator(outer := self.ledger.search)
        prepared = self.prepare(tasks)
        costs = self.costs.with_verify(max(self.verifier_prices(prepared)))
        self.ledger.search = search = Search(prepared, budget, costs.unit, costs.verify, self.quality, outer)
        running = RUNNING.set(search)
        try:
            yield search
        finally:
            RUNNING.reset(running)
            self.ledger.search = outer

    def price(self, lengths: Lengths, quality: Preview = None, ahead: np.ndarray | int = 0) -> Price:
        """Return the FLOPs of the next step from prefixes of these lengths.

        Its children are scored at `quality`, after `ahead` tokens of lookahead.
        """
        costs, starts = self.costs, _host(lengths)
        ends = np.maximum(self._step_ends(starts), starts)
        chosen = np.minimum(starts + 1, ends) if self.settings.branch_at == "first" else ends
        propose = costs.drawing(starts, chosen) + costs.appending(starts, np.maximum(chosen - 1, starts))
        seen, last = np.minimum(ends + ahead, self.world.detokenizer.max_length), np.maximum(starts, self.schedule[-1])
        score = costs.grow(ends, seen) + costs.score(seen, self._quality(quality))
        return Price(propose, costs.grow(starts, ends) - propose, score, costs.grow(starts, last) + costs.score(last))

    def left(self, state: State) -> np.ndarray:
        """Return the FLOPs [B] that each row's task may still spend. One that has been stopped early has none."""
        return np.array([account.left for account in state.accounts])

    @property
    def stops_early(self) -> bool:
        """Whether the running search may end at a score or a time, so that images are best finished one by one."""
        return self.ledger.search is not None and self.ledger.search.stops_early

    @isolated
    def start(self, tasks: Iterable[Task | str], seeds: Tensor | Iterable[int] | int = 0) -> State:
        """Return an empty prefix for each task, under one seed or one each.

        During a search it is charged to its task's one account. Otherwise each row opens its own.
        """
        prepared, sampler, search = self.prepare(tasks), self._sampler, self.ledger.search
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
                accounts=np.array(search.find(prepared) if search else [Account(task) for task in prepared]),
                ahead=np.zeros(len(prepared), np.int64),
                rules=self._rules,
                cache=sampler.start([task.prompt for task in prepared], self.device),
            )
            return self.reseed(roots, seeds)

    @isolated
    def reseed(self, roots: State, seeds: Tensor | Iterable[int] | int) -> State:
        """Give empty prefixes other seeds, and so other candidates and noise. They keep their accounts."""
        roots, seeds = self._adopt(roots), self._one_each(seeds, len(roots), "seeds")
        if roots.lengths.any():
            raise SotoError("Only empty prefixes can take another seed.")
        keys = mix(torch.tensor([prompt_key(task.prompt) for task in roots.tasks], device=self.device), seeds)
        cache = self._stateful.start([task.prompt for task in roots.tasks], keys) if self._stateful else None
        roots = replace(roots, actions=torch.full_like(roots.actions, -1), proposal=None, decoder_cache=cache)
        return replace(roots, seeds=seeds, root_keys=keys, keys=keys)

    @isolated
    def rekey(self, state: State, salts: Tensor | Iterable[int] | int) -> State:
        """Give each row fresh randomness for the tokens that follow, under the same decoder noise.

        Copies of one prefix draw the same tokens. With different `salts` they draw independently.
        """
        keys = salted(state.keys, self._one_each(salts, len(state), "salts"))
        return _without_replay(replace(state, keys=keys, proposal=None))

    @isolated
    def from_tokens(
        self,
        roots: State,
        tokens: Rows2D,
        lengths: Lengths | None = None,
        redraw: Rows2D | None = None,
        tolerance: float = math.inf,
    ) -> State:
        """Return the states of any `tokens`, with the prior's exact log-probabilities, at the price of growing them.

        Args:
            roots: Empty prefixes, or longer ones that the tokens begin with, which are not paid for again.
            tokens: [B, up to N], or a list of B sequences.
            lengths: [B], how many of each row's tokens count; by default all.
            redraw: Booleans like `tokens`. At these positions the prior draws a token instead, and the others stay.
                The draws follow from the keys of `roots`, so `rekey` those for each new attempt.
            tolerance: Also redraw a token that no longer fits: one whose log-probability is this much below that of
                the prior's own draw.
        """
        roots, sampler = self._adopt(roots), self._sampler
        starts = _host(roots.lengths)
        given, ends = check_tokens(_host(roots.tokens), starts, sampler.vocab_size, tokens, lengths, redraw)
        # Tokens up to a row's last draw go one at a time, and the rest in one pass.
        drawn = np.maximum(((given < 0) * np.arange(1, given.shape[1] + 1)).max(1), starts)
        drawn = drawn if tolerance == math.inf else ends
        with self.ledger.timing():
            wanted = torch.as_tensor(given, device=self.device)
            state = sampler.fill(roots, starts, drawn, given=wanted, tolerance=tolerance)
            state = sampler.read(state, drawn, ends, wanted)
            done = state.lengths >= self.schedule[-1]
            return _without_replay(replace(state, done=done, ahead=np.zeros_like(ends), proposal=None))

    @isolated
    def propose(self, state: State) -> Proposal:
        """Return each row's candidates. They are drawn and charged once, so propose first and fork afterwards."""
        if (proposal := self._proposal(state)) is not None:
            return proposal
        with self.ledger.timing():
            own = self._adopt(state)
            proposal = self._branch(_host(own.done), lambda r: self._no_moves(own[r]), lambda r: self._moves(own[r]))
            if self.settings.stop_action:
                can_stop = (state.lengths > 0) & ~state.done
                proposal = replace(proposal, mask=torch.cat([proposal.mask, can_stop[:, None]], 1))
        object.__setattr__(state, "proposal", proposal)  # A memo: what the state stands for does not change.
        return proposal

    @isolated
    def advance(self, state: State, actions: Actions) -> State:
        """Take one step in each row. A masked action plays action 0, and finished rows stay as they are."""
        chosen = torch.as_tensor(self.check_actions(actions, len(state)), device=self.device)[:, None]
        proposal, state = self.propose(state), self._adopt(state)
        with self.ledger.timing():
            chosen = chosen * proposal.mask.gather(1, chosen)
            step = (state.actions >= 0).sum(1, keepdim=True).clamp_max(state.actions.shape[1] - 1)
            history = state.actions.scatter(1, step, chosen).where(_records_actions(state), state.actions)
            stays = _host(state.done | (chosen[:, 0] == self.settings.num_candidates))
            moved = self._branch(stays, lambda r: self._stay(state[r]), lambda r: self._move(proposal[r], chosen[r]))
            return replace(moved, actions=history)

    def expand(self, state: State) -> State:
        """Return all children of all rows, one row's after another's."""
        parents, actions = self.propose(state).mask[:, : self.settings.num_candidates].nonzero(as_tuple=True)
        return self.advance(state[parents], actions)

    @isolated
    def complete(self, state: State) -> State:
        """Sample each row to its end, as playing action 0 at every step does."""
        with self.ledger.timing():
            state, lengths = self._adopt(state), _host(state.lengths)
            steps = len(self.schedule) - np.searchsorted(self.schedule, lengths, side="right")
            ends = (state.actions >= 0).sum(1) + torch.as_tensor(steps, device=self.device)
            played = (torch.arange(state.actions.shape[1], device=self.device) < ends[:, None]) & _records_actions(
                state
            )
            state = replace(state, actions=state.actions.clamp_min(0).where(played, state.actions))
            return self._stay(
                self._sampler.fill(state, lengths, np.where(_host(state.done), lengths, self.schedule[-1]))
            )

    @isolated
    def extend(self, state: State, count: int, greedy: bool = True) -> State:
        """Look ahead: add up to `count` tokens to each row, greedy or sampled. The result is for scoring only."""
        with self.ledger.timing():
            lengths = _host(state.lengths)
            targets = np.minimum(lengths + count, state.tokens.shape[1])
            seen = self._sampler.fill(self._adopt(state), lengths, targets, greedy)
            done = state.done | (seen.lengths > state.lengths)
            return replace(seen, done=done, ahead=state.ahead + targets - lengths, proposal=None)

    def score(self, state: State, quality: Preview = None) -> Tensor:
        """Decode and score each prefix, as [B]. A lower `quality` gives a cheaper preview.

        It is a `Quality` or a mapping, with the keys that differ from a full decode's.
        """
        return self.evaluate(state, quality).total

    @isolated
    def evaluate(self, state: State, quality: Preview = None, pixels: bool = False, feedback: bool = False) -> Scores:
        """Like `score`, with each ensemble member's score and, if asked for, the pictures and the feedback."""
        if state.logprobs.isnan().any():
            raise SotoError("The prior returned logits that are not numbers.")
        scorer, ledger, quality = self._scorer, self.ledger, self._quality(quality)
        with ledger.timing():
            state = replace(self._adopt(state) if self._stateful else state, cache=None, proposal=None)
            decodes = pixels or scorer.needs_images
            flops = self.costs.decode(_host(state.lengths), quality) * decodes + self.costs.verify
            ledger.approve(state.accounts, flops)
            by_length = _host(state.lengths).argsort(kind="stable")  # Short prefixes decode faster among themselves.
            parts: list[Scores] = []

            def score(rows: slice) -> None:
                if ledger.search is not None:
                    ledger.search.check_stop()
                part = state[by_length[rows]]
                images = self._decode(part, quality) if decodes else None
                scores = scorer.scores(images, part.tasks, part.logprobs, part.lengths, feedback)
                if pixels and images is not None:
                    scores = replace(scores, pixels=to_pixels(images))
                if ledger.on_scored is not None:
                    ledger.on_scored(part, images, scores)
                parts.append(scores)
                ledger.decoder_passes += len(part) * decodes * self._passes(quality)
                ledger.verifier_images += len(part) * scorer.needs_images
                if ledger.search is None:  # A search's price already follows its tasks.
                    ledger.flops += scorer.surcharge(part.tasks)
                ledger.book(part.accounts, flops[by_length[rows]])

            try:
                self._batches.map(score, len(state), self.micro_batch)
            finally:  # A search that is stopped midway keeps what has been scored.
                parts = parts or [self._no_scores()]
                finished = by_length[: sum(len(part.total) for part in parts)]
                scores = Scores.gather(parts, torch.as_tensor(finished.argsort(), device=self.device))
                self._record(state[np.sort(finished)], scores, quality)
            return scores

    def keep_best(self, state: State, count: int = 1, quality: Preview = None) -> State:
        """Score the rows and return the `count` best of each task, best first."""
        groups: dict[Account, int] = {}
        owners = state.lengths.new_tensor([groups.setdefault(account, len(groups)) for account in state.accounts])
        rows, places = self.order(self.evaluate(state, quality).members, owners)
        return state[rows[places < count]]

    @isolated
    def pixels(self, state: State) -> Tensor:
        """Decode each prefix without scoring it, as uint8 [B, H, W, 3]."""
        with self.ledger.timing():
            state, quality = replace(state, cache=None, proposal=None), self.quality
            self.ledger.charge(state.accounts, self.costs.decode(_host(state.lengths)))
            parts = self._batches.map(
                lambda r: to_pixels(self._decode(state[r], quality)), len(state), self.micro_batch
            )
            self.ledger.decoder_passes += len(state) * self._passes(quality)
            return torch.cat(parts)

    @isolated
    def order(self, members: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Compare candidates within their `groups` [B] as the verifier asks, given `Scores.members`.

        Return the rows [B], by group and then best first, and the place of each within its group, from 0.
        """
        return self._scorer.order(members, groups)

    @isolated
    def merits(self, members: Tensor, groups: Tensor) -> Tensor:
        """Return the numbers [B] that `order` sorts by. Under a plain verifier they are the scores."""
        return self._scorer.merits(members, groups)

    @isolated
    def join(self, states: Sequence[State]) -> State:
        """Concatenate the rows of states."""
        return join([self._adopt(state) for state in states], self._owners)

    def spent(self, state: State) -> list[float]:
        """Return what has been spent on each row's task, in units of budget."""
        unit = self.costs.unit if self.ledger.search is None else self.ledger.search.unit
        return [account.flops / unit for account in state.accounts]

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

    def _proposal(self, state: State) -> Proposal | None:
        """Return the candidates that a state remembers, unless a variant with other rules drew them."""
        return state.proposal if state.proposal is not None and state.proposal.stem.rules == self._rules else None

    def _adopt(self, state: State) -> State:
        """Return a state that may come from a variant as one of this simulator's own."""
        if state.rules == self._rules:
            return state if state.proposal is self._proposal(state) else replace(state, proposal=None)
        if state.rules.models != self._rules.models:
            raise SotoError(
                "This state was made under another prior, guidance or quality. "
                "Start its task again on this simulator, and rebuild it with `from_tokens`."
            )
        # Steps taken under other rules do not replay under these.
        actions = state.actions.masked_fill(state.lengths[:, None] > 0, NO_REPLAY)
        return replace(state, rules=self._rules, actions=actions, proposal=self._proposal(state))

    def _one_each(self, values: Tensor | Iterable[int] | int, rows: int, name: str) -> Tensor:
        if not isinstance(values, Tensor):
            values = as_seeds(values if isinstance(values, Iterable) else [values] * rows)
        if values.shape != (rows,) or values.is_floating_point():
            raise SotoError(f"Expected {rows} {name}, all whole numbers, got shape {list(values.shape)}.")
        return values.to(self.device, torch.long)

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

    def _quality(self, quality: Preview) -> Quality:
        if quality is None or (isinstance(quality, Quality) and not is_partial(quality)):
            return quality or self.quality
        return EnvSettings.parse({"quality": merge_settings(self.quality, quality)}).quality

    def _decode(self, state: State, quality: Quality) -> Tensor:
        return self._decoder(state.tokens, state.lengths, state.root_keys, state.tasks, quality, state.decoder_cache)

    def _passes(self, quality: Quality) -> int:
        """The decoder's passes for one image. A stateful decoder's are counted as the prefix grows."""
        return 0 if self._stateful else quality.steps * (1 if quality.guidance == 1 else 2)

    def _no_scores(self) -> Scores:
        members = self._scorer.weights.new_empty(0, len(self._scorer.members))
        return Scores(members.sum(1), members)

    def _record(self, state: State, scores: Scores, quality: Quality) -> None:
        """Add scored rows to the accounts of the running search."""
        if (search := self.ledger.search) is None:
            return
        settings = self.keywords | self.settings.model_dump(mode="json") | {"quality": asdict(quality)}
        finished = _host(state.done) & (state.ahead == 0) & (quality == search.quality)
        actions = state.actions if state.rules == self._rules else state.actions[:, :0]
        columns = (
            state.seeds,
            state.tokens,
            state.lengths,
            state.ahead,
            scores.total,
            finished,
            scores.members,
            actions,
        )
        rows: dict[Account, list[Scored]] = {}
        for account, seed, tokens, end, ahead, *rest in zip(
            state.accounts, *(c.tolist() for c in columns), strict=True
        ):
            rows.setdefault(account, []).append(
                Scored._make((seed % 2**64, tuple(tokens[:end]), end - ahead, *rest, settings))
            )
        for account, scored in rows.items():
            account.record(scored)


def _host(values: Lengths) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def _records_actions(state: State) -> Tensor:
    """Whether each row's next action joins its `actions`, as [B, 1]."""
    return ~state.done[:, None] & (state.actions[:, :1] != NO_REPLAY)


def _without_replay(state: State) -> State:
    return replace(state, actions=torch.full_like(state.actions, NO_REPLAY))
