"""Trains a prior and its text encoder."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_env.models.flexar.config import FlexARConfig
from soto_env.models.flexar.network import FlexAR
from soto_env.models.flextok import fsq
from soto_env.models.flextok.config import FlexTokConfig
from soto_env.worlds.sprites import text
from soto_env.worlds.sprites.training.captions import caption
from soto_env.worlds.sprites.training.corpus import Corpus
from soto_env.worlds.sprites.training.encoder import mlp
from soto_env.worlds.sprites.training.loop import Trainer

STEPS = 3000
BATCH = 128
WIDTH = 128


class _Student(nn.Module):
    """FlexAR, with a term computed from each word's FSQ code added to both tables, so that near codes start alike."""

    def __init__(self, tokenizer: FlexTokConfig) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.prior = FlexAR(
            FlexARConfig(
                vocab_size=tokenizer.vocab_size,
                max_length=tokenizer.length,
                width=WIDTH,
                depth=3,
                heads=4,
                mlp_width=256,
                text_width=text.WIDTH,
            )
        )
        self.text = text.PhraseEncoder()
        self.from_code = mlp(len(tokenizer.levels), 2 * WIDTH, 128)

    def tables(self) -> tuple[Tensor, Tensor]:
        """Return the embedding and the head, both [V, WIDTH]."""
        ids = torch.arange(self.tokenizer.vocab_size, device=self.text.start.device)
        embedding, head = self.from_code(3 * fsq.to_codes(ids, self.tokenizer.levels)).chunk(2, 1)
        return self.prior.embedding.weight + embedding, self.prior.head.weight + head


def train_prior(
    trainer: Trainer, name: str, tokenizer: FlexTokConfig, corpus: Corpus
) -> tuple[FlexAR, text.PhraseEncoder]:
    def losses(student: _Student, generator: Generator) -> dict[str, Tensor]:
        scenes, tokens = corpus.sample(BATCH, generator)
        embedding, head = student.tables()
        inputs = student.prior.inputs(F.embedding(tokens[:, :-1], embedding))
        hidden = student.prior.hidden(inputs, *student.text(caption(scenes, generator)))
        # A quarter of the sequence at a time keeps the logits in the processor's cache, and shows what is learnt.
        quarters = zip(hidden.chunk(4, 1), tokens.chunk(4, 1), strict=True)
        return {
            f"quarter{index + 1}": F.cross_entropy(F.linear(part.flatten(0, 1), head), targets.flatten()) / 4
            for index, (part, targets) in enumerate(quarters)
        }

    student = trainer.fit(f"{name}-prior", lambda: _Student(tokenizer), losses, STEPS)
    student.prior.embedding.weight.data, student.prior.head.weight.data = student.tables()
    return student.prior, student.text
