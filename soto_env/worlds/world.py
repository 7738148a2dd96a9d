"""A world: a detokenizer with its prior, a default verifier, a judge, and the settings that suit them."""

import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, SupportsIndex

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from soto_env.code_digest import digest_code
from soto_env.errors import SotoError
from soto_env.isolation import isolated
from soto_env.protocols import AnyDetokenizer, AnyVerifier, EmbedsPrompts, Judge, Prior, Quality
from soto_env.randomness import normal, prompt_key
from soto_env.settings import Settings
from soto_env.tasks import Task, check_each
from soto_env.verifiers import describe_verifier, load_verifier, parse_verifier
from soto_env.worlds.memory import Footprint

HASHED_EMBEDDING_SIZE = 64
PHOTOGRAPHIC_FAMILIES = ("diffusers", "flexar", "infinity", "janus", "llamagen", "semanticist", "titok", "upstream")

VerifierSpec = str | Mapping[str, Any] | Sequence[Any] | AnyVerifier


class Published(Settings):
    """The start of a sample that a prior's authors drew from it, at the world's guidance."""

    prompt: str
    tokens: tuple[NonNegativeInt, ...] = Field(min_length=1)


class WorldConfig(Settings):
    """The contents of a world's YAML file.

    Attributes:
        name: The world's name, by default that of its file or folder.
        family: Which loader builds the models.
        options: Settings of that loader, which checks them itself.
        folder: What paths among the options are relative to, by default the folder of the YAML file.
        verifier: The default verifier.
        judge: In a photographic family, the options of the COCO judge, or None for no judge.
        question_judge: The options of the Soft-TIFA judge, for tasks that have questions, or None for no judge.
        prompts: The default prompts: a named set, a file or a list.
        agent: The default agent, or several, of which the first that suits the run's prior and verifier is taken.
        budget: The default budget.
        quality: A full-quality decode, which is the unit of budgets.
        micro_batch: The most images decoded or scored at once.
        max_rows: About how many prefixes agents and evaluations hold in the prior's cache at once.
        cuda_dtype: The prior's and detokenizer's working precision on a GPU. Other devices use float32.
        env: Defaults for the env's keywords, such as `schedule` and `guidance`.
        agents: For each agent's name, defaults for its settings; those under its key `env` are env keywords.
        published: Tokens that `soto check` expects the prior to find likely.
    """

    name: str = "custom"
    family: str = "custom"
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    folder: Path = Path()
    verifier: str | dict[str, Any] | list[Any] | None = None
    judge: dict[str, Any] | None = {}  # noqa: RUF012
    question_judge: dict[str, Any] | None = {}  # noqa: RUF012
    prompts: str | tuple[str, ...] = ()
    agent: str | tuple[str, ...] = "beam"
    budget: float = Field(default=64, ge=1)
    quality: Quality = Quality()
    micro_batch: PositiveInt = 32
    max_rows: PositiveInt = 1024
    cuda_dtype: Literal["float32", "bfloat16"] = "bfloat16"
    env: dict[str, Any] = {}  # noqa: RUF012
    agents: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    published: Published | None = None


