"""The `diffusers` family: a diffusion model whose noises are the tokens."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from soto_env.models.diffusion.pipeline import Pipeline
from soto_env.models.diffusion.tokenizer import DiffusionTokenizer
from soto_env.protocols import Judge, StatefulDetokenizer
from soto_env.settings import Settings, merge
from soto_env.worlds.folders import locate
from soto_env.worlds.memory import Footprint, weight_bytes
from soto_env.worlds.world import World

LICENCES = {"google/ddpm-cifar10-32": "Apache-2.0"}
STATE_BYTES = 8  # For each value of a sample, a row keeps the noisy one and the predicted one in float32.


class DiffusionOptions(Settings):
    """Which pipeline, and how it is sampled.

    Attributes:
        model: A repository or folder in diffusers' layout.
        steps: The number of denoising steps, and so of tokens.
        first_timestep: Where sampling starts, by default at the model's noisiest timestep.
        spacing: Step i is at timestep `first_timestep * (1 - i / steps) ** spacing`. Above 1, more fall at low noise.
        codebook_size: The number of noises that a token chooses among.
        feature_size: A token's features are its noise, pooled to at most this many cells a side.
    """

    model: str
    steps: Annotated[int, Field(ge=1, le=1000)] = 32
    first_timestep: NonNegativeInt | None = None
    spacing: Annotated[float, Field(ge=1, le=8)] = 1.0
    codebook_size: Annotated[int, Field(le=2**20)] = 65_536
    feature_size: PositiveInt = 8

    @model_validator(mode="after")
    def _enough_noises(self) -> Self:
        if self.codebook_size < self.steps:
            raise ValueError("the codebook needs at least one entry for each step")
        return self


class DiffusionWorld(World):
    @cached_property
    def _options(self) -> DiffusionOptions:
        return DiffusionOptions.parse(self.config.options)

    @cached_property
    def _pipeline(self) -> Pipeline:
        return _open(locate(self._options.model, self.config.folder))

    def load_detokenizer(self) -> StatefulDetokenizer:
        options, pipeline = self._options, self._pipeline
        schedule = pipeline.load_schedule(options.steps, options.first_timestep, options.spacing, self.device)
        denoiser = pipeline.load_denoiser(self.device, self.dtype)
        return DiffusionTokenizer(denoiser, schedule, options.codebook_size, options.feature_size)

    def load_judge(self) -> Judge | None:
        """A judge with `classes` names the picture's one object. Any other is the COCO judge."""
        if "classes" not in (options := self.config.judge or {}):
            return super().load_judge()
        from soto_env.worlds.zero_shot_judge import ZeroShotJudge, ZeroShotOptions

        return ZeroShotJudge(ZeroShotOptions.parse(options), self.device)

    def token_space(self) -> tuple[int, int]:
        return self._options.codebook_size, self._options.steps

    def measure(self, with_prior: bool) -> Footprint:
        row = STATE_BYTES * math.prod(self._pipeline.shape)
        weights = {"detokenizer": weight_bytes(self._pipeline.outline(), self.dtype)}
        return Footprint(weights, lambda length, guidance: row, self._options.steps)


def describe_pipeline(source: str) -> dict[str, Any]:
    """Return a world file for any supported pipeline. Only its index is read, and the settings are not tuned."""
    guidance = 7.5 if _open(source).reads_prompts else 1.0
    return {
        "family": "diffusers",
        "options": {"model": source},
        "verifier": "clip",
        "prompts": "sprites-train",
        "quality": {"steps": 1, "guidance": guidance, "apg": False},
        "micro_batch": 4,
        "max_rows": 256,
        "env": {"prior": "uniform", "schedule": "linear"},
        "agents": {name: {"env": {"schedule": "linear"}} for name in ("beam", "lookahead", "halving")},
    }


def fit_schedules(base: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Stretch the schedules of a shipped world to the `steps` that a world file gives it.

    Otherwise a search with more steps would end on a half-denoised image.
    """
    options = values.get("options")
    if not isinstance(options, Mapping) or "steps" not in options:
        return base
    before, after = (DiffusionOptions.parse(base["options"] | changes).steps for changes in ({}, dict(options)))

    def stretched(settings: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(lengths := settings.get("env", {}).get("schedule"), list):
            return settings
        return merge(settings, {"env": {"schedule": sorted({math.ceil(n * after / before) for n in lengths})}})

    return stretched(base) | {"agents": {name: stretched(own) for name, own in base.get("agents", {}).items()}}


def _open(source: str) -> Pipeline:
    return Pipeline(source, LICENCES.get(source.partition("@")[0]))
