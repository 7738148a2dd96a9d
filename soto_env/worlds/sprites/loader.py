"""The `sprites` family: builds the bundled worlds from a folder of weights.

The folder holds `codec`, `verifier` and `judge` (.safetensors), and a folder for each world with `text.safetensors`,
and `tokenizer/` and `prior/` in the released layouts.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.checkpoint import empty_weights, load_weights
from soto_env.models.flexar import FlexARPrior
from soto_env.models.flextok import FlexTok, load_flextok
from soto_env.protocols import AnyVerifier, Prior
from soto_env.settings import Settings
from soto_env.tasks import Task
from soto_env.verifiers import load_verifier
from soto_env.verifiers.spec import VerifierOptions
from soto_env.worlds.sprites.codec import CellCodec
from soto_env.worlds.sprites.grammar import is_readable, list_parts, parse
from soto_env.worlds.sprites.judge import SpriteJudge
from soto_env.worlds.sprites.text import PhraseEncoder, one_hot, parse_phrases
from soto_env.worlds.sprites.verifier import SpriteVerifier
from soto_env.worlds.world import VerifierSpec, World

M = TypeVar("M", bound=nn.Module)
SHIPPED = Path(__file__).parent / "weights"


class SpritesOptions(Settings):
    """Which of the two worlds, and from which folder of weights."""

    models: Literal["sprites", "sprites-grid"] = "sprites"
    weights: Path = SHIPPED
    format_version: Literal[1] = 1


class SpriteVerifierOptions(VerifierOptions):
    """The verifier named `sprites`. A world of this family loads its own weights for it, and any other the shipped."""

    def load(self, device: torch.device, dtype: torch.dtype) -> SpriteVerifier:
        return _load(SpriteVerifier, SHIPPED / "verifier", device)

    def check(self, task: Task) -> None:
        parse(task.prompt)


class SpritesWorld(World):
    @cached_property
    def _options(self) -> SpritesOptions:
        return SpritesOptions.parse(self.config.options)

    @property
    def _weights(self) -> Path:
        return self.config.folder / self._options.weights

    def load_detokenizer(self) -> FlexTok:
        codec = _load(CellCodec, self._weights / "codec", self.device, self.dtype)
        folder = self._weights / self._options.models / "tokenizer"
        return load_flextok(folder, device=self.device, dtype=self.dtype, codec=codec)

    def load_prior(self) -> FlexARPrior:
        folder = self._weights / self._options.models
        text = _load(PhraseEncoder, folder / "text", self.device)
        return FlexARPrior.load(folder / "prior", text, device=self.device, dtype=self.dtype)

    def load_verifier(self, spec: VerifierSpec | None) -> AnyVerifier:
        own = {"sprites": lambda: _load(SpriteVerifier, self._weights / "verifier", self.device)}
        return load_verifier(self.config.verifier if spec is None else spec, self.device, own=own)

    def load_judge(self) -> SpriteJudge:
        return _load(SpriteJudge, self._weights / "judge", self.device)

    def prepare(self, task: Task) -> Task:
        record = parse(task.prompt)
        return task if task.record else replace(task, record=record)

    def prepare_free(self, task: Task) -> Task:
        """Take any text. Outside the grammar it gets no record, and so no verdict."""
        return self.prepare(task) if is_readable(task.prompt) else task

    def explain_prompt(self, task: Task) -> str:
        if not is_readable(task.prompt):
            return "free text, since it is outside this world's grammar"
        return "; ".join(list_parts(parse(task.prompt)))

    def embed_prompts(self, prompts: Sequence[str], prior: Prior | None) -> Tensor:
        """Spell out each phrase, since the prior's pooled text would lose which colour belongs to which object.

        Free text has no phrases, and gets the hashed words of a world without a prior.
        """
        readable = [is_readable(prompt) for prompt in prompts]
        spelled = one_hot(
            parse_phrases([p if ok else "" for p, ok in zip(prompts, readable, strict=True)], self.device)
        )
        if free := [row for row, ok in enumerate(readable) if not ok]:
            hashed = super().embed_prompts([prompts[row] for row in free], None)
            spelled[free] = F.pad(hashed, (0, spelled.shape[1] - hashed.shape[1]))
        return spelled


def _load(build: Callable[[], M], stem: Path, device: torch.device | str, dtype: torch.dtype = torch.float32) -> M:
    with empty_weights():
        module = build()
    load_weights(module, stem.with_suffix(".safetensors"), lambda key: [key], device=device, dtype=dtype)
    return module
