"""The `semanticist` family."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import Field
from torch import nn

from soto_env import hub
from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar.labels import class_prompt
from soto_env.models.loading import reading
from soto_env.models.pickles import fill, read_pickle
from soto_env.models.semanticist.config import SemanticistConfig
from soto_env.models.semanticist.decoder import SlotDecoder
from soto_env.models.semanticist.prior import SlotPrior
from soto_env.models.semanticist.tokenizer import VOCAB_SIZE, SemanticistTokenizer
from soto_env.settings import Settings
from soto_env.tasks import Task
from soto_env.worlds.memory import Footprint
from soto_env.worlds.released_files import fetch_weights, module_bytes
from soto_env.worlds.world import World, check_agreement

LICENCES = {"tennant/semanticist": "MIT for the code; see the repository for the weights"}
VAE_WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
# The tokenizer's file also holds what only encoding and training need, and may hold a copy of the VAE.
UNUSED = ("encoder.", "encoder2slot.", "nested_sampler.", "repa_encoder.", "dit.projector.", "vae.")


class SemanticistOptions(Settings):
    """`model` is a repository or folder, which holds the files `prior` and `tokenizer`.

    Attributes:
        vae: A repository or folder with a diffusers `AutoencoderKL`.
        guidance: The prior's, at the last slot.
        flow_steps: The steps in which the prior samples one slot.
    """

    model: str
    prior: str
    tokenizer: str
    vae: str
    guidance: float = Field(5.0, ge=1)
    flow_steps: int = Field(250, ge=2, le=1000)
    network: SemanticistConfig = SemanticistConfig()


class SemanticistWorld(World):
    holds_prior = True

    @cached_property
    def _options(self) -> SemanticistOptions:
        return SemanticistOptions.parse(self.config.options)

    def load_detokenizer(self) -> SemanticistTokenizer:
        options, (prior, decoder, vae) = self._options, self._empty()
        path = fetch_weights(self, options.vae, VAE_WEIGHTS, LICENCES)
        fill(vae, hub.read_tensors(path), path, self.device)
        for module, file in ((prior, options.prior), (nn.ModuleDict({"dit": decoder}), options.tokenizer)):
            path = fetch_weights(self, options.model, file, LICENCES)
            # A model that was compiled in training has this segment in its names.
            state = {name.replace("_orig_mod.", ""): part for name, part in read_pickle(path, "state_dict").items()}
            fill(module, state, path, self.device, skip=UNUSED)
        return SemanticistTokenizer(prior, decoder, vae, options.guidance, options.flow_steps)

    def prepare(self, task: Task) -> Task:
        return replace(task, prompt=class_prompt(task.prompt, self._options.network.num_classes))

    def token_space(self) -> tuple[int, int]:
        return VOCAB_SIZE, self._options.network.length

    def measure(self, with_prior: bool) -> Footprint:
        return Footprint({"detokenizer": sum(map(module_bytes, self._empty()))})

    def _empty(self) -> tuple[SlotPrior, SlotDecoder, Any]:
        network, path = self._options.network, fetch_weights(self, self._options.vae, "config.json", LICENCES)
        from diffusers import AutoencoderKL

        with reading(path), empty_weights():
            vae: Any = AutoencoderKL.from_config(hub.read_json(path))
        check_agreement(self._options.vae, latent_width=(network.latent_width, vae.config.latent_channels))
        with empty_weights():
            return SlotPrior(network, self.dtype), SlotDecoder(network, self.dtype), vae
