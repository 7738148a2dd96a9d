"""The `infinity` family."""

from functools import cached_property

from pydantic import PositiveFloat
from torch import nn

from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar.text import T5Encoder
from soto_env.models.infinity.config import InfinityConfig
from soto_env.models.infinity.network import Infinity
from soto_env.models.infinity.tokenizer import VOCAB_SIZE, InfinityTokenizer
from soto_env.models.infinity.vae import build_decoder, decoder_state
from soto_env.models.pickles import fill, read_pickle
from soto_env.settings import Settings
from soto_env.worlds.memory import Footprint, free_bytes
from soto_env.worlds.released_files import checked_t5, fetch_weights, module_bytes, t5_bytes
from soto_env.worlds.world import World

LICENCES = {"FoundationVision/Infinity": "MIT"}


class InfinityOptions(Settings):
    """`model` is a repository or folder, which holds the files `transformer` and `vae`. Bits have a `temperature`."""

    model: str
    transformer: str
    vae: str
    text_encoder: str = "google/flan-t5-xl"
    temperature: PositiveFloat = 1.0
    network: InfinityConfig = InfinityConfig()


class InfinityWorld(World):
    holds_prior = has_logprobs = True

    @cached_property
    def _options(self) -> InfinityOptions:
        return InfinityOptions.parse(self.config.options)

    def load_detokenizer(self) -> InfinityTokenizer:
        options, source, (model, decoder) = self._options, self._t5, self._empty()
        path = fetch_weights(self, options.model, options.vae, LICENCES)
        fill(decoder, decoder_state(read_pickle(path, "vae")), path, self.device)
        path = fetch_weights(self, options.model, options.transformer, LICENCES)
        fill(model, read_pickle(path), path, self.device)
        text = T5Encoder(source, options.network.text_length, self.device, self.dtype)
        # The other half is for the verifier, the VAE's activations and the pass in progress.
        return InfinityTokenizer(model, decoder, text, options.temperature, cache_bytes=free_bytes(self.device) / 2)

    def token_space(self) -> tuple[int, int]:
        return VOCAB_SIZE, self._options.network.scales

    def measure(self, with_prior: bool) -> Footprint:
        weights = {"detokenizer": sum(map(module_bytes, self._empty())) + t5_bytes(self._t5, self.dtype)}
        return Footprint(weights)

    @property
    def _t5(self) -> str:
        return checked_t5(self, self._options.text_encoder, self._options.network.text_width)

    def _empty(self) -> tuple[Infinity, nn.Module]:
        with empty_weights():
            return Infinity(self._options.network, self.dtype), build_decoder(self._options.network).to(self.dtype)
