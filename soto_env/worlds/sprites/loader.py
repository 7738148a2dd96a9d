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
from torch import Tensor, nn

from soto_env.models.checkpoint import empty_weights, load_weights
from soto_env.models.flexar import FlexARPrior
from soto_env.models.flextok import FlexTok, load_flextok
from soto_env.protocols import AnyVerifier, Prior
from soto_env.settings import Settings
from soto_env.tasks import Task
from soto_env.verifiers import load_verifier
from soto_env.worlds.sprites.codec import CellCodec
from soto_env.worlds.sprites.grammar import parse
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
        own = {"sprites": lambda: load_sprite_verifier(self.device, self._weights)}
        return load_verifier(self.config.verifier if spec is None else spec, self.device, own=own)

    def load_judge(self) -> SpriteJudge:
        return _load(SpriteJudge, self._weights / "judge", self.device)

    def prepare(self, task: Task) -> Task:
        record = parse(task.prompt)
        return task if task.record else replace(task, record=record)

    def embed_prompts(self, prompts: Sequence[str], prior: Prior | None) -> Tensor:
        """Spell out each phrase. The prior's pooled text would lose which colour belongs to which object."""
        return one_hot(parse_phrases(prompts, self.device))


def load_sprite_verifier(device: torch.device | str, weights: Path = SHIPPED) -> SpriteVerifier:
    return _load(SpriteVerifier, weights / "verifier", device)


def _load(build: Callable[[], M], stem: Path, device: torch.device | str, dtype: torch.dtype = torch.float32) -> M:
    with empty_weights():
        module = build()
    load_weights(module, stem.with_suffix(".safetensors"), lambda key: [key], device=device, dtype=dtype)
    return module
