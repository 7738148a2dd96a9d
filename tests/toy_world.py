"""A world small enough to enumerate. Token j paints column j, and the verifier wants a ramp that the prompt sets."""

import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from soto_env import SotoError, World, WorldConfig
from soto_env.models.flexar import FlexARPrior
from soto_env.protocols import Quality, Verdict
from soto_env.tasks import Clause, Record

PROMPTS = ("a red car", "a blue dog", "two cats", "a green kite")
FLEXAR = Path(__file__).parent / "golden" / "flexar-tiny"


def phase(prompt):
    return zlib.crc32(prompt.encode()) % 97


class ToyDetokenizer:
    noise_shape = (3, 2, 1)

    def __init__(self, vocab_size, max_length, calls):
        self.vocab_size, self.max_length, self.calls = vocab_size, max_length, calls

    def decode(self, tokens, lengths, noise, noise_index, quality):
        self.calls["decoded"] += len(tokens)
        self.calls["largest batch"] = max(self.calls["largest batch"], len(tokens))
        known = torch.arange(self.max_length) < lengths[:, None]
        columns = torch.where(known, (tokens + 0.5) / self.vocab_size, 0.5)
        return (columns[:, None, None] + 0.01 * noise[noise_index]).clamp(0, 1)

    def flops(self, length, quality):
        return quality.steps * (400 + 20 * length)

    def token_features(self, tokens):
        return torch.stack([tokens / self.vocab_size, tokens % 2], -1)


class ToyPrior:
    """Its cache is [B, 2]: a digest of the prompt and the tokens fed, and their number."""

    def __init__(self, vocab_size, max_length, calls):
        self.vocab_size, self.max_length, self.calls = vocab_size, max_length, calls

    def start(self, prompts, guidance):
        return torch.tensor([[phase(prompt), 0] for prompt in prompts])

    def extend(self, cache, tokens):
        assert (cache[:, 1] < self.max_length - 1).all(), "the last token must never be fed"
        self.calls["fed"] += len(tokens)
        return torch.stack([(cache[:, 0] * 31 + tokens + 1) % 1009, cache[:, 1] + 1], 1)

    def logits(self, cache):
        self.calls["logits"] += len(cache)
        return ((cache[:, :1] + 3) * (torch.arange(self.vocab_size) + 7) ** 2 % 101) / 40

    def join(self, caches):
        return torch.cat(list(caches))

    def flops(self, position, guidance):
        return 10 + position


class ToyVerifier:
    flops = 100.0

    def score(self, images, tasks):
        columns = torch.arange(images.shape[-1])
        wanted = (torch.tensor([phase(task.prompt) for task in tasks])[:, None] / 97 + 0.3 * columns) % 1
        return 1 - (images - wanted[:, None, None]).abs().mean((1, 2, 3))


class ToyJudge:
    def judge(self, images, tasks):
        scores = ToyVerifier().score(images, tasks).tolist()
        return [Verdict(score > 0.8, "" if score > 0.8 else "too far") for score in scores]


class ToyWorld(World):
    """`calls` counts the work that its models really do."""

    def __init__(self, config=None, device="cpu"):
        super().__init__(config, device)
        self.calls = Counter()
        self.sizes = (self.config.options.get("vocab_size", 23), self.config.options.get("max_length", 8))

    def load_detokenizer(self):
        self.calls["loads"] += 1
        return ToyDetokenizer(*self.sizes, self.calls)

    def load_prior(self):
        self.calls["prior loads"] += 1
        return ToyPrior(*self.sizes, self.calls)

    def load_verifier(self, spec):
        return ToyVerifier() if spec is None else super().load_verifier(spec)

    def load_judge(self):
        return ToyJudge()

    def prepare(self, task):
        if "dragon" in task.prompt:
            raise SotoError("This world cannot draw 'dragon'.")
        return replace(task, record=task.record or Record("single_object", (Clause("thing"),)))


class FlexARToyWorld(ToyWorld):
    """The golden FlexAR as the prior. A prompt stands for the golden one at its length modulo 2."""

    def load_prior(self):
        return FlexARPrior.load(FLEXAR, text_encoder=self)

    def encode(self, prompts):
        golden, rows = load_file(FLEXAR / "expected.safetensors"), [len(p) % 2 if p else 2 for p in prompts]
        return golden["text_hidden"][rows], golden["text_mask"][rows]


def flexar_toy_world():
    return toy_world(97, 16, FlexARToyWorld, env={"guidance": 3})


def toy_world(vocab_size=23, max_length=8, kind=ToyWorld, **config):
    options = {"vocab_size": vocab_size, "max_length": max_length}
    defaults = {"name": "toy", "prompts": PROMPTS, "quality": Quality(2, 1.0, False), "micro_batch": 16}
    return kind(WorldConfig(options=options, **defaults | config))
