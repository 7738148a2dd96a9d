"""The `llamagen` family."""

from dataclasses import replace
from functools import cached_property, partial

from torch import nn

from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar.labels import class_prompt
from soto_env.models.flexar.prior import row_bytes
from soto_env.models.flexar.text import T5Encoder
from soto_env.models.llamagen.config import LlamaGenConfig
from soto_env.models.llamagen.network import LlamaGen
from soto_env.models.llamagen.prior import LlamaGenPrior
from soto_env.models.llamagen.tokenizer import LlamaGenTokenizer
from soto_env.models.pickles import fill, read_pickle
from soto_env.tasks import Task
from soto_env.worlds.acceleration import PriorAcceleration
from soto_env.worlds.memory import Footprint
from soto_env.worlds.released_files import checked_t5, fetch_weights, module_bytes, t5_bytes
from soto_env.worlds.world import World

LICENCES = dict.fromkeys(
    ["FoundationVision/LlamaGen", "peizesun/llamagen_t2i"], "MIT for the code; see the repository for the weights"
)


class LlamaGenOptions(PriorAcceleration):
    """`model` is a repository or folder, which holds the files `prior` and `tokenizer`."""

    model: str
    prior: str
    tokenizer: str
    text_encoder: str = "google/flan-t5-xl"
    network: LlamaGenConfig = LlamaGenConfig()


class LlamaGenWorld(World):
    @cached_property
    def _options(self) -> LlamaGenOptions:
        return LlamaGenOptions.parse(self.config.options)

    def load_detokenizer(self) -> LlamaGenTokenizer:
        with empty_weights():
            tokenizer = LlamaGenTokenizer(self._options.network)
        self._fill(tokenizer, self._options.tokenizer, unused="quantize.codebook_used")
        return tokenizer

    def load_prior(self) -> LlamaGenPrior:
        options, source = self._options, self._t5
        with empty_weights():
            model = LlamaGen(options.network, self.dtype)
        self._fill(model, options.prior, unused="freqs_cis")
        text = T5Encoder(source, options.network.text_length, self.device, self.dtype) if source else None
        prior = LlamaGenPrior(model, text)
        options.accelerate_prior(prior.stepper, self.device)
        return prior

    def prepare(self, task: Task) -> Task:
        network = self._options.network
        return task if network.text_width else replace(task, prompt=class_prompt(task.prompt, network.num_classes))

    def token_space(self) -> tuple[int, int]:
        return self._options.network.vocab_size, self._options.network.side**2

    def measure(self, with_prior: bool) -> Footprint:
        network = self._options.network
        with empty_weights():
            tokenizer, prior = LlamaGenTokenizer(network), LlamaGen(network, self.dtype)
        weights = {"detokenizer": module_bytes(tokenizer)}
        if not with_prior:
            return Footprint(weights)
        weights["prior"] = module_bytes(prior)
        if self._t5:
            weights["text encoder"] = t5_bytes(self._t5, self.dtype)
        return Footprint(weights, partial(row_bytes, network.cache_shape, self.dtype), network.side**2)

    @property
    def _t5(self) -> str | None:
        width = self._options.network.text_width
        return checked_t5(self, self._options.text_encoder, width) if width else None

    def _fill(self, module: nn.Module, file: str, unused: str) -> None:
        path = fetch_weights(self, self._options.model, file, LICENCES)
        fill(module, read_pickle(path, "model", "module", "state_dict"), path, self.device, skip=(unused,))
