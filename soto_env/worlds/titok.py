"""The `titok` family: TiTok and One-D-Piece, which have no left-to-right prior."""

from functools import cached_property

from soto_env import hub
from soto_env.models.checkpoint import empty_weights
from soto_env.models.pickles import fill
from soto_env.models.titok.config import TiTokConfig
from soto_env.models.titok.tokenizer import TiTok
from soto_env.settings import Settings
from soto_env.worlds.memory import Footprint
from soto_env.worlds.released_files import fetch_weights, module_bytes
from soto_env.worlds.world import World

LICENCES = {
    "yucornetto/tokenizer_titok_l32_imagenet": "Apache-2.0, though the authors limit the model to research",
    "turing-motors/One-D-Piece-S-256": "Apache-2.0",
}
WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class TiTokOptions(Settings):
    """`model` is a repository or folder."""

    model: str
    network: TiTokConfig = TiTokConfig()


class TiTokWorld(World):
    @cached_property
    def _options(self) -> TiTokOptions:
        return TiTokOptions.parse(self.config.options)

    def load_detokenizer(self) -> TiTok:
        model, path = self._empty(), fetch_weights(self, self._options.model, WEIGHTS, LICENCES)
        fill(model, hub.read_tensors(path), path, self.device)
        return model

    def token_space(self) -> tuple[int, int]:
        return self._options.network.vocab_size, self._options.network.length

    def measure(self, with_prior: bool) -> Footprint:
        return Footprint({"detokenizer": module_bytes(self._empty())})

    def _empty(self) -> TiTok:
        with empty_weights():
            return TiTok(self._options.network, self.dtype)
