"""The parts of a world. Anything with these members can stand in for the built-in ones.

Shapes: B rows, N = `max_length` tokens, V = `vocab_size`. Tensors are on the world's device, and images are float
[B, 3, H, W] in [0, 1]. No part draws random numbers, and a row's result never depends on its neighbours.
FLOPs count two per multiply-add.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, runtime_checkable

from torch import Tensor

from soto_env.errors import SotoError
from soto_env.tasks import Task


@dataclass(frozen=True, init=False)
class Quality:
    """How much work a decode gets: flow steps, the guidance scale (1 skips the null pass), and APG instead of CFG.

    As a setting it changes only the fields that were given, so `Quality(steps=2)` keeps the world's guidance.
    """

    steps: int = 20
    guidance: float = 7.5
    apg: bool = True

    def __init__(self, steps: int | None = None, guidance: float | None = None, apg: bool | None = None) -> None:
        values = {"steps": steps, "guidance": guidance, "apg": apg}
        given = {name: value for name, value in values.items() if value is not None}
        vars(self).update(given, partial_layer=given if len(given) < len(values) else None)
        self.__post_init__()

    def __post_init__(self) -> None:
        if not (self.steps >= 1 and self.guidance >= 0):
            raise SotoError("A decode needs at least one flow step, and guidance of 0 or more.")


class Detokenizer(Protocol):
    """Turns prefixes into images.

    Attributes:
        noise_shape: The shape of one standard normal tensor that `decode` starts from; `(0,)` if it needs none.
    """

    vocab_size: int
    max_length: int
    noise_shape: tuple[int, ...]

    def decode(self, tokens: Tensor, lengths: Tensor, noise: Tensor, noise_index: Tensor, quality: Quality) -> Tensor:
        """Decode the first `lengths[b]` (0 to N) of `tokens` [B, N], starting row b from `noise[noise_index[b]]`.

        Entries past a row's length are ignored, whatever they hold.
        """

    def flops(self, length: int, quality: Quality) -> float:
        """Return the cost of decoding one prefix on its own."""

    def token_features(self, tokens: Tensor) -> Tensor:
        """Describe token ids [...] to a policy, as floats [..., F]."""


class DecoderCache(Protocol):
    """What a stateful detokenizer has computed for a batch of prefixes, which may differ in prompt and length.

    It is immutable: extending or forking it leaves the original valid.
    """

    def __getitem__(self, rows: Tensor) -> Self:
        """Fork: select rows by a long tensor, with repeats allowed."""


@runtime_checkable
class StatefulDetokenizer(Protocol):
    """A detokenizer in which a child continues its parent's decode, such as a diffusion sampler.

    A token is the index of a seeded random draw, so all tokens are equally likely and the world needs no prior. One
    step is `prepare`, which siblings share, and then `extend`. An optional `encode(images, roots)` returns the ids
    [B, N] that bring the empty prefixes `roots` nearest to the images. An optional `last_logprobs(cache)` returns the
    log-probability [B] of what each row's latest token drew. Methods are only given caches of its own making.
    """

    vocab_size: int
    max_length: int

    def start(self, prompts: Sequence[str], keys: Tensor, quality: Quality) -> DecoderCache:
        """Return one empty prefix for each prompt. `keys` [B] seed any noise that the tokens do not choose."""

    def prepare(self, cache: Any) -> DecoderCache:
        """Do the part of the next step that does not depend on its token."""

    def extend(self, cache: Any, tokens: Tensor) -> DecoderCache:
        """Finish the next step of each prepared row, with `tokens` [B]."""

    def render(self, cache: Any, quality: Quality) -> Tensor:
        """Return each row's image so far. `quality` may be a preview's, and lower than the one given to `start`."""

    def join(self, caches: Sequence[Any]) -> DecoderCache:
        """Concatenate the rows of caches that were started with the same quality."""

    def step_flops(self, position: int, quality: Quality) -> tuple[float, float]:
        """Return one row's cost of `prepare` and of `extend`, for the token at `position` (from 0)."""

    def flops(self, length: int, quality: Quality) -> float:
        """Return the cost of rendering one prefix."""

    def token_features(self, tokens: Tensor) -> Tensor:
        """Describe token ids [...] to a policy, as floats [..., F]."""

    def state_features(self, cache: Any) -> Tensor:
        """Describe each row's state to a policy, as floats [B, ...], without running a network."""


AnyDetokenizer = Detokenizer | StatefulDetokenizer


class PriorCache(Protocol):
    """What a prior has computed for a batch of prefixes, which may differ in prompt and length. It is a value:
    nothing that is later done with it changes what it stands for."""

    def __getitem__(self, rows: Tensor) -> Self:
        """Fork: select rows by a long tensor, with repeats allowed."""


