"""Runs the stages in order, and writes the folder of weights that the `sprites` family loads."""

from pathlib import Path

import torch
import yaml
from torch import Tensor, nn

from soto_env.models.checkpoint import save_weights
from soto_env.models.flexar import save_flexar
from soto_env.models.flextok import FlexTok, save_flextok
from soto_env.settings import find_config, read_yaml
from soto_env.worlds.sprites.codec import CellCodec
from soto_env.worlds.sprites.judge import SpriteJudge
from soto_env.worlds.sprites.loader import SpritesOptions
from soto_env.worlds.sprites.training.codec import train_codec
from soto_env.worlds.sprites.training.corpus import Corpus, make_corpus
from soto_env.worlds.sprites.training.encoder import tokenizer_config, train_encoder
from soto_env.worlds.sprites.training.flow import train_flow
from soto_env.worlds.sprites.training.loop import Trainer
from soto_env.worlds.sprites.training.prior import train_prior
from soto_env.worlds.sprites.training.scenes import EMPTY, make_tiles
from soto_env.worlds.sprites.training.verifier import train_verifier

WORLDS = ("sprites", "sprites-grid")


def train_all(trainer: Trainer, glyphs: Tensor, out: Path) -> None:
    """Write `out/weights`, and beside it a YAML file for each world that uses them."""
    weights = out / "weights"
    weights.mkdir(parents=True, exist_ok=True)
    tiles = make_tiles(glyphs).to(trainer.device)
    judge = SpriteJudge()
    judge.fit(tiles[:, :EMPTY].transpose(0, 1))
    _save(judge, weights / "judge")
    codec = train_codec(trainer, tiles)
    _save(codec, weights / "codec")
    tokenizers = [train_world(trainer, name, codec, tiles, weights / name) for name in WORLDS]
    _save(train_verifier(trainer, tiles, codec, tokenizers), weights / "verifier")
    for name in WORLDS:
        options = SpritesOptions.parse({"models": name, "weights": weights.name}).model_dump(mode="json")
        world = read_yaml(find_config("worlds", name)) | {"options": options}
        (out / f"{name}.yaml").write_text(yaml.safe_dump(world, sort_keys=False), encoding="utf-8")


def train_world(trainer: Trainer, name: str, codec: CellCodec, tiles: Tensor, folder: Path) -> tuple[FlexTok, Corpus]:
    """Train one tokenizer and its prior. Both worlds get the same scenes, steps and batch sizes."""
    config, latents = tokenizer_config(ordered=name == "sprites"), codec.encoder(tiles)
    encoder = train_encoder(trainer, name, config, latents)
    corpus = make_corpus(trainer, name, encoder, latents)
    flow = train_flow(trainer, name, config, corpus, latents)
    tokenizer = FlexTok(flow.decoder, flow.timing, codec, lambda: encoder)
    save_flextok(tokenizer, folder / "tokenizer", dtype=torch.float16)
    prior, text = train_prior(trainer, name, config, corpus)
    save_flexar(prior, folder / "prior", dtype=torch.float16)
    _save(text, folder / "text")
    return tokenizer, corpus


def _save(module: nn.Module, stem: Path) -> None:
    save_weights(module, stem.with_suffix(".safetensors"), lambda key: [key], dtype=torch.float16)