class World(ABC):
    """Subclass it and write the `load_*` methods. Each part loads when first used, and only once.

    A world holds no episode, so any number of envs can share it. A pickle of it leaves out the loaded models.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """For a plugin's or an entry point's class: what its YAML file would hold, when it is named as the world."""

    holds_prior: ClassVar[bool] = False
    """Whether a stateful detokenizer holds the model's conditional prior, so that uniform tokens follow the prompt."""

    has_logprobs: ClassVar[bool] = False
    """Whether that detokenizer has `last_logprobs`, so that `likelihood` means something under the uniform prior."""

    # Set on the worlds that `load_world` shares: the call that returns the same world in any process.
    _lookup: tuple[Any, ...] | None = None

    def __init__(self, config: WorldConfig | None = None, device: str | torch.device = "cpu") -> None:
        self.config = config or WorldConfig()
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, self.config.cuda_dtype if self.device.type == "cuda" else "float32")
        self._verifiers: dict[str, AnyVerifier] = {}
        self._footprints: dict[bool, Footprint] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Gymnasium deep-copies an env's keywords into its spec.

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self._lookup or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self) | {"_verifiers": {}, "_footprints": {}}

    @abstractmethod
    def load_detokenizer(self) -> AnyDetokenizer:
        """Build the detokenizer on `self.device`."""

    def load_prior(self) -> Prior | None:
        """Build the prior. It is never called for `prior="uniform"`, the only choice in a world that has none."""
        return None

    def load_verifier(self, spec: VerifierSpec | None) -> AnyVerifier:
        """Build the verifier that `spec` describes; None asks for the world's own.

        It does not share the world's `dtype`: in bfloat16, its error is as large as the gap between siblings.
        """
        return load_verifier(self.config.verifier if spec is None else spec, self.device)

    def load_judge(self) -> Judge | None:
        """Build the judge, if the world has one."""
        if self.config.family not in PHOTOGRAPHIC_FAMILIES or self.config.judge is None:
            return None
        from soto_env.worlds.coco_judge import CocoJudge, CocoJudgeOptions

        return CocoJudge(CocoJudgeOptions.parse(self.config.judge), self.device)

    def measure(self, with_prior: bool) -> Footprint:
        """Return what the models will take on the device, loading no weights. By default no run is refused."""
        return Footprint()

    def token_space(self) -> tuple[int, int]:
        """Return the vocabulary's size and the sequence's length. Override it if a config tells them sooner."""
        return self.detokenizer.vocab_size, self.detokenizer.max_length

    def prepare(self, task: Task) -> Task:
        """Check a task without loading a model, raising `SotoError` if the world cannot draw it.

        Return it, with a record added if it lacks one and the world can derive it from the prompt.
        """
        return task

    def prepare_free(self, task: Task) -> Task:
        """Like `prepare`, for a search whose prior does not read the prompt. Override it to accept more text then."""
        return self.prepare(task)

    def explain_prompt(self, task: Task) -> str | None:
        """Say how the prompt of a prepared task was understood, if the world parses prompts."""
        return None

    def embed_prompts(self, prompts: Sequence[str], prior: Prior | None) -> Tensor:
        """Describe prompts to a policy, as floats [B, E]. `prior` is the one in use, or None if that is uniform.

        Without a prior's own embedding, words and word pairs are counted in hashed buckets, which needs no model.
        """
        if isinstance(prior, EmbedsPrompts):
            return prior.embed_prompts(prompts)
        counts = [[0.0] * HASHED_EMBEDDING_SIZE for _ in prompts]
        for row, prompt in zip(counts, prompts, strict=True):
            words = re.findall(r"\w+", prompt.lower())
            for term in [*words, *map(" ".join, pairwise(words))]:
                row[zlib.crc32(term.encode()) % HASHED_EMBEDDING_SIZE] += 1
        return torch.nn.functional.normalize(torch.tensor(counts, device=self.device))

    def encode_prompts(self, prompts: Sequence[str], prior: Prior | None) -> tuple[Tensor, Tensor]:
        """Return a vector for each token of each prompt [B, M, E], and a mask [B, M] of the real ones, which lead.

        They come from the prior's `encode_prompts`, if it has one. Otherwise each word is a fixed random vector.
        """
        if encode := getattr(prior, "encode_prompts", None):
            return encode(prompts)
        words = [re.findall(r"\w+", prompt.lower()) or [prompt] for prompt in prompts]
        keys = pad_sequence([torch.tensor([*map(prompt_key, row)]) for row in words], batch_first=True)
        mask = torch.arange(keys.shape[1]) < torch.tensor([*map(len, words)])[:, None]
        vectors = normal(keys.flatten(), (HASHED_EMBEDDING_SIZE,)).unflatten(0, keys.shape)
        return vectors.to(self.device), mask.to(self.device)

    @cached_property
    @isolated
    def detokenizer(self) -> AnyDetokenizer:
        return self.load_detokenizer()

    @cached_property
    @isolated
    def prior(self) -> Prior | None:
        if (prior := self.load_prior()) is not None:
            vocab_size, max_length = self.token_space()
            check_agreement(
                f"The detokenizer of {self.config.name!r}",
                vocabulary_size=(prior.vocab_size, vocab_size),
                sequence_length=(prior.max_length, max_length),
            )
        return prior

    @cached_property
    @isolated
    def judge(self) -> Judge | None:
        return self.load_judge()

    @cached_property
    @isolated
    def question_judge(self) -> Judge | None:
        if self.config.question_judge is None:
            return None
        from soto_env.verifiers.vqa.judge import QuestionJudge, QuestionJudgeOptions

        return QuestionJudge(QuestionJudgeOptions.parse(self.config.question_judge), self.device)

    def judge_for(self, task: Task) -> Judge | None:
        """Return the judge of a prepared task: the world's for a GenEval record, and Soft-TIFA for questions."""
        if task.record and self.judge is not None:
            return self.judge
        return self.question_judge if task.questions else None

    @isolated
    def footprint(self, with_prior: bool) -> Footprint:
        """Return what `measure` gives."""
        if with_prior not in self._footprints:
            self._footprints[with_prior] = self.measure(with_prior)
        return self._footprints[with_prior]

    @isolated
    def verifier(self, spec: VerifierSpec | None = None) -> AnyVerifier:
        """Return the verifier that `spec` describes, by default the world's own."""
        try:
            json.dumps(spec)
        except TypeError:  # The spec holds a live object, which is the caller's to keep.
            return self.load_verifier(spec)
        # An edited YAML file or plugin describes another verifier under the same name.
        key = json.dumps([spec is None, self.describe_verifier(spec), self.verifier_code(spec)], sort_keys=True)
        if key not in self._verifiers:
            self._verifiers[key] = self.load_verifier(spec)
        return self._verifiers[key]

    def check_verifier(self, spec: VerifierSpec | None, tasks: Iterable[Task]) -> None:
        """Refuse prepared tasks that the verifier could not score, before anything is downloaded for it."""
        if (options := self._read_spec(spec, parse_verifier)) is not None:
            check_each(tasks, options.check)

    def describe_verifier(self, spec: VerifierSpec | None = None) -> Any:
        """Return a spec, by default the world's own, with its files read and its options filled in."""
        return self._read_spec(spec, describe_verifier) or spec or self.config.verifier

    def verifier_code(self, spec: VerifierSpec | None = None) -> str | None:
        """Return a digest of the user's own code in a verifier, if it has any."""
        return digest_code(self._read_spec(spec, parse_verifier))

    def _read_spec(self, spec: VerifierSpec | None, read: Callable[[Any], Any]) -> Any:
        try:
            return read(self.config.verifier if spec is None else spec)
        except SotoError:  # A subclass's `load_verifier` may know names of its own, and reports those that it does not.
            return None


def check_agreement(source: str, **sizes: tuple[object, object]) -> None:
    """Refuse a companion of the prior. Each keyword gives what the prior expects, and what `source` has."""
    for name, (expected, found) in sizes.items():
        if expected != found:
            what = name.replace("_", " ")
            raise SotoError(f"{source} does not suit the prior: its {what} is {found}, not {expected}.")


def without_cached(instance: object) -> dict[str, Any]:
    """Return an object's attributes for pickling, less its cached properties, which a copy computes again."""
    kind = type(instance)
    return {
        name: part for name, part in vars(instance).items() if not isinstance(getattr(kind, name, 0), cached_property)
    }
