"""Worlds of the released sizes whose random weights are built on the device, with no download and no checkpoint."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.presets import Shapes
from benchmarks.weights import T5_XL, WORDS, filled
from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar import FlexAR, FlexARConfig, FlexARPrior
from soto_env.models.flextok import FlexTok, FlexTokConfig
from soto_env.models.flextok.config import TrunkConfig
from soto_env.models.flextok.decoder import Decoder, Timing
from soto_env.models.flextok.encoder import Encoder
from soto_env.models.flextok.vae import VAE
from soto_env.models.janus import Janus
from soto_env.models.janus.prior import MARKERS
from soto_env.worlds import World
from soto_env.worlds.janus import JanusWorld
from soto_env.worlds.registry import read_world_config

JANUS_1B = {"hidden_size": 2048, "num_hidden_layers": 24, "intermediate_size": 5632, "num_attention_heads": 16}
JANUS_7B = {"hidden_size": 4096, "num_hidden_layers": 30, "intermediate_size": 11008, "num_attention_heads": 32}


class RandomText:
    """Stands in for Flan-T5-XL, which runs once a prompt."""

    def __init__(self, width: int) -> None:
        self.width = width

    def encode(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        lengths = torch.tensor([len(prompt.split()) + 1 for prompt in prompts])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        return torch.randn(*mask.shape, self.width, generator=torch.Generator().manual_seed(0)), mask


class RandomFlexAR(World):
    """`flexar-3b` with its shipped settings, at the given sizes."""

    def __init__(self, shapes: Shapes, device: str) -> None:
        super().__init__(read_world_config("flexar-3b"), device)
        self.shapes = shapes

    def load_detokenizer(self) -> FlexTok:
        shapes = self.shapes
        trunk = TrunkConfig(64 * shapes.decoder_depth, shapes.decoder_depth)
        config = FlexTokConfig(shapes.levels, 16, (2, 2), (shapes.side,) * 2, trunk, trunk, shapes.length)
        with empty_weights():
            decoder, timing = Decoder(config, self.dtype), Timing(config)
        vae = filled(VAE(config.latent_shape, 0.88, **shapes.vae), self.device)
        return FlexTok(filled(decoder, self.device), filled(timing, self.device), vae, lambda: Encoder(config))

    def load_prior(self) -> FlexARPrior:
        depth, text = self.shapes.prior_depth, (T5_XL | self.shapes.t5)["d_model"]
        config = FlexARConfig(
            vocab_size=math.prod(self.shapes.levels),
            max_length=self.shapes.length,
            width=64 * depth,
            depth=depth,
            heads=depth,
            mlp_width=64 * depth * 8 // 3,
            text_width=text,
        )
        with empty_weights():
            model = FlexAR(config, self.dtype)
        return FlexARPrior(filled(model, self.device), RandomText(text))


class _RandomJanus(Janus):
    def load(self, names: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> None:
        filled(self.parts(names).to(dtype), device)


def random_janus(text: dict[str, int], vq: dict[str, object], folder: Path, device: str) -> World:
    """Return `janus-pro-1b` with its shipped settings, at the given sizes. Its config is written to `folder`."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    width = text["hidden_size"]
    config = {
        "model_type": "janus",
        "text_config": {"model_type": "llama", "vocab_size": 102_400} | text,
        "vq_config": {"projection_dim": width, "image_token_embed_dim": width} | vq,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {word: index for index, word in enumerate([*MARKERS, "<|User|>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    world = JanusWorld(read_world_config("janus-pro-1b"), device)
    world._janus = _RandomJanus(folder)
    return world
