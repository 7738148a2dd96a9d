"""The `flexar` family: FlexAR or GridAR over FlexTok or its grid twin."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch

from soto_env import hub
from soto_env.errors import CheckpointError, SotoError
from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar import FlexAR, FlexARPrior, Release, T5Encoder, load_flexar, read_release
from soto_env.models.flexar.labels import class_prompt
from soto_env.models.flexar.prior import cache_shape, row_bytes
from soto_env.models.flexar.text import empty_t5, t5_source
from soto_env.models.flextok import FlexTok, FlexTokConfig, load_flextok, read_flextok
from soto_env.models.flextok.decoder import Decoder, Timing
from soto_env.protocols import Prior
from soto_env.tasks import Task
from soto_env.worlds.acceleration import Acceleration
from soto_env.worlds.folders import Outline, is_grid, locate
from soto_env.worlds.memory import Footprint, weight_bytes
from soto_env.worlds.world import World, check_agreement

WEIGHTS_FILE = "model.safetensors"
PRIOR_LICENCE = "Apache-2.0"
TOKENIZER_LICENCE = "the Apple Machine Learning Research Model License, for non-commercial research"
UPSTREAM_HINT = "If the files are sound, the authors' code may run them: put 'upstream:' before the world's name."


class FlexAROptions(Acceleration):
    """Repositories or folders. The prior's config names the tokenizer and the text encoder, unless they are given."""

    prior: str | None = None
    tokenizer: str | None = None
    text_encoder: str | None = None


class FlexARFiles(World):
    """Finds the checkpoints, whichever code then runs them."""

    @abstractmethod
    def build_prior(self) -> Prior:
        """Build the prior, which exists."""

    def load_prior(self) -> Prior | None:
        return self.build_prior() if self.options.prior else None

    def prepare(self, task: Task) -> Task:
        if self.options.prior and self.outline.num_classes:
            return replace(task, prompt=class_prompt(task.prompt, self.outline.num_classes))
        return task

    @cached_property
    def options(self) -> FlexAROptions:
        options = FlexAROptions.parse(self.config.options)
        if not (options.prior or options.tokenizer):
            raise SotoError(f"The world {self.config.name!r} needs a 'prior' or a 'tokenizer' among its options.")
        return options

    @cached_property
    def outline(self) -> Outline:
        return Outline.read(self.prior_folder())

    def prior_folder(self, *files: str) -> Path:
        """Return a folder with the prior's config and `files`."""
        return hub.fetch(self._source("prior"), ["config.yaml", *files], licence=_licence(self._source("prior")))

    def tokenizer_folder(self, *files: str) -> Path:
        """Return a folder with the tokenizer's config and `files`."""
        source = self._source("tokenizer")
        return hub.fetch(source, ["config.json", *files], licence=_licence(source))

    @property
    def text_encoder(self) -> str:
        """The T5's repository or folder."""
        return self._source("text_encoder")

    def _source(self, option: str) -> str:
        if given := getattr(self.options, option):
            return locate(given, self.config.folder)
        named = self.outline.tokenizer if option == "tokenizer" else self.outline.text_model
        if not isinstance(named, str):
            raise SotoError(f"The prior's config names no {option}: give one under 'options' in a world file.")
        prior = Path(self._source("prior"))
        beside = prior.parent / Path(named).name
        return str(beside) if prior.is_dir() and beside.is_dir() else named


class FlexARWorld(FlexARFiles):
    """Runs the checkpoints with this package's networks."""

    def load_detokenizer(self) -> FlexTok:
        _ = self._tokenizer_config  # A refusal should not cost the download.
        folder = self.tokenizer_folder(WEIGHTS_FILE)
        with _refusing(folder):
            model = load_flextok(folder, device=self.device, dtype=self.dtype)
        self.options.accelerate_decoder(model.decoder, self.device)
        return model

    def build_prior(self) -> FlexARPrior:
        release = replace(self._release, folder=self.prior_folder(WEIGHTS_FILE))
        with _refusing(release.folder):
            model = load_flexar(release, device=self.device, dtype=self.dtype)
        reads_text = release.config.text_width is not None
        text = T5Encoder(self.text_encoder, release.text_length, self.device, self.dtype) if reads_text else None
        prior = FlexARPrior(model, text)
        self.options.accelerate_prior(prior.stepper, self.device)
        return prior

    def token_space(self) -> tuple[int, int]:
        return self._tokenizer_config.vocab_size, self._tokenizer_config.length

    def measure(self, with_prior: bool) -> Footprint:
        config = self._release.config if with_prior and self.options.prior else None
        tokenizer = self._tokenizer_config
        with empty_weights():
            decoder, timing, prior = Decoder(tokenizer), Timing(tokenizer), FlexAR(config) if config else None
        weights = {"detokenizer": weight_bytes(decoder, self.dtype)}
        if self.device.type == "cpu":  # This half of the decoder never goes to a GPU.
            weights["detokenizer"] += weight_bytes(timing, torch.float32)
        if config is None or prior is None:
            return Footprint(weights)
        weights["prior"] = weight_bytes(prior, self.dtype)
        if config.text_width is not None:
            weights["text encoder"] = weight_bytes(empty_t5(t5_source(self.text_encoder)), self.dtype)
        return Footprint(weights, partial(row_bytes, cache_shape(config), self.dtype), config.max_length)

    @cached_property
    def _tokenizer_config(self) -> FlexTokConfig:
        folder = self.tokenizer_folder()
        with _refusing(folder):
            return read_flextok(folder)

    @cached_property
    def _release(self) -> Release:
        """The prior's config, checked against those of the tokenizer and the text encoder."""
        folder = self.prior_folder()
        with _refusing(folder):
            release = read_release(folder)
        prior, tokenizer = release.config, self._tokenizer_config
        layout = release.token_grid if is_grid(release.token_grid) else "ordered"
        with _refusing(folder, self.tokenizer_folder(), hint=""):
            check_agreement(
                self._source("tokenizer"),
                token_layout=(layout, "ordered" if tokenizer.registers else tokenizer.grid),
                vocabulary_size=(prior.vocab_size, tokenizer.vocab_size),
                sequence_length=(prior.max_length, tokenizer.length),
                latent_size=((release.latent_size,) * 2, tokenizer.latent_shape[1:]),
            )
        if prior.text_width is not None:
            width = t5_source(self.text_encoder).settings.get("d_model")
            check_agreement(self.text_encoder, text_width=(prior.text_width, width))
        return release


@contextmanager
def _refusing(*folders: Path, hint: str = UPSTREAM_HINT) -> Iterator[None]:
    """Blame the checkpoints in `folders` for any refusal."""
    try:
        yield
    except SotoError as error:
        raise CheckpointError(f"{str(error).rstrip('.')}. {hint}".strip(), *folders) from error


def _licence(source: str) -> str | None:
    if not source.startswith("EPFL-VILAB/"):
        return None
    return PRIOR_LICENCE if "AR-" in source else TOKENIZER_LICENCE
