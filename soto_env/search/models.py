"""A simulator's settings and lazily loaded models, with the calls that are free of charge."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.isolation import isolated
from soto_env.protocols import Prior, StatefulDetokenizer
from soto_env.randomness import as_seeds, mix, prompt_key
from soto_env.search.batching import MicroBatches
from soto_env.search.candidates import Sampler
from soto_env.search.config import EnvSettings, schedule_lengths
from soto_env.search.decoding import Decoder, ImageCache
from soto_env.search.ledger import Costs, Ledger
from soto_env.search.scoring import Scorer
from soto_env.search.state import CacheOwners, Rules, State
from soto_env.search.stateful import StatefulDecoder
from soto_env.settings import check_names
from soto_env.settings import merge as merge_settings
from soto_env.tasks import Task, check_each
from soto_env.worlds import World, load_world
from soto_env.worlds.memory import Memory
from soto_env.worlds.world import VerifierSpec, without_cached

MAX_PROMPT_CHARACTERS = 10_000
KEYWORDS = ("world", "verifier", "device", *EnvSettings.model_fields)


class Models:
    """The part of `Simulator` that spends no budget. It takes the env's keywords, and loads each model when needed.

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
        self._source: Models | None = None  # The simulator that this is a variant of.
        self._batches, self._images = MicroBatches(), ImageCache(self.settings.cache_mb)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out the models and the cached images. It gets the models from its world."""
        return without_cached(self) | {"_images": ImageCache(self.settings.cache_mb)}

    @property
    def given(self) -> dict[str, Any]:
        """The `keywords` that are among the `settings`: the strongest layer of them."""
        return {name: value for name, value in self.keywords.items() if name in EnvSettings.model_fields}

    def variant(self, **keywords: Any) -> Self:
        """Return a simulator with other `settings`. It shares the models, the ledger and the images.

        It can continue this one's states, unless it changes the prior, its guidance or a stateful decoder's quality.
        """
        check_names(keywords, EnvSettings.model_fields)
        other = type(self)(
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

    @property
    def costs(self) -> Costs:
        """The price list. During a search, the verifier has its price for that search's tasks."""
        return self._costs if (search := self.ledger.search) is None else self._costs.with_verify(search.verify)

    def verifier_prices(self, tasks: Sequence[Task]) -> list[float]:
        """Return what a search charges for the verifier's work on one image of each prepared task."""
        search = self.ledger.search
        return [self._scorer.price(task) if search is None else search.verify for task in tasks]

    @cached_property
    def memory(self) -> Memory:
        """What fits on the device. An agent asks it before holding many prefixes."""
        return Memory(self.world.footprint(self.settings.prior != "uniform"), self._guidance, self.device)

    @isolated
    def prepare(self, tasks: Iterable[Task | str]) -> list[Task]:
        """Check tasks, raising `SotoError` before any model work, and return them as the world completes them."""
        given = [task if isinstance(task, Task) else Task(task) for task in tasks]
        if not given:
            raise SotoError("There are no prompts.")
        check_each(given, _check_prompt)
        self.memory.check_models()
        distinct = dict.fromkeys(given)
        prepare = self.world.prepare if self.settings.prior == "conditional" else self.world.prepare_free
        prepared = dict(zip(distinct, check_each(distinct, prepare), strict=True))
        if "_scorer" not in vars(self._source or self):  # Refuse a task before the verifier is downloaded.
            self.world.check_verifier(self.keywords["verifier"], prepared.values())
        scorer = self._scorer
        check_each(distinct, lambda task: scorer.check([prepared[task]]))
        return [prepared[task] for task in given]

    @isolated
    def draw(self, tasks: Sequence[Task], seeds: Iterable[int], prefixes: Sequence[Sequence[int]]) -> Tensor:
        """Decode prefixes of prepared tasks as [B, 3, H, W], free of charge: for viewers and judges, not for agents."""
        size = self.world.detokenizer.max_length
        if (longest := max(map(len, prefixes))) > size:
            raise SotoError(f"Sequences of the world {self.world.config.name!r} have {size} tokens, got {longest}.")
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
    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Describe prompts to a policy, as [B, E]."""
        return self.world.embed_prompts(prompts, self._prior).float()

    @isolated
    def encode_prompts(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return a vector for each token of each prompt [B, M, E], and a mask [B, M] of the real ones, which lead."""
        vectors, mask = self.world.encode_prompts(prompts, self._prior)
        return vectors.float(), mask

    @isolated
    def embed_tasks(self, tasks: Sequence[Task]) -> Tensor | None:
        """Return the verifier's embeddings of tasks [B, D] if it is one dual encoder, and else None."""
        return None if (encoder := self._scorer.encoder) is None else encoder.embed_tasks(tasks)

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

    @cached_property
    @isolated
    def _costs(self) -> Costs:
        scorer = self._scorer
        return Costs(
            self.world.detokenizer, self._prior, self._guidance, self.quality, scorer.flops, scorer.needs_images
        )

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
            self._costs,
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
    def _rules(self) -> Rules:
        settings = self.settings
        sampling = ("num_candidates", "branch_at", "stop_action", "temperature", "top_k", "top_p", "coverage")
        return Rules(
            (settings.prior, self._guidance, self.quality if self._stateful else None),
            (self.schedule, *(getattr(settings, name) for name in sampling)),
        )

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
