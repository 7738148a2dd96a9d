"""The `janus` family."""

from functools import cached_property, partial

from soto_env.models.flexar.prior import row_bytes
from soto_env.models.janus import Janus, JanusPrior, JanusTokenizer
from soto_env.models.janus.prior import cache_shape
from soto_env.models.janus.release import DECODER, PRIOR
from soto_env.worlds.acceleration import PriorAcceleration
from soto_env.worlds.folders import locate
from soto_env.worlds.memory import Footprint, weight_bytes
from soto_env.worlds.world import World


class JanusOptions(PriorAcceleration):
    """`model` is a repository or folder in transformers' layout."""

    model: str


class JanusWorld(World):
    @cached_property
    def _janus(self) -> Janus:
        return Janus(locate(JanusOptions.parse(self.config.options).model, self.config.folder))

    def load_detokenizer(self) -> JanusTokenizer:
        return JanusTokenizer(self._janus, self.device, self.dtype)

    def load_prior(self) -> JanusPrior:
        prior = JanusPrior(self._janus, self.device, self.dtype)
        JanusOptions.parse(self.config.options).accelerate_prior(prior.stepper, self.device)
        return prior

    def token_space(self) -> tuple[int, int]:
        return self._janus.vocab_size, self._janus.max_length

    def measure(self, with_prior: bool) -> Footprint:
        janus = self._janus
        weights = {"detokenizer": weight_bytes(janus.parts(DECODER), self.dtype)}
        if not with_prior:
            return Footprint(weights)
        weights["prior"] = weight_bytes(janus.parts(PRIOR), self.dtype)
        return Footprint(weights, partial(row_bytes, cache_shape(janus), self.dtype), janus.max_length)