class Prior(Protocol):
    """Proposes the next token."""

    vocab_size: int
    max_length: int

    def start(self, prompts: Sequence[str], guidance: float) -> PriorCache:
        """Return one empty prefix for each prompt. The empty string is the unconditional prompt."""

    def extend(self, cache: PriorCache, tokens: Tensor) -> PriorCache:
        """Append `tokens` [B], one to each row. Rows stay shorter than N: the last token is never fed."""

    def logits(self, cache: PriorCache) -> Tensor:
        """Return the guided logits of each row's next token, as float32 [B, V]."""

    def join(self, caches: Sequence[PriorCache]) -> PriorCache:
        """Concatenate the rows of caches that were started with the same guidance."""

    def flops(self, position: int, guidance: float) -> float:
        """Return the cost of one row's logits for the token at `position` (from 0), given a cache of the rest."""


@runtime_checkable
class ExtendsMany(Protocol):
    """Optional for a prior: read given tokens in one parallel pass."""

    def extend_many(self, cache: PriorCache, tokens: Tensor) -> tuple[PriorCache, Tensor]:
        """Append `tokens` [B, L] to rows of equal length. Also return the logits after each one, as [B, L, V]."""


class Verifier(Protocol):
    """Scores images against tasks.

    Attributes:
        flops: The cost of scoring one image.
    """

    flops: float

    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        """Score image b against task b, as float32 [B]. Higher is better."""


@dataclass(frozen=True)
class Verdict:
    """Whether an image shows what its task asks for, and if not, why.

    Attributes:
        lenient: From a judge that is stricter than GenEval, the verdict under GenEval's own rules.
        score: From a judge that grades, how right the image is, from 0 to 1.
    """

    correct: bool
    reason: str = ""
    lenient: bool | None = None
    score: float | None = None


class Judge(Protocol):
    """Measures accuracy. Search and training never see it."""

    def judge(self, images: Tensor, tasks: Sequence[Task]) -> list[Verdict]:
        """Judge image b against task b."""


Selection = Literal["sum", "rank", "min-max"]


@runtime_checkable
class PrefixVerifier(Protocol):
    """Scores the tokens instead of the image, so nothing is decoded for it. It can stand wherever a verifier can."""

    flops: float

    def score_prefixes(self, logprobs: Tensor, lengths: Tensor) -> Tensor:
        """Score prefixes, as float32 [B], from the sum of their tokens' log-probabilities [B] and their lengths [B]."""


@runtime_checkable
class Ensemble(Protocol):
    """Weighted verifiers. The search calls each member itself, and the score is their weighted sum.

    Attributes:
        members: Verifiers, none of them an ensemble, each with its weight.
        selection: How agents compare the candidates of one task: by that sum, or by the weighted sum of the members'
            ranks or min-max scaled scores among those candidates.
    """

    @property
    def members(self) -> Sequence[tuple[Verifier | PrefixVerifier, float]]: ...

    @property
    def selection(self) -> Selection: ...


AnyVerifier = Verifier | PrefixVerifier | Ensemble


@runtime_checkable
class ChecksTasks(Protocol):
    """Optional for a verifier: refuse a task before any search work."""

    def check(self, task: Task) -> None:
        """Raise `SotoError` if the task cannot be scored, as when it lacks a reference image."""


@dataclass(frozen=True)
class Feedback:
    """How well an image meets one part of its task.

    Attributes:
        label: The clause or question, in words.
        score: From 0 (not met) to 1 (met).
        box: Where in the image, as (left, top, right, bottom) in fractions of its width and height.
    """

    label: str
    score: float
    box: tuple[float, float, float, float] | None = None


@runtime_checkable
class Explains(Protocol):
    """Optional for a verifier: break a score down by the parts of the task."""

    def explain(self, images: Tensor, tasks: Sequence[Task]) -> tuple[Tensor, list[tuple[Feedback, ...]]]:
        """Return what `score` does, at the same cost, and the feedback on each image."""


@runtime_checkable
class Embeds(Protocol):
    """Optional for a verifier whose score rises with the inner product of two embeddings, as a dual encoder's does."""

    def embed_images(self, images: Tensor) -> Tensor:
        """Return float32 [B, D]."""

    def embed_tasks(self, tasks: Sequence[Task]) -> Tensor:
        """Return float32 [B, D]."""

    def score_embeddings(self, embeddings: Tensor, tasks: Sequence[Task]) -> Tensor:
        """Return what `score` does for the images with these embeddings."""


@runtime_checkable
class EmbedsPrompts(Protocol):
    """Optional for a prior: describe prompts to a policy. For a critic's use, see `World.encode_prompts` too."""

    def embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return floats [B, E]."""


@runtime_checkable
class Encodes(Protocol):
    """Optional for a detokenizer: turn images back into tokens, which lets `soto check` make a round trip."""

    def encode(self, images: Tensor) -> Tensor:
        """Return the ids [B, N] of images of the size that `decode` gives."""
