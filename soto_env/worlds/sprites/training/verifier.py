"""Trains the verifier on what search will show it: clean cells, decoder output, blends and noise."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from soto_env.models.flextok.tokenizer import FlexTok
from soto_env.protocols import Quality
from soto_env.worlds.sprites.codec import CellCodec, split_cells
from soto_env.worlds.sprites.training.corpus import Corpus
from soto_env.worlds.sprites.training.loop import Trainer
from soto_env.worlds.sprites.training.scenes import EMPTY, NATURAL
from soto_env.worlds.sprites.verifier import SpriteVerifier

STEPS = 3000
PART = 64  # Cells of each of the four kinds in a batch.
ROUNDS = 24  # Of 128 decodes, for each tokenizer.


def _decoded_cells(tokenizer: FlexTok, corpus: Corpus, generator: Generator) -> Tensor:
    """Decode prefixes of real and corrupted sequences at any quality, and return their cells' latents."""
    device = generator.device

    def pick(high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=generator, device=device)

    tokens = corpus.sample(128, generator)[1]
    corrupt = pick(100, *tokens.shape) < pick(12, len(tokens), 1) ** 2 - 20
    tokens = torch.where(corrupt, pick(tokenizer.vocab_size, *tokens.shape), tokens)
    lengths = 2 ** pick(5, len(tokens))
    noise = torch.randn(len(tokens), *tokenizer.noise_shape, generator=generator, device=device)
    quality = Quality(steps=2 ** int(pick(3)), guidance=1.0 + int(pick(2)), apg=False)
    latents = tokenizer.sample(tokens, lengths, noise, torch.arange(len(tokens), device=device), quality)
    return split_cells(latents).flatten(0, 1)


def _detail(cells: Tensor) -> Tensor:
    channels = cells.unflatten(-1, (3, -1))
    return (channels - channels.mean(-1, keepdim=True)).flatten(-2)


def _grades(cells: Tensor, sprites: Tensor, energy: Tensor) -> Tensor:
    """Return soft labels [B, nouns + colours], from each cell's overlap (Dice) with every clean sprite.

    `sprites` is their `_detail` [background, class, look, pixel], and `energy` its sum of squares.
    """
    detail = _detail(cells)
    products = (detail @ sprites.flatten(0, 2).T).float().unflatten(1, energy.shape)
    overlap = (2 * products / (energy + detail.square().sum(1)[:, None, None, None])).amax(1)  # [B, class, look]
    by_class = overlap.amax(2)
    best, kind = by_class.max(1, keepdim=True)
    quality = ((best - 0.4) / 0.57).clamp(0, 1) ** 2
    looks = overlap.take_along_dim(kind[..., None], 1)[:, 0]
    return torch.cat([quality * (by_class / 0.02).softmax(1), (looks / 0.02).softmax(1)[:, :NATURAL] * (best > 0.4)], 1)


def train_verifier(
    trainer: Trainer, tiles: Tensor, codec: CellCodec, tokenizers: Sequence[tuple[FlexTok, Corpus]]
) -> SpriteVerifier:
    def decode_pool() -> Tensor:
        generator = trainer.generator("decoded")
        rounds = max(1, round(ROUNDS * trainer.effort))
        return torch.cat([_decoded_cells(*pair, generator) for pair in tokenizers for _ in range(rounds)])

    pool = trainer.remember("decoded-cells", decode_pool)
    # Most cells are empty, and teach little.
    odds = torch.cat([_detail(codec.decoder(part)).std(1).clamp(0.03, 0.15) for part in pool.split(1024)])
    clean = tiles.flatten(0, 2)
    latents = codec.encoder(clean)
    sprites = _detail(tiles[:, :EMPTY])
    energy = sprites.square().sum(-1)
    sprites = sprites.to(torch.bfloat16 if trainer.bf16 else torch.float32)

    def losses(verifier: SpriteVerifier, generator: Generator) -> dict[str, Tensor]:
        def pick(table: Tensor) -> Tensor:
            return table[torch.randint(len(table), (PART,), generator=generator, device=table.device)]

        def share() -> Tensor:
            return torch.rand(PART, 1, generator=generator, device=generator.device)

        def noisy(values: Tensor, strength: Tensor) -> Tensor:
            return values + strength * torch.randn(values.shape, generator=generator, device=values.device)

        decoded = pool[torch.multinomial(odds, PART, replacement=True, generator=generator)]
        between = noisy(torch.lerp(pick(latents), pick(latents), share() ** 2), share() ** 2)
        blended = noisy(torch.lerp(pick(clean), pick(clean), share() ** 2), share() ** 4)
        cells = torch.cat([pick(clean), blended, codec.decoder(torch.cat([decoded, between])).float()]).clamp(-1, 1)
        grades = _grades(cells, sprites, energy)
        return {"words": 20 * F.binary_cross_entropy_with_logits(verifier(cells), grades)}

    return trainer.fit("verifier", SpriteVerifier, losses, STEPS, rate=1e-3)
